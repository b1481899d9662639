"""The view model of the overview: methods against comparisons, as one colored matrix."""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from tta_bench.analysis.comparison import NO_SHIFT, Comparison
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.overview import Overview, OverviewResult, OverviewRow, compute_overview
from tta_bench.metrics.bootstrap import Verdict
from tta_bench.report.labels import format_model, format_protocol, format_stage_images, format_title, get_epoch_counts
from tta_bench.report.method_styles import MethodStyles, Style
from tta_bench.report.text import (
    NOT_RUN,
    format_count,
    format_direction,
    format_interval,
    format_list,
    format_number,
    format_signed,
    format_status,
    join_nonempty,
)
from tta_bench.report.writers import SignedNumber, Table, TableValue

_DECIDED_VERDICTS = (Verdict.BETTER, Verdict.WORSE)
_COLOR_LEVELS = 3
_MAX_LISTED_FAILURES = 3
_STATUS_ABBREVIATIONS = {"not applicable": "n/a", "missing": "miss.", "damaged": "dam.", "undefined": "undef."}


@dataclass(frozen=True)
class MatrixCell:
    """One result: `text` is its change, the baseline's score or a status. `classes` select its color."""

    comparison_id: str
    text: str
    description: str
    classes: str


@dataclass(frozen=True)
class MatrixRow:
    """One configuration. `summary` is its mean rank and three counts, and a cell is None where it did not run."""

    name: str
    details: str
    definition: str
    style: Style
    summary: list[str]
    cells: list[MatrixCell | None]


@dataclass(frozen=True)
class MatrixColumn:
    """One comparison. `label` distinguishes it within its group."""

    id: str
    label: str
    title: str


@dataclass(frozen=True)
class ColumnGroup:
    """The heading of adjacent columns."""

    lines: tuple[str, ...]
    ids: list[str]


@dataclass(frozen=True, eq=False)
class OverviewBlock:
    """The overview. `table` has its numbers for export, with one row for each comparison."""

    headline: str
    text: str
    title: str
    groups: list[ColumnGroup]
    columns: list[MatrixColumn]
    rows: list[MatrixRow]
    notes: list[str]
    table: Table


def get_comparison_id(comparison: Comparison) -> str:
    """Return the identifier of `comparison` in the page's URL, which adding results does not change."""
    return f"{comparison.stream_key[:12]}-{comparison.stage}"


def build_overview_block(
    comparisons: Sequence[Comparison], styles: MethodStyles, method_definitions: Mapping[str, str]
) -> OverviewBlock | None:
    """Build the overview of `comparisons`; None with fewer than two, or if only the source model ran."""
    if len(comparisons) < 2 or all(entry.is_source for item in comparisons for entry in item.entries):
        return None
    headings = _build_column_headings(comparisons)
    overview = compute_overview(list(headings))
    columns = {
        comparison: MatrixColumn(get_comparison_id(comparison), label, format_title(comparison))
        for comparison, (_, label) in headings.items()
    }
    groups = [
        ColumnGroup(lines, [columns[comparison].id for comparison in group])
        for lines, group in groupby(headings, lambda comparison: headings[comparison][0])
    ]
    epoch_counts = get_epoch_counts([row.entry for row in overview.rows])
    level_bounds = _compute_level_bounds(overview)
    rows = []
    for row in overview.rows:
        entry, details = row.entry, "options vary" if row.has_varying_options else row.entry.spec.variant
        if len(epoch_counts) > 1 and not entry.is_source:
            details = join_nonempty(", ", details, f"{entry.epoch} ep.")
        cells = [
            _build_cell(row.results[comparison], column, level_bounds) if comparison in row.results else None
            for comparison, column in columns.items()
        ]
        counts = [str(count) if row.counted_results else "" for count in row.verdict_counts]
        summary = ["" if math.isnan(row.mean_rank) else f"{row.mean_rank:.1f}", *counts]
        definition = method_definitions.get(entry.spec.method, "")
        rows.append(MatrixRow(entry.spec.method, details, definition, styles.get_style(entry), summary, cells))

    labels = [f"{row.name} ({row.details})" if row.details else row.name for row in rows]
    baseline = format_list(list(dict.fromkeys(comparison.baseline_label for comparison in comparisons)))
    metrics = {comparison.metric.key: comparison.metric for comparison in comparisons}.values()
    metric_names = format_list([f"{metric.title} ({metric.unit}, {format_direction(metric)})" for metric in metrics])
    title = f"Change from {baseline} in {metric_names}"
    notes = _build_notes(overview, baseline, epoch_counts)
    return OverviewBlock(
        *_format_headline(overview, labels, baseline),
        title=title,
        groups=groups,
        columns=list(columns.values()),
        rows=rows,
        notes=[
            *notes,
            "Filters hide rows and columns, and leave ranks and counts as they are. An empty cell did not run.",
        ],
        table=_build_table(overview, labels, rows, title, notes),
    )


