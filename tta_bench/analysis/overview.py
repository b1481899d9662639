"""Every method in every comparison: mean ranks, and verdicts corrected for the number of comparisons."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tta_bench.analysis.comparison import Comparison, Entry, get_entry_sort_key
from tta_bench.analysis.grouping import group_by
from tta_bench.metrics.bootstrap import Change, Verdict

SIGNIFICANCE_LEVEL = 0.05

type EntriesByComparison = dict[Comparison, Entry]


@dataclass(frozen=True)
class OverviewResult:
    """One method in one comparison.

    Attributes:
        score: NaN if the entry is unfinished or its metric is undefined.
        change: From the baseline; None for the baseline itself.
        verdict: `BETTER` or `WORSE` only if that survives Holm's correction; None without a change.
        is_best: No method of the overview scores better in this comparison.
    """

    entry: Entry
    score: float
    change: Change | None
    verdict: Verdict | None
    is_best: bool


@dataclass(frozen=True)
class OverviewRow:
    """One configuration of a method.

    Attributes:
        entry: One of its entries.
        has_varying_options: The options differ between datasets or backbones, as after tuning on each.
        mean_rank: Over `Overview.ranked_comparisons`, with 1 the best; NaN if it is not ranked.
        counted_results: The results that its counts include: one for each distinct experiment.
    """

    entry: Entry
    has_varying_options: bool
    results: dict[Comparison, OverviewResult]
    mean_rank: float
    counted_results: dict[Comparison, OverviewResult]

    @property
    def verdict_counts(self) -> tuple[int, int, int]:
        """The numbers of better, worse and undecided results."""
        counts = Counter(result.verdict for result in self.counted_results.values())
        better, worse = counts[Verdict.BETTER], counts[Verdict.WORSE]
        return better, worse, counts.total() - better - worse


@dataclass(frozen=True)
class Overview:
    """The rows of a study, from the best mean rank to the worst.

    Attributes:
        ranked_comparisons: Those in which every ranked row has a score, one for each distinct experiment.
        test_count: The number of changes that Holm's correction covers.
        has_repeats: Some comparisons are the same experiment, and count once.
    """

    comparisons: list[Comparison]
    rows: list[OverviewRow]
    ranked_comparisons: list[Comparison]
    test_count: int
    has_repeats: bool


def apply_holm_correction(p_values: Sequence[float]) -> list[bool]:
    """Return which of the finite `p_values` are significant at a family-wise error rate of `SIGNIFICANCE_LEVEL`."""
    is_significant = [False] * len(p_values)
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] >= SIGNIFICANCE_LEVEL / (len(p_values) - rank):
            break
        is_significant[index] = True
    return is_significant


def compute_overview(comparisons: Sequence[Comparison]) -> Overview:
    """Compute the overview of `comparisons`, each in its own metric. Zero-learning-rate controls are left out."""
    series = _group_entries(comparisons)
    results = _compute_results(series)
    scored = [{key for key, result in row.items() if math.isfinite(result.score)} for row in results]
    adapted_comparisons = [comparison for comparison in comparisons if not comparison.measures_forgetting]
    ranked_rows, complete_comparisons = _select_ranked_rows(scored, adapted_comparisons)
    ranked_comparisons = _remove_repeats(complete_comparisons)
    ranks: dict[int, list[float]] = {index: [] for index in ranked_rows}
    for comparison in ranked_comparisons:
        losses = [comparison.metric.to_loss(results[index][comparison].score) for index in ranked_rows]
        for index, loss in zip(ranked_rows, losses, strict=True):
            ranks[index].append(sum(other < loss for other in losses) + (losses.count(loss) + 1) / 2)

    rows = []
    for index, row_results in enumerate(results):
        entries = [result.entry for result in row_results.values()]
        changed = [item for item in adapted_comparisons if item in row_results and row_results[item].change]
        rows.append(
            OverviewRow(
                entry=entries[0],
                has_varying_options=len({entry.label for entry in entries}) > 1,
                results=row_results,
                mean_rank=statistics.fmean(ranks[index]) if index in ranks else math.nan,
                counted_results={comparison: row_results[comparison] for comparison in _remove_repeats(changed)},
            )
        )
    rows.sort(key=lambda row: (math.inf if math.isnan(row.mean_rank) else row.mean_rank, get_entry_sort_key(row.entry)))
    changes = [result.change for row in results for result in row.values() if result.change]
    return Overview(
        list(comparisons),
        rows,
        ranked_comparisons,
        test_count=sum(math.isfinite(change.p_value) for change in changes),
        has_repeats=len(_remove_repeats(adapted_comparisons)) < len(adapted_comparisons),
    )


def _group_entries(comparisons: Sequence[Comparison]) -> list[EntriesByComparison]:
    """Group the final entries by label and epoch count. A method's variants merge if no model and dataset has two."""
    pairs = []
    for comparison in comparisons:
        entries = {entry.label: entry for entry in (*comparison.requested_entries, *comparison.final_entries)}
        pairs += [(comparison, entry) for entry in entries.values() if not entry.spec.control_of]

    def get_family(entry: Entry) -> tuple[object, ...]:
        is_variant = entry.spec.changed_options and not entry.spec.outdated
        return (entry.spec.method, entry.epoch, "variants") if is_variant else entry.key

    series = []
    for family in group_by(pairs, lambda pair: get_family(pair[1])).values():
        labels = {(comparison.dataset, comparison.context.backbone, entry.label) for comparison, entry in family}
        if len(labels) == len({label[:2] for label in labels}):
            series.append(dict(family))
        else:
            series += map(dict, group_by(family, lambda pair: pair[1].label).values())
    return series


