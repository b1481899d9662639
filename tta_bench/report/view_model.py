"""The view model: everything that the page can show, computed before any template runs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version

from tta_bench.analysis.comparison import Comparison
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.recommendation import compute_recommendations
from tta_bench.analysis.sorting import get_natural_sort_key
from tta_bench.analysis.study import Study, split_shift
from tta_bench.metrics.definitions import Metric
from tta_bench.report.chart import Chart
from tta_bench.report.cost import build_cost_charts
from tta_bench.report.curves import (
    build_epoch_charts,
    build_robustness_charts,
    build_sensitivity_charts,
    build_sequence_charts,
    build_stream_charts,
)
from tta_bench.report.definitions import build_definitions, build_method_definitions, format_heading
from tta_bench.report.diagnostics import build_class_charts, build_reliability_charts
from tta_bench.report.examples import GalleryBlock, build_gallery_blocks
from tta_bench.report.gains import build_gain_charts, build_ranking_charts
from tta_bench.report.labels import format_context_title, format_title, get_epoch_counts
from tta_bench.report.method_styles import MethodStyles, Style
from tta_bench.report.notes import format_excluded_cell
from tta_bench.report.overview import OverviewBlock, build_overview_block, get_comparison_id
from tta_bench.report.paper_table import build_paper_tables, group_paper_comparisons
from tta_bench.report.provenance import build_provenance_tables
from tta_bench.report.published import build_published_tables
from tta_bench.report.recommendation import RecommendationView, build_forgetting_view, build_recommendation_view
from tta_bench.report.tables import build_change_table, build_source_table, has_only_sources
from tta_bench.report.text import format_count, format_list
from tta_bench.report.writers import Table

# Entries times selectable metrics. Above this, recommendations and figures are built for the main metric alone.
MAX_PLOTTED_SCORES = 2500
# Runs at requested epoch counts times selectable metrics. Each takes a bootstrap, so a large study has fewer metrics.
MAX_TABULATED_SCORES, _MIN_METRIC_COUNT = 5000, 2

# By title: the builder, and the `run` options that give it results.
_CHART_BUILDERS = {
    "Per-class IoU": (build_class_charts, ""),
    "Along the sequence": (build_sequence_charts, "--protocols continual --domains A,B"),
    "Along the stream": (build_stream_charts, "--protocols online"),
    "Sensitivity": (build_sensitivity_charts, "--set tent.lr=1e-4,1e-3,1e-2"),
    "Epoch curves": (build_epoch_charts, "--epochs 5"),
    "Where the gain comes from": (build_gain_charts, "--controls"),
    "Robustness": (build_robustness_charts, "--shifts none,brightness:-0.25,brightness:0.25"),
    "Cost": (build_cost_charts, "--methods tent,eta,bn,tica"),
    "Reliability": (build_reliability_charts, ""),
}


@dataclass(frozen=True)
class Choice:
    """An option of a control. `attributes` are the values by which filters select it."""

    value: str
    label: str
    attributes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Control:
    """A selector whose value the URL keeps under `name`."""

    name: str
    label: str
    choices: list[Choice]
    default: str = ""


@dataclass(frozen=True)
class RowView:
    """A method's row in a table. `epoch_choices` are the values of the epoch control that show it; empty for all."""

    style: Style
    epoch_choices: str


@dataclass(frozen=True, eq=False)
class TableBlock:
    """A table. One with `comparison_ids` is listed while filters match one, and expanded while one is selected."""

    table: Table
    rows: Sequence[RowView] = ()
    comparison_ids: Sequence[str] = ()
    is_expanded: bool = True


@dataclass(frozen=True, eq=False)
class RecommendationBlock:
    """A comparison's conclusion, with its ranking chart."""

    recommendation: RecommendationView
    chart: Chart | None


@dataclass(frozen=True, eq=False)
class NoticeBlock:
    """A sentence about the blocks after it."""

    text: str


@dataclass(frozen=True)
class CellView:
    """A cell's directory name, status and the command that reproduces it."""

    name: str
    status: str
    command: str


