"""The result tables. They show the requested epoch counts, never the best test epoch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, chain

from tta_bench.analysis.comparison import Comparison, Entry, get_entry_sort_key
from tta_bench.analysis.controls import compare_with_control
from tta_bench.analysis.coverage import split_by_coverage
from tta_bench.analysis.study import Study, build_study
from tta_bench.metrics.bootstrap import Change, Verdict
from tta_bench.metrics.definitions import Metric
from tta_bench.report.labels import (
    format_column_heading,
    format_conditions,
    format_description,
    format_model,
    format_stage,
    format_title,
    get_epoch_counts,
)
from tta_bench.report.notes import (
    build_caveats,
    build_panel_notes,
    build_protocol_notes,
    build_seed_notes,
    build_skipped_image_notes,
    format_image_note,
    log_excluded_cells,
)
from tta_bench.report.published import build_published_tables
from tta_bench.report.text import (
    NOT_RUN,
    format_count,
    format_interval,
    format_metric,
    format_number,
    format_score,
    join_nonempty,
)
from tta_bench.report.writers import SignedNumber, Table, TableValue, format_html
from tta_bench.store.cells import StoredCell
lazy from tta_bench.report.terminal import print_tables

_MAX_OVERVIEW_COLUMNS, _MAX_COMPACT_OVERVIEW_COLUMNS = 6, 3
_MAX_CLASS_COLUMNS, _MAX_COMPACT_CLASS_COLUMNS = 11, 6


def _build_summary_tables(cells: Sequence[StoredCell], metric: str | None) -> list[Table]:
    study = build_study(cells, metric=metric)
    log_excluded_cells(study)
    return build_result_tables(study, compact=True)


def print_summary(cells: Sequence[StoredCell], metric: str | None = None) -> None:
    """Print the result tables of `cells` on standard output. `metric` is the key that replaces the tasks' own."""
    print_tables(_build_summary_tables(cells, metric))


def format_summary_html(cells: Sequence[StoredCell], metric: str | None = None) -> str:
    """Format the tables of `print_summary` as HTML, for a notebook."""
    return "".join(map(format_html, _build_summary_tables(cells, metric)))


def build_result_tables(study: Study, *, compact: bool = False) -> list[Table]:
    """Build the result tables of `study`. With `compact` they fit a terminal, without the metric's components."""
    column_count = _MAX_COMPACT_OVERVIEW_COLUMNS if compact else _MAX_OVERVIEW_COLUMNS
    class_count = _MAX_COMPACT_CLASS_COLUMNS if compact else _MAX_CLASS_COLUMNS
    tables = []
    for panel in chain.from_iterable(map(split_by_coverage, study.panels)):
        metric, has_methods = panel[0].metric, not has_only_sources(panel)
        if not has_methods:
            tables.append(build_source_table(panel, metric, compact=compact))
        elif len(panel) > 1:
            tables += [_build_overview_table(part, metric) for part in batched(panel, column_count, strict=False)]
        for comparison in panel:
            if has_methods:
                tables.append(build_change_table(comparison, metric, compact=compact))
            if gradient_table := build_gradient_table(comparison, metric):
                tables.append(gradient_table)
            if comparison.final_entries and not (compact and comparison.context.protocol_spec.has_stages):
                class_metrics = batched(get_class_metrics(comparison, metric), class_count, strict=False)
                tables += [build_class_table(comparison, metrics) for metrics in class_metrics]
    return tables + build_published_tables(study)


def has_only_sources(panel: Sequence[Comparison]) -> bool:
    """Return whether no method ran in any comparison of `panel`."""
    return all(entry.is_source for comparison in panel for entry in comparison.entries)


def _align_entries(panel: Sequence[Comparison]) -> list[tuple[Entry, list[Entry | None]]]:
    """Return, for each requested method and epoch count, one of its entries and its entry in each comparison."""
    columns = [{entry.key: entry for entry in comparison.requested_entries} for comparison in panel]
    row_entries = {key: entry for column in columns for key, entry in column.items()}
    return [
        (entry, [column.get(entry.key) for column in columns])
        for entry in sorted(row_entries.values(), key=get_entry_sort_key)
    ]