def _build_column_headings(comparisons: Sequence[Comparison]) -> dict[Comparison, tuple[tuple[str, ...], str]]:
    """Return each comparison's group heading and own label, in display order. A part that all share is left out."""
    parts = {}
    for comparison in comparisons:
        context = comparison.context
        common = {"metric": comparison.metric.title, "protocol": format_protocol(context)}
        if context.protocol_spec.has_stages:
            common |= {"dataset": context.dataset, "model": format_model(comparison)}
            stage = format_stage_images(comparison)
            if context.rounds > 1 and not comparison.measures_forgetting:
                stage += f", round {comparison.stage_spec.round}"
            parts[comparison] = common | {"stage": stage}
        else:
            shift = "clean" if comparison.shift == NO_SHIFT else comparison.shift
            parts[comparison] = common | {
                "dataset": comparison.dataset,
                "shift": shift,
                "model": format_model(comparison),
            }
    distinct_values = group_by({item for values in parts.values() for item in values.items()}, lambda item: item[0])
    headings = {}
    for comparison, values in parts.items():
        lines = [value for name, value in values.items() if len(distinct_values[name]) > 1 or name == "stage"]
        *group_lines, label = lines or [values["model"]]
        headings[comparison] = tuple(group_lines), label
    groups = group_by(
        headings, lambda item: (headings[item][0], item.context.protocol_spec.has_stages and item.stream_key)
    )
    return {comparison: headings[comparison] for group in groups.values() for comparison in group}