@dataclass(frozen=True, eq=False)
class CommandsBlock:
    """The cells of one stream."""

    title: str
    cells: list[CellView]


type Block = OverviewBlock | RecommendationBlock | TableBlock | Chart | GalleryBlock | NoticeBlock | CommandsBlock
type BlocksBySlot = dict[str, list[Block]]


@dataclass(frozen=True)
class Layout:
    """The blocks for one choice of metric: those of the whole study, and those of each comparison by its id."""

    study: BlocksBySlot
    comparisons: dict[str, BlocksBySlot]


@dataclass(frozen=True)
class ReportView:
    """The content of a report.

    Attributes:
        layouts: By value of the metric filter. The first is the default.
        charts: Every chart in the main metric.
        suggestions: The `run` options that would give each absent kind of figure, by its title.
        exclusion_notes: One sentence for each cell that is superseded, damaged or unreadable.
    """

    version: str
    heading: str
    summary: str
    datasets: list[str]
    filters: list[Control]
    comparison_control: Control
    epoch_control: Control
    layouts: dict[str, Layout]
    charts: list[Chart]
    definitions: dict[str, dict[str, str]]
    suggestions: dict[str, str]
    exclusion_notes: list[str]
    provenance_tables: list[Table]


def build_report_view(study: Study, *, include_examples: bool = True) -> ReportView:
    """Build the report of `study`. No figure is drawn yet."""
    comparisons = study.comparisons
    entries = [entry for comparison in comparisons for entry in comparison.entries]
    styles = MethodStyles(entries, {comparison.baseline_label for comparison in comparisons})
    metrics, omitted_metrics = _select_metrics(comparisons)
    metric_control = _build_metric_control(comparisons, metrics)
    method_definitions = build_method_definitions(study)
    published_blocks = [TableBlock(table) for table in build_published_tables(study)]
    stream_blocks = _build_stream_blocks(study, styles, include_examples)
    charts_by_title = _build_charts(study, styles)
    main_blocks = _build_figure_blocks(study, charts_by_title)

    layouts = {}
    for choice in metric_control.choices:
        is_main = choice.value == metric_control.default
        metric_study = study if is_main else _select_metric(study, choice.value)
        if is_main:
            figure_blocks = main_blocks
        elif len(entries) * len(metrics) <= MAX_PLOTTED_SCORES:
            figure_blocks = _build_figure_blocks(metric_study, _build_charts(metric_study, styles))
        else:
            figure_blocks = _add_metric_notice(main_blocks, metric_control.choices[0], choice)
        overview = build_overview_block(metric_study.comparisons, styles, method_definitions)
        layout = layouts[choice.value] = Layout(
            {
                "overview": [overview] if overview else [],
                "tables": [*_build_study_tables(metric_study), *published_blocks],
            },
            {},
        )
        for comparison in metric_study.comparisons:
            key = get_comparison_id(comparison)
            results: list[Block] = [_build_result_block(comparison, styles)]
            layout.comparisons[key] = {**figure_blocks[key], "results": results, **stream_blocks[comparison.stream_key]}

    return ReportView(
        version=version("tta-bench"),
        heading=format_heading(study),
        summary=_format_summary(study, omitted_metrics),
        datasets=list(dict.fromkeys(comparison.dataset for comparison in comparisons)),
        filters=[*_build_filters(study), metric_control],
        comparison_control=_build_comparison_control(comparisons),
        epoch_control=_build_epoch_control(comparisons),
        layouts=layouts,
        charts=[chart for charts in charts_by_title.values() for chart in charts],
        definitions=build_definitions(study, metrics.values()),
        suggestions={
            title: options for title, (_, options) in _CHART_BUILDERS.items() if options and not charts_by_title[title]
        },
        exclusion_notes=[format_excluded_cell(cell) for cell in study.excluded_cells],
        provenance_tables=build_provenance_tables(study),
    )