def _build_overview_table(panel: Sequence[Comparison], metric: Metric) -> Table:
    """Build the table of methods against comparisons."""
    better_arrow, worse_arrow = ("↓", "↑") if metric.lower_is_better else ("↑", "↓")
    arrows = {Verdict.BETTER: better_arrow, Verdict.WORSE: worse_arrow}

    def format_result(comparison: Comparison, entry: Entry | None) -> str:
        if entry is None:
            return NOT_RUN
        change = comparison.compute_change(entry, metric)
        return join_nonempty(" ", arrows.get(change.verdict, "") if change else "", format_score(entry, metric))

    header = ["Method", "Epochs", *("\n".join(format_column_heading(comparison)) for comparison in panel)]
    rows = [
        [row_entry.label, str(row_entry.epoch), *(format_result(*pair) for pair in zip(panel, entries, strict=True))]
        for row_entry, entries in _align_entries(panel)
    ]
    baselines = " or ".join(dict.fromkeys(comparison.baseline_label for comparison in panel))
    legend = f"{better_arrow} better and {worse_arrow} worse than {baselines}, by the 95% interval."
    notes = [legend, *build_panel_notes(panel, [metric])]
    return Table(metric.key, format_metric(metric), format_conditions(panel[0].context), header, rows, notes=notes)


def build_source_table(panel: Sequence[Comparison], metric: Metric | None = None, *, compact: bool = False) -> Table:
    """Build the table of a `panel` without methods, such as one detector's ablations, with one row per model.

    Args:
        panel: Comparisons of one task.
        metric: The first metric; by default the panel's main one. BER is shown with its variants, and any other
            metric with those that are not of one class.
        compact: Show only `metric` and its per-image form.
    """
    metric = metric or panel[0].metric
    available = {key: item for comparison in panel for key, item in comparison.metrics.items()}
    is_ber = metric.key.startswith("ber")
    others = [
        item for key, item in available.items() if key.startswith("ber") == is_ber and (is_ber or not item.class_name)
    ]
    metrics = list(
        dict.fromkeys([metric, *(item for item in others if not compact or item.key == metric.per_image_key)])
    )
    rows = []
    for comparison in panel:
        model = join_nonempty(", ", format_model(comparison), format_stage(comparison))
        for entry in comparison.requested_entries:
            rows.append([comparison.dataset, model, *(format_score(entry, item) for item in metrics)])
    header = [
        "Dataset",
        "Source model",
        *(item.title if item.unit == metric.unit else format_metric(item) for item in metrics),
    ]
    notes = build_panel_notes(panel, metrics)
    heading = f"Source models ({metric.unit})"
    return Table("models", heading, format_conditions(panel[0].context), header, rows, (0, 1), notes)


def add_epoch_counts(table: Table, entries: Sequence[Entry]) -> Table:
    """Add the epoch counts of the rows' `entries`: to the title if they are equal, otherwise as the second column."""
    epoch_counts = get_epoch_counts(entries)
    if not epoch_counts:
        return table
    if len(epoch_counts) == 1:
        return replace(table, subject=f"{table.subject}, {format_count(epoch_counts[0], 'epoch')}")
    return replace(
        table,
        header=[table.header[0], "Epochs", *table.header[1:]],
        rows=[[row[0], str(entry.epoch), *row[1:]] for row, entry in zip(table.rows, entries, strict=True)],
        text_columns=tuple(index + 1 if index else 0 for index in table.text_columns),
    )


def _get_estimate(change: Change | None) -> TableValue:
    return SignedNumber(change.estimate) if change else ""


def _build_change_values(change: Change | None) -> list[TableValue]:
    return [_get_estimate(change), format_interval(change), change.verdict if change else ""]


