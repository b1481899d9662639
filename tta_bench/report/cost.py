"""Charts of a metric against time per image, one for each comparison and timing environment."""

import math
from collections.abc import Iterator, Sequence

from tta_bench.analysis.comparison import Comparison
from tta_bench.analysis.cost import CostPoint, compute_cost_points, compute_peak_memory
from tta_bench.analysis.curves import Curve
from tta_bench.analysis.study import Study
from tta_bench.metrics.definitions import Metric
from tta_bench.report.axes import Axis
from tta_bench.report.chart import Chart
from tta_bench.report.curves import build_series
from tta_bench.report.labels import format_caption, format_entry_label, format_timing_environment, format_title
from tta_bench.report.line_plot import LinePlot
from tta_bench.report.method_styles import MethodStyles
from tta_bench.report.notes import format_image_note
from tta_bench.report.text import format_duration, format_metric, format_number
from tta_bench.report.writers import Table


def build_cost_charts(study: Study, styles: MethodStyles) -> Iterator[Chart]:
    """Yield a chart wherever two entries of a comparison ran in the same timing environment."""
    explanation = "The line is the Pareto front: nothing is both faster and more accurate."
    for comparison in study.comparisons:
        if comparison.measures_forgetting:
            continue
        metric = comparison.metric
        for environment, points in compute_cost_points(comparison, metric).items():
            if len(points) > 1:
                timing_note = f"Timed on {format_timing_environment(environment)}."
                caption = format_caption([point.entry for point in points], timing_note, explanation)
                plot = _build_cost_plot(points, metric, styles)
                table = _build_cost_table(comparison, points, metric, timing_note)
                yield Chart("cost", "Cost", format_title(comparison), caption, plot, [comparison], table)


def _build_cost_plot(points: Sequence[CostPoint], metric: Metric, styles: MethodStyles) -> LinePlot:
    series = build_series([Curve(point.entry, [point.seconds], [point.score]) for point in points], styles)
    front = [point for point in points if point.is_pareto_optimal]
    step_ends = [*(point.seconds for point in front[1:]), math.inf]
    steps = [(x, point.score) for point, end in zip(front, step_ends, strict=True) for x in (point.seconds, end)]
    x_axis = Axis("Seconds per image (log scale)", is_log=True)
    return LinePlot(series, x_axis, Axis(format_metric(metric)), metric, guide=steps)


def _build_cost_table(comparison: Comparison, points: Sequence[CostPoint], metric: Metric, timing_note: str) -> Table:
    entries, rows = [point.entry for point in points], []
    peaks, includes_model = compute_peak_memory(entries)
    for point, peak in zip(points, peaks, strict=True):
        entry, label = point.entry, format_entry_label(point.entry, entries)
        trained_fraction = entry.cells[0].outcome.trained_fraction
        rows.append(
            [
                f"{label} *" if point.is_pareto_optimal else label,
                format_number(point.score),
                format_duration(point.seconds),
                f"{entry.compute_mean('forward_passes'):.4g} / {entry.compute_mean('backward_passes'):.4g}",
                "" if peak is None else f"{peak:.0f}",
                "" if trained_fraction is None else f"{100 * trained_fraction:.3g}%",
            ]
        )
    header = ["Method", metric.title, "Time", "Forward /\nbackward", "Peak\nMB", "Weights\ntrained"]
    notes = [format_caption(entries, "* On the Pareto front.", timing_note), format_image_note([comparison])]
    if includes_model:
        notes.append("Peak memory includes the source model, and on a CPU the whole process.")
    else:
        notes.append("Peak memory is what the method adds to the loaded source model.")
    return Table("cost", "Cost per image", format_title(comparison), header, rows, notes=notes)