def _format_summary(study: Study, omitted_metrics: Sequence[Metric]) -> str:
    status_counts = Counter[str](cell.outcome.status for cell in study.cells).most_common()
    statuses = ", ".join(f"{count if len(status_counts) > 1 else 'all'} {status}" for status, count in status_counts)
    summary = (
        f"“Source” is the trained model without adaptation. {format_count(len(study.comparisons), 'comparison')}, "
        f"{format_count(len(study.cells), 'cell')}: {statuses}."
    )
    if omitted_metrics:
        summary += f" At this size, {format_list([metric.key for metric in omitted_metrics])} need report --metric."
    return summary


def _select_metrics(comparisons: Sequence[Comparison]) -> tuple[dict[str, Metric], list[Metric]]:
    """Select the main metrics, then the others, by key. Of those of one class, only the errors are selectable.

    Returns:
        The selectable metrics, and those that `MAX_TABULATED_SCORES` excludes.
    """
    main_metrics = {comparison.metric.key: comparison.metric for comparison in comparisons}
    others = [metric for comparison in comparisons for metric in comparison.metrics.values()]
    others = [metric for metric in others if metric.class_name is None or metric.lower_is_better]
    others.sort(key=lambda metric: metric.class_name is not None)
    metrics = list((main_metrics | {metric.key: metric for metric in others}).values())
    run_count = sum(len(entry.scores) for comparison in comparisons for entry in comparison.requested_entries)
    count = max(len(main_metrics), _MIN_METRIC_COUNT, MAX_TABULATED_SCORES // max(run_count, 1))
    return {metric.key: metric for metric in metrics[:count]}, metrics[count:]


def _select_metric(study: Study, key: str) -> Study:
    """Return a view of `study` in which `key` is the main metric of each comparison that has it."""
    comparisons = [replace(item, metric_key=key) if key in item.metrics else item for item in study.comparisons]
    return replace(study, comparisons=comparisons)


def _build_metric_control(comparisons: Sequence[Comparison], metrics: Mapping[str, Metric]) -> Control:
    choices = [Choice(key, metric.title) for key, metric in metrics.items()]
    main_titles = {comparison.metric.key: comparison.metric.title for comparison in comparisons}
    if len(main_titles) > 1:
        choices.insert(0, Choice("", format_list(list(main_titles.values()))))
    return Control("metric", "Metric", choices, choices[0].value)


def _get_filter_values(comparison: Comparison) -> dict[str, str]:
    context = comparison.context
    return {
        "dataset": comparison.dataset,
        "backbone": context.backbone,
        "shift": comparison.shift,
        "protocol": context.protocol,
    }


def _build_filters(study: Study) -> list[Control]:
    """Build a filter for each attribute of a comparison, and for the method. One with a single value has no choice."""
    pairs = [pair for comparison in study.comparisons for pair in _get_filter_values(comparison).items()]
    pairs += [("method", cell.spec.method_name) for cell in study.cells if cell.spec.epochs]
    filters = []
    for name, group in group_by(dict.fromkeys(pairs), lambda pair: pair[0]).items():
        values = [value for _, value in group]
        values = sorted(values, key=split_shift) if name == "shift" else sorted(values, key=get_natural_sort_key)
        choices = [Choice(value, value) for value in values if len(values) > 1]
        filters.append(Control(name, name.capitalize(), [Choice("", "all"), *choices]))
    return filters


def _build_comparison_control(comparisons: Sequence[Comparison]) -> Control:
    choices = [Choice(get_comparison_id(item), format_title(item), _get_filter_values(item)) for item in comparisons]
    return Control("comparison", "Comparison", choices, get_comparison_id(_select_default_comparison(comparisons)))


def _select_default_comparison(comparisons: Sequence[Comparison]) -> Comparison:
    return max(
        comparisons, key=lambda item: (len(item.final_entries), not item.measures_forgetting, item.scene_count or 0)
    )


def _build_epoch_control(comparisons: Sequence[Comparison]) -> Control:
    counts = get_epoch_counts([entry for comparison in comparisons for entry in comparison.requested_entries])
    choices = [Choice("largest", "largest")]
    if len(counts) > 1:
        choices += [*(Choice(str(count), str(count)) for count in counts), Choice("all", "all")]
    return Control("epochs", "Epochs", choices, "largest")


def _build_result_block(comparison: Comparison, styles: MethodStyles) -> TableBlock:
    entries = comparison.requested_entries
    largest_entries = {*{entry.label: entry for entry in entries}.values(), *comparison.final_entries}
    rows = []
    for entry in entries:
        epoch_choices = f"all {entry.epoch} largest" if entry in largest_entries else f"all {entry.epoch}"
        rows.append(RowView(styles.get_style(entry), "" if entry.is_source else epoch_choices))
    return TableBlock(build_change_table(comparison, comparison.metric), rows)


def _build_study_tables(study: Study) -> list[TableBlock]:
    """Build the paper's tables of the comparisons with methods, and one table for each panel of source models."""
    default = _select_default_comparison(study.comparisons)
    source_panels = [panel for panel in study.panels if len(panel) > 1 and has_only_sources(panel)]
    listed_sources = {comparison for panel in source_panels for comparison in panel}
    study = replace(study, comparisons=[item for item in study.comparisons if item not in listed_sources])
    tables = [*build_paper_tables(study), *map(build_source_table, source_panels)]
    return [
        TableBlock(table, comparison_ids=list(map(get_comparison_id, comparisons)), is_expanded=default in comparisons)
        for table, comparisons in zip(tables, [*group_paper_comparisons(study), *source_panels], strict=True)
    ]


def _build_charts(study: Study, styles: MethodStyles) -> dict[str, list[Chart]]:
    charts = {title: list(build_charts(study, styles)) for title, (build_charts, _) in _CHART_BUILDERS.items()}
    return {"Ranking": list(build_ranking_charts(study, styles)), **charts}


def _build_figure_blocks(study: Study, charts_by_title: Mapping[str, Iterable[Chart]]) -> dict[str, BlocksBySlot]:
    """Build the recommendation and the figures of each comparison, by its id."""
    views = {item.comparison: build_recommendation_view(item) for item in compute_recommendations(study)}
    pairs = ((item, chart) for charts in charts_by_title.values() for chart in charts for item in chart.comparisons)
    pairs_by_comparison = group_by(pairs, lambda pair: pair[0])
    blocks: dict[str, BlocksBySlot] = {}
    for comparison in study.comparisons:
        charts = [chart for _, chart in pairs_by_comparison.get(comparison, [])]
        ranking = next((chart for chart in charts if chart.kind == "change"), None)
        blocks[get_comparison_id(comparison)] = {
            "comparison": [RecommendationBlock(views.get(comparison) or build_forgetting_view(comparison), ranking)],
            "figures": [chart for chart in charts if chart is not ranking],
        }
    return blocks


def _add_metric_notice(blocks: Mapping[str, BlocksBySlot], main: Choice, choice: Choice) -> dict[str, BlocksBySlot]:
    notice = NoticeBlock(
        f"In a study of this size, this section stays in {main.label}. "
        f"For {choice.label}, run tta-bench report with --metric {choice.value}."
    )
    return {key: {slot: [notice, *items] for slot, items in slots.items() if items} for key, slots in blocks.items()}


def _build_stream_blocks(study: Study, styles: MethodStyles, include_examples: bool) -> dict[str, BlocksBySlot]:
    """Build the examples and the commands of each stream, by stream key."""
    galleries = build_gallery_blocks(study, styles) if include_examples else {}
    cells_by_stream = group_by(study.cells, lambda cell: cell.spec.context.comparison_key)
    blocks: dict[str, BlocksBySlot] = {}
    for key, (first_stage, *_) in group_by(study.comparisons, lambda comparison: comparison.stream_key).items():
        cells = [CellView(cell.directory.name, cell.outcome.status, cell.spec.command) for cell in cells_by_stream[key]]
        blocks[key] = {
            "examples": [galleries[key]] if key in galleries else [],
            "commands": [CommandsBlock(format_context_title(first_stage), cells)],
        }
    return blocks
