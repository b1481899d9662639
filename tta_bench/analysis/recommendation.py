"""Which method to use in each comparison, and the evidence. report/recommendation.py puts it in words."""

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from tta_bench.analysis.comparison import VIEWS, Comparison, Entry, get_baseline_scores
from tta_bench.analysis.controls import ControlComparison, compare_with_control
from tta_bench.analysis.pairing import compute_changes
from tta_bench.analysis.study import Study
from tta_bench.metrics.bootstrap import Change, Verdict
from tta_bench.metrics.definitions import Metric


class Conclusion(StrEnum):
    """The result of one comparison."""

    NO_SOURCE = auto()  # the baseline has no finished result
    UNDEFINED_METRIC = auto()
    NO_METHOD = auto()
    TOO_FEW_SCENES = auto()
    NO_GAIN = auto()
    SHARED_GAIN = auto()  # the best method beats the baseline, but not one of its controls
    GAIN = auto()


@dataclass(frozen=True)
class GainEvidence:
    """Further tests of the best method that beats the baseline. A change is None where its baseline did not run.

    Attributes:
        entry: The method.
        tied_entries: The other methods that beat the baseline and that it does not beat.
        per_image_change: Its change from the baseline by the metric's per-image form.
        views_change: Its change from `views`.
        control_comparison: Its comparison with its zero-learning-rate control.
        forgetting_change: Its change from the baseline on the source dataset after a continual run.
    """

    entry: Entry
    tied_entries: list[Entry]
    per_image_change: Change | None
    views_change: Change | None
    control_comparison: ControlComparison | None
    forgetting_change: Change | None


@dataclass(frozen=True)
class Recommendation:
    """The conclusion of one comparison.

    Attributes:
        changes: Each final entry's change from the baseline, controls included.
        methods: The entries of `changes` that are not controls, from the best change to the worst.
        gain: Set if a method beats the baseline.
    """

    comparison: Comparison
    metric: Metric
    conclusion: Conclusion
    changes: dict[Entry, Change] = field(default_factory=dict)
    methods: list[Entry] = field(default_factory=list)
    gain: GainEvidence | None = None

    def select_methods(self, verdict: Verdict) -> list[Entry]:
        """Select the `methods` whose change from the baseline has this verdict."""
        return [entry for entry in self.methods if self.changes[entry].verdict == verdict]


def compute_recommendations(study: Study, metric_key: str | None = None) -> list[Recommendation]:
    """Compute a recommendation for each comparison. A forgetting stage is evidence for the stages before it.

    Args:
        study: The study.
        metric_key: Replaces the main metric of each comparison that has this one.
    """
    forgetting_stages = {item.stream_key: item for item in study.comparisons if item.measures_forgetting}
    return [
        _compute_recommendation(
            comparison,
            forgetting_stages.get(comparison.stream_key),
            comparison.metrics.get(metric_key or "", comparison.metric),
        )
        for comparison in study.comparisons
        if not comparison.measures_forgetting
    ]


def _compute_recommendation(
    comparison: Comparison, forgetting_stage: Comparison | None, metric: Metric
) -> Recommendation:
    baseline = comparison.baseline
    if baseline is None or not baseline.scores:
        return Recommendation(comparison, metric, Conclusion.NO_SOURCE)
    if math.isnan(baseline.compute_mean(metric.key)):
        return Recommendation(comparison, metric, Conclusion.UNDEFINED_METRIC)
    changes = {
        entry: change for entry in comparison.final_entries if (change := comparison.compute_change(entry, metric))
    }
    methods = [entry for entry in changes if not entry.is_control]
    methods.sort(key=lambda entry: metric.to_loss(changes[entry].estimate))
    recommendation = Recommendation(comparison, metric, Conclusion.NO_GAIN, changes, methods)
    if not methods:
        return replace(recommendation, conclusion=Conclusion.NO_METHOD)
    if changes[methods[0]].verdict == Verdict.TOO_FEW_SCENES:
        return replace(recommendation, conclusion=Conclusion.TOO_FEW_SCENES)
    if not (winners := recommendation.select_methods(Verdict.BETTER)):
        return recommendation

    gain = _collect_evidence(comparison, forgetting_stage, winners, metric)
    changes_from_controls = [gain.views_change]
    if gain.control_comparison:
        changes_from_controls.append(gain.control_comparison.gradient_change)
    beats_controls = all(change.verdict == Verdict.BETTER for change in changes_from_controls if change)
    return replace(recommendation, conclusion=Conclusion.GAIN if beats_controls else Conclusion.SHARED_GAIN, gain=gain)


def _collect_evidence(
    comparison: Comparison, forgetting_stage: Comparison | None, winners: list[Entry], metric: Metric
) -> GainEvidence:
    best, *other_winners = winners
    views = next((entry for entry in comparison.final_entries if entry.spec.method == VIEWS), None)
    requests = [(best.scores, get_baseline_scores(entry)) for entry in (views, *other_winners)]
    views_change, *winner_changes = compute_changes(requests, metric)
    tied_entries = [
        entry
        for entry, change in zip(other_winners, winner_changes, strict=True)
        if change and change.verdict != Verdict.BETTER
    ]
    per_image_change = forgetting_change = None
    if metric.per_image_key:
        per_image_change = comparison.compute_change(best, comparison.metrics[metric.per_image_key])
    if forgetting_stage:
        for entry in forgetting_stage.final_entries:
            if entry.label == best.label:
                forgetting_change = forgetting_stage.compute_change(entry, metric)
    return GainEvidence(
        entry=best,
        tied_entries=tied_entries,
        per_image_change=per_image_change,
        views_change=views_change,
        control_comparison=compare_with_control(comparison, best, metric),
        forgetting_change=forgetting_change,
    )