def build_change_table(comparison: Comparison, metric: Metric, *, compact: bool = False) -> Table:
    """Build the table of scores and changes, with a row for each requested entry. `compact` omits the components."""
    components = {} if compact else dict(metric.components)
    entries, rows = comparison.requested_entries, []
    for entry in entries:
        change = comparison.compute_change(entry, metric)
        scores = [format_number(entry.compute_mean(key)) if entry.scores else "" for key in components]
        image_counts = f"{change.helped}/{change.harmed}" if change else ""
        rows.append([entry.label, format_score(entry, metric), *scores, *_build_change_values(change), image_counts])
    header = [
        "Method",
        metric.short_title,
        *components.values(),
        "Change",
        "95% interval",
        "Verdict",
        "Helped /\nharmed",
    ]
    notes = [
        f"{format_description(comparison)}.",
        *build_protocol_notes([comparison]),
        *build_seed_notes(entries),
        *(["Intervals allow for both scenes and training seeds."] * (len(comparison.train_seeds) > 1)),
        *build_skipped_image_notes([comparison], [metric]),
        *build_caveats(comparison, metric),
    ]
    heading = f"{format_metric(metric)} and change from {comparison.baseline_label}"
    if comparison.measures_forgetting:
        heading = f"Forgetting, in {heading}"
    table = Table("changes", heading, format_title(comparison), header, rows, (0, len(header) - 2), notes)
    return add_epoch_counts(table, entries)


def get_class_metrics(comparison: Comparison, metric: Metric) -> list[Metric]:
    """Return each class's Dice if `metric` is a Dice score, and otherwise its IoU. A binary task has none."""
    prefix = "dice" if metric.key.startswith("dice") else "iou"
    task = comparison.task
    return [] if task.is_binary else [comparison.metrics[f"{prefix}_{name}"] for name in task.classes]


def build_class_table(comparison: Comparison, class_metrics: Sequence[Metric]) -> Table:
    """Build the table of the finished entries' mean scores by `class_metrics`, which are of `get_class_metrics`."""
    entries = [entry for entry in comparison.requested_entries if entry.scores]
    rows = [
        [entry.label, *(format_number(entry.compute_mean(metric.key)) for metric in class_metrics)] for entry in entries
    ]
    header = ["Method", *(str(metric.class_name) for metric in class_metrics)]
    heading = f"{class_metrics[0].short_title} by class ({class_metrics[0].unit})"
    notes = [format_image_note([comparison]), *build_protocol_notes([comparison])]
    if any(len(entry.scores) > 1 for entry in entries):
        notes.append("Means over seeds.")
    return add_epoch_counts(Table("classes", heading, format_title(comparison), header, rows, notes=notes), entries)


def build_gradient_table(comparison: Comparison, metric: Metric) -> Table | None:
    """Build the table that splits each change into the control's and the gradient steps'; None without controls."""
    results = [
        result for entry in comparison.requested_entries if (result := compare_with_control(comparison, entry, metric))
    ]
    if not results:
        return None
    header = ["Method", "Total\nchange", "Control's\nchange", "From\nsteps", "95% interval", "Against its control"]
    rows = [
        [
            result.entry.label,
            _get_estimate(result.total_change),
            _get_estimate(result.control_change),
            *_build_change_values(result.gradient_change),
        ]
        for result in results
    ]
    notes = [
        f"{metric.title}. The control is the method at learning rate 0; steps = method - control.",
        format_image_note([comparison]),
        *build_protocol_notes([comparison]),
        *build_skipped_image_notes([comparison], [metric]),
    ]
    if any(result.entry.scores.keys() != result.control.scores.keys() for result in results):
        notes.append("Where a control has other seeds than its method, From steps is over the seeds that both have.")
    if metric.oracle_key and comparison.source and comparison.source.scores:
        oracle = format_number(comparison.source.compute_mean(metric.oracle_key))
        notes.append(f"Oracle: source scores {oracle} at the threshold that is best for the test labels.")
    table = Table("gradient", "What the gradient steps add", format_title(comparison), header, rows, (0, 5), notes)
    return add_epoch_counts(table, [result.entry for result in results])