def _compute_results(series: Sequence[EntriesByComparison]) -> list[dict[Comparison, OverviewResult]]:
    pairs = [pair for entries in series for pair in entries.items()]
    scores = {entry: entry.compute_mean(comparison.metric.key) for comparison, entry in pairs}
    changes = {entry: comparison.compute_change(entry, comparison.metric) for comparison, entry in pairs}
    p_values = {entry: change.p_value for entry, change in changes.items() if change and math.isfinite(change.p_value)}
    is_significant = dict(zip(p_values, apply_holm_correction(list(p_values.values())), strict=True))
    best_scores = {}
    for comparison, group in group_by(pairs, lambda pair: pair[0]).items():
        finite_scores = [scores[entry] for _, entry in group if math.isfinite(scores[entry])]
        best_scores[comparison] = min(finite_scores, key=comparison.metric.to_loss) if len(finite_scores) > 1 else None

    def create_result(comparison: Comparison, entry: Entry) -> OverviewResult:
        change = changes[entry]
        verdict = change.verdict if change else None
        if not is_significant.get(entry, True):
            verdict = Verdict.NOT_DISTINGUISHABLE
        return OverviewResult(entry, scores[entry], change, verdict, scores[entry] == best_scores[comparison])

    return [{pair[0]: create_result(*pair) for pair in entries.items()} for entries in series]


def _select_ranked_rows(
    scored: Sequence[set[Comparison]], comparisons: Sequence[Comparison]
) -> tuple[list[int], list[Comparison]]:
    """Select the most rows that share a comparison, which is all of them if they do, and their shared comparisons."""
    comparisons_by_rows: Mapping[tuple[int, ...], list[Comparison]] = group_by(
        comparisons, lambda comparison: tuple(index for index, row in enumerate(scored) if comparison in row)
    )
    rows = max(comparisons_by_rows, key=lambda rows: (len(rows), len(comparisons_by_rows[rows])), default=())
    return (list(rows), comparisons_by_rows[rows]) if len(rows) > 1 else ([], [])


def _remove_repeats(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Keep one of the comparisons that differ only in `--limit`, scoring or round: the most images, the last round."""

    def get_experiment(comparison: Comparison) -> tuple[object, ...]:
        context = comparison.context
        images = (comparison.dataset, comparison.shift, context.split, context.size)
        protocol = (context.protocol, context.batch_size, context.predict, context.domains, context.shifts)
        return *images, *protocol, context.backbone, context.model, str(context.extra_settings)

    groups = group_by(comparisons, get_experiment).values()
    return [max(group, key=lambda item: (item.image_count, item.stage_spec.round)) for group in groups]