def _compute_level_bounds(overview: Overview) -> dict[str, list[float]]:
    """Compute, by metric key, the sizes of change that split the decided results into equally frequent levels."""
    results = (result for row in overview.rows for result in row.results.values())
    changes = (result.change for result in results if result.change and result.verdict in _DECIDED_VERDICTS)
    bounds = {}
    for key, group in group_by(changes, lambda change: change.metric.key).items():
        sizes = sorted(abs(change.estimate) for change in group)
        bounds[key] = [sizes[len(sizes) * level // _COLOR_LEVELS] for level in range(1, _COLOR_LEVELS)]
    return bounds


def _build_cell(result: OverviewResult, column: MatrixColumn, level_bounds: Mapping[str, list[float]]) -> MatrixCell:
    entry, change = result.entry, result.change
    description = text = format_number(result.score) if entry.scores else format_status(entry)
    classes = "score" if math.isfinite(result.score) else "status"
    if change and math.isfinite(change.estimate):
        text, classes = format_signed(change.estimate), "undecided"
        if result.verdict in _DECIDED_VERDICTS:
            classes = (
                f"{result.verdict} level-{1 + bisect.bisect(level_bounds[change.metric.key], abs(change.estimate))}"
            )
        verdict = str(change.verdict)
        if result.verdict != change.verdict:
            verdict += ", but undecided after correction"
        interval = format_interval(change)
        description += f", change {join_nonempty(' ', text, interval and f'({interval})')}: {verdict}"
    return MatrixCell(
        column.id,
        _STATUS_ABBREVIATIONS.get(text, text),
        f"{entry.label} on {column.title}: {description}",
        f"{classes} best" if result.is_best else classes,
    )


def _format_headline(overview: Overview, labels: Sequence[str], baseline: str) -> tuple[str, str]:
    """Name the best mean rank against the whole field, and say where that method is worse than the baseline."""
    if not overview.ranked_comparisons:
        return "No ranking: no comparison has two finished results.", "Select a cell for the reason."
    best_row, ranked_count = overview.rows[0], sum(math.isfinite(row.mean_rank) for row in overview.rows)
    leaders = [label for label, row in zip(labels, overview.rows, strict=True) if row.mean_rank == best_row.mean_rank]
    field = (
        f"all {ranked_count}"
        if ranked_count == len(overview.rows)
        else f"{ranked_count} of the {len(overview.rows)} rows"
    )
    scope = f"the {len(overview.ranked_comparisons)} of {len(overview.comparisons)} comparisons in which {field} ran"
    if len(overview.ranked_comparisons) == len(overview.comparisons) and ranked_count == len(overview.rows):
        scope = f"all {len(overview.comparisons)} comparisons"
    headline = f"{format_list(leaders)} {'has' if len(leaders) == 1 else 'share'} the best mean rank, over {scope}."
    changed_rows = [pair for pair in zip(labels, overview.rows, strict=True) if pair[1].counted_results]
    sentences = [_format_counts(*pair, baseline) for pair in changed_rows[:1]]
    most_wins = max((row.verdict_counts[0] for _, row in changed_rows), default=0)
    if changed_rows and most_wins > changed_rows[0][1].verdict_counts[0]:
        label, row = next(pair for pair in changed_rows if pair[1].verdict_counts[0] == most_wins)
        sentences.append(f"No row is better more often than {label}: {most_wins} of {len(row.counted_results)}.")
    return headline, " ".join([*sentences, "Select a cell to see its comparison."])


def _format_counts(label: str, row: OverviewRow, baseline: str) -> str:
    better, worse, undecided = row.verdict_counts
    text = (
        f"Against {baseline}, {label} is better in {better} of its "
        f"{format_count(len(row.counted_results), 'comparison')}, worse in {worse} and undecided in {undecided}."
    )
    if 0 < worse <= _MAX_LISTED_FAILURES:
        failures = (item for item, result in row.counted_results.items() if result.verdict == Verdict.WORSE)
        text += f" It is worse on {'; '.join(map(format_title, failures))}."
    return text


def _build_notes(overview: Overview, baseline: str, epoch_counts: Sequence[int]) -> list[str]:
    tests = format_count(overview.test_count, "test")
    sentences = [
        f"For {baseline} the numbers are scores. Ranks follow the scores, and are not tested for significance.",
        f"Better and worse hold at the 5% level after Holm's correction for {tests},"
        " so they are stricter than the verdicts of one comparison.",
    ]
    if len(epoch_counts) == 1:
        sentences.append(f"Methods are at epoch {epoch_counts[0]}.")
    if overview.has_repeats:
        sentences.append("Comparisons that differ only in --limit, scoring or round count once.")
    if any(comparison.measures_forgetting for comparison in overview.comparisons):
        sentences.append("A forgetting stage is neither ranked nor counted.")
    return [" ".join(sentences)]


def _build_table(
    overview: Overview, labels: Sequence[str], rows: Sequence[MatrixRow], title: str, notes: Sequence[str]
) -> Table:
    def get_value(result: OverviewResult | None) -> TableValue:
        if result is None:
            return NOT_RUN
        if result.change:
            return SignedNumber(result.change.estimate)
        return format_number(result.score) if result.entry.scores else format_status(result.entry)

    headings = (f"Mean rank over {len(overview.ranked_comparisons)}", "Better", "Worse", "Undecided")
    values: list[list[TableValue]] = [
        [heading, *(row.summary[index] for row in rows)] for index, heading in enumerate(headings)
    ]
    values += [
        [format_title(comparison), *(get_value(row.results.get(comparison)) for row in overview.rows)]
        for comparison in overview.comparisons
    ]
    return Table("overview", title, "", ["Comparison", *labels], values, notes=notes)
