"""Forest plots of the changes from a baseline, with one row for each method."""

import math
from collections.abc import Iterator, Sequence

from tta_bench.analysis.comparison import SOURCE, VIEWS, Comparison, Entry, select_plotted_entries
from tta_bench.analysis.study import Study
from tta_bench.metrics.bootstrap import Change
from tta_bench.report.chart import Chart
from tta_bench.report.labels import format_caption, format_entry_label, format_title
from tta_bench.report.method_styles import MethodStyles, Style
from tta_bench.report.row_plots import ForestPlot, IntervalRow
from tta_bench.report.tables import build_gradient_table
from tta_bench.report.text import format_direction
from tta_bench.report.writers import Table

_ORACLE_NOTE = "The oracle is source at the threshold that is best for the test labels, which no method may use."


def _build_row(label: str, style: Style, change: Change | None) -> IntervalRow | None:
    if change is None or math.isnan(change.estimate):
        return None
    return IntervalRow(label, style, change.estimate, (change.low, change.high))


def _build_forest_chart(
    kind: str,
    heading: str,
    comparison: Comparison,
    rows: Sequence[IntervalRow],
    baseline_label: str,
    explanation: str,
    table: Table | None = None,
) -> Chart:
    """Build the chart of `rows`, followed by the oracle's row if the metric has one and the baseline is source."""
    metric, source = comparison.metric, comparison.source
    caption = format_caption(select_plotted_entries(comparison.final_entries, metric), explanation)
    if metric.oracle_key and source and baseline_label == SOURCE:
        change = source.compute_mean(metric.oracle_key) - source.compute_mean(metric.key)
        rows = [*rows, IntervalRow("oracle threshold", Style(marker=2, is_hollow=True), change)]
        caption += f" {_ORACLE_NOTE}"
    plot = ForestPlot(rows, f"Change in {metric.title} ({format_direction(metric)})", metric)
    caption = f"Changes from {baseline_label}. {caption}"
    return Chart(kind, heading, format_title(comparison), caption, plot, [comparison], table)


def build_ranking_charts(study: Study, styles: MethodStyles) -> Iterator[Chart]:
    """Yield, for each comparison with a change from its baseline, the methods from the best change to the worst."""
    explanation = "Bars are 95% intervals: one that crosses zero is within noise."
    for comparison in study.comparisons:
        metric, rows = comparison.metric, []
        entries = select_plotted_entries(comparison.final_entries, metric)
        for entry in entries:
            change = comparison.compute_change(entry, metric)
            if row := _build_row(format_entry_label(entry, entries), styles.get_style(entry), change):
                rows.append(row)
        if rows:
            rows.sort(key=lambda row: comparison.metric.to_loss(row.estimate))
            yield _build_forest_chart("change", "Ranking", comparison, rows, comparison.baseline_label, explanation)


def _build_gain_rows(comparison: Comparison, styles: MethodStyles) -> Iterator[IntervalRow]:
    def build_row(entry: Entry, label: str) -> IntervalRow | None:
        return _build_row(label, styles.get_style(entry), comparison.compute_source_change(entry, comparison.metric))

    entries = select_plotted_entries(comparison.final_entries, comparison.metric)
    for entry in entries:
        control = comparison.find_control(entry.spec, entry.epoch)
        control_row = control and build_row(control, "control, lr 0")
        if (control_row or entry.spec.method == VIEWS) and (
            row := build_row(entry, format_entry_label(entry, entries))
        ):
            yield from filter(None, (row, control_row))


def build_gain_charts(study: Study, styles: MethodStyles) -> Iterator[Chart]:
    """Yield, for each comparison with controls, a chart of each method above its control, and of `views`."""
    explanation = "A control is its method at learning rate 0. Bars are 95% intervals."
    for comparison in study.comparisons:
        if rows := list(_build_gain_rows(comparison, styles)):
            table = build_gradient_table(comparison, comparison.metric)
            yield _build_forest_chart("gain", "Where the gain comes from", comparison, rows, SOURCE, explanation, table)
