"""Recommendations in words: which method to use, the evidence, and the cost."""

from dataclasses import dataclass

from tta_bench.analysis.comparison import SOURCE, Comparison, Entry
from tta_bench.analysis.cost import compute_mean_seconds
from tta_bench.analysis.recommendation import Conclusion, GainEvidence, Recommendation
from tta_bench.metrics.bootstrap import SCENES_FOR_VERDICT, Change, Verdict
from tta_bench.metrics.definitions import Metric
from tta_bench.report.labels import format_description, format_timing_environment, format_title
from tta_bench.report.notes import build_caveats, build_protocol_notes
from tta_bench.report.text import (
    format_count,
    format_direction,
    format_duration,
    format_interval,
    format_list,
    format_number,
    format_signed,
)


@dataclass(frozen=True)
class RecommendationView:
    """The text of one recommendation.

    Attributes:
        title: The comparison's title and metric.
        conclusion: None for a stage that measures forgetting.
        paragraphs: The evidence, by heading.
    """

    title: str
    conclusion: Conclusion | None
    headline: str
    paragraphs: dict[str, str]
    notes: list[str]


def build_recommendation_view(recommendation: Recommendation) -> RecommendationView:
    """Put `recommendation` in words."""
    headline, paragraphs = _format_conclusion(recommendation)
    return _build_view(
        recommendation.comparison, recommendation.metric, recommendation.conclusion, headline, paragraphs
    )


def build_forgetting_view(comparison: Comparison) -> RecommendationView:
    """State which methods are worse than the baseline in the stage `comparison`, which measures forgetting."""
    metric, baseline_name = comparison.metric, _format_baseline(comparison)
    entries = [entry for entry in comparison.final_entries if not entry.is_control]
    changes = {entry.label: change for entry in entries if (change := comparison.compute_change(entry, metric))}
    if labels := [label for label, change in changes.items() if change.verdict == Verdict.WORSE]:
        headline = (
            f"Forgetting: {format_list(labels)} {'ends' if len(labels) == 1 else 'end'} worse than {baseline_name}."
        )
    elif any(change.verdict in (Verdict.BETTER, Verdict.NOT_DISTINGUISHABLE) for change in changes.values()):
        headline = f"Forgetting: no method ends worse than {baseline_name} beyond noise."
    else:
        headline = "Forgetting: these results give no verdict."
    paragraphs = {label: f"{_format_change(change)}: {change.verdict}." for label, change in changes.items()}
    return _build_view(comparison, metric, None, headline, paragraphs)


def _build_view(
    comparison: Comparison, metric: Metric, conclusion: Conclusion | None, headline: str, paragraphs: dict[str, str]
) -> RecommendationView:
    protocol = comparison.context.protocol_spec
    return RecommendationView(
        title=f"{format_title(comparison)}. By {metric.title}; {format_direction(metric)}.",
        conclusion=conclusion,
        headline=headline,
        paragraphs={heading: text for heading, text in paragraphs.items() if text},
        notes=[
            f"{format_description(comparison)}.",
            " ".join([f"Protocol {protocol.name}: {protocol.summary}", *build_protocol_notes([comparison])]),
            *build_caveats(comparison, metric),
        ],
    )


def _format_baseline(comparison: Comparison) -> str:
    return "the source model" if comparison.baseline_label == SOURCE else comparison.baseline_label


def _format_conclusion(recommendation: Recommendation) -> tuple[str, dict[str, str]]:
    """Return the headline and the paragraphs, of which some may be empty."""
    comparison, metric, gain = recommendation.comparison, recommendation.metric, recommendation.gain
    baseline, baseline_name = comparison.baseline, _format_baseline(comparison)
    if baseline is None or recommendation.conclusion == Conclusion.NO_SOURCE:
        return f"No recommendation: {baseline_name} has no finished result.", {}
    if recommendation.conclusion == Conclusion.UNDEFINED_METRIC:
        return f"No recommendation: {metric.title} is undefined on these images, which lack a class.", {}
    if recommendation.conclusion == Conclusion.NO_METHOD:
        score = format_number(baseline.compute_mean(metric.key))
        headline = f"No method has a result to compare with {baseline_name}, which scores {score}."
        return headline, {"Controls": _format_better_controls(recommendation)}

    best = gain.entry if gain else recommendation.methods[0]
    result = _format_result(recommendation, best, comparison.find_baseline(best) or baseline)
    if recommendation.conclusion == Conclusion.TOO_FEW_SCENES:
        scene_count = recommendation.changes[best].scene_count
        return "Too few scenes to tell whether any method helps.", {
            f"Best {metric.short_title}": result,
            "Confidence": f"A verdict needs {SCENES_FOR_VERDICT} scenes, and these results have {scene_count}. "
            "Any difference here may be noise.",
        }
    if gain is None:
        return f"Keep {baseline_name}: no method beats it beyond noise.", {
            "Closest": result,
            "Avoid": _format_worse_methods(recommendation),
            "Controls": _format_better_controls(recommendation),
            "Cost": _format_cost(baseline, baseline),
        }
    return _format_gain_headline(gain, baseline_name), {
        "Result": result,
        "Confidence": _format_confidence(recommendation, gain),
        "Controls": _format_control_evidence(gain, metric),
        "Cost": _format_cost(best, baseline),
        "Forgetting": _format_forgetting(gain.forgetting_change),
        "Avoid": _format_worse_methods(recommendation),
    }


def _format_change(change: Change) -> str:
    if interval := format_interval(change):
        return f"{format_signed(change.estimate)} (95% interval {interval})"
    return format_signed(change.estimate)


def _format_result(recommendation: Recommendation, entry: Entry, baseline: Entry) -> str:
    metric, change = recommendation.metric, recommendation.changes[entry]
    before, after = (format_number(item.compute_mean(metric.key)) for item in (baseline, entry))
    subject = entry.label if entry.is_source else f"{entry.label} at {format_count(entry.epoch, 'epoch')}"
    return (
        f"{subject} takes {metric.short_title} from {before} to {after}, "
        f"a change of {_format_change(change)}. It helps {change.helped} of "
        f"{format_count(recommendation.comparison.image_count, 'image')} and harms {change.harmed}."
    )


def _lacks_control(gain: GainEvidence) -> bool:
    return gain.control_comparison is None and gain.entry.compute_mean("backward_passes") > 0


def _format_gain_headline(gain: GainEvidence, baseline_name: str) -> str:
    label = gain.entry.label
    control_verdict = gain.control_comparison.gradient_change.verdict if gain.control_comparison else None
    if control_verdict == Verdict.WORSE:
        return f"{label} beats {baseline_name}, but is better still at learning rate 0."
    if control_verdict not in (None, Verdict.BETTER):
        return f"{label} beats {baseline_name}, but not its own control at learning rate 0."
    if gain.views_change and gain.views_change.verdict != Verdict.BETTER:
        return f"{label} beats {baseline_name}, but not plain averaging over views."
    if _lacks_control(gain):
        return f"Use {label}: it beats {baseline_name} (not tested against a control)."
    return f"Use {label}: it beats {baseline_name}."


def _format_confidence(recommendation: Recommendation, gain: GainEvidence) -> str:
    comparison = recommendation.comparison
    samples = f"{comparison.scene_count} scenes"
    if gain.entry.varied_seeds == "training":
        samples += f" and {format_count(gain.entry.varied_seed_count, 'training seed')},"
    sentences = [f"The interval allows for {samples} and excludes zero."]
    if tied_labels := [entry.label for entry in gain.tied_entries]:
        verb = "beats" if len(tied_labels) == 1 else "beat"
        sentences.append(
            f"{format_list(tied_labels)} also {verb} {comparison.baseline_label} "
            f"and cannot be distinguished from {gain.entry.label}."
        )
    elif len(recommendation.select_methods(Verdict.BETTER)) > 1:
        sentences.append(f"It also beats every other method that beats {comparison.baseline_label}.")
    if (change := gain.per_image_change) and change.verdict != Verdict.BETTER:
        sentences.append(f"{change.metric.title} gives the verdict: {change.verdict}.")
    if (method_count := len(recommendation.methods)) > 1:
        sentences.append(
            f"It is the best of {method_count} methods on these test images, so its gain is biased upward."
        )
    return " ".join(sentences)


def _format_control_evidence(gain: GainEvidence, metric: Metric) -> str:
    sentences = []
    if result := gain.control_comparison:
        beats_source = result.control_change and result.control_change.verdict == Verdict.BETTER
        verb = "also beats source and scores" if beats_source else "scores"
        sentences += [
            f"Its control at learning rate 0 {verb} {format_number(result.control.compute_mean(metric.key))}.",
            f"The gradient steps add {_format_change(result.gradient_change)}: {result.gradient_change.verdict}.",
        ]
    elif _lacks_control(gain):
        sentences.append(
            "It has no finished control, so the gain may not come from its gradient steps. Add --controls."
        )
    if gain.views_change:
        sentences.append(f"Against views, a plain mean over flips and scales: {gain.views_change.verdict}.")
    return " ".join(sentences)


def _format_forgetting(change: Change | None) -> str:
    if change is None:
        return ""
    return f"On the source dataset's clean images afterwards its change is {_format_change(change)}: {change.verdict}."


def _format_worse_methods(recommendation: Recommendation) -> str:
    labels = [entry.label for entry in recommendation.select_methods(Verdict.WORSE)]
    if not labels:
        return ""
    verb = "is" if len(labels) == 1 else "are"
    return f"{format_list(labels)} {verb} worse than {recommendation.comparison.baseline_label}."


def _format_better_controls(recommendation: Recommendation) -> str:
    controls = [
        f"{entry.label}, at {_format_change(change)}"
        for entry, change in recommendation.changes.items()
        if entry.is_control and change.verdict == Verdict.BETTER
    ]
    baseline = recommendation.comparison.baseline_label
    return f"Without any learning, {baseline} is beaten by {format_list(controls)}." if controls else ""


def _format_cost(entry: Entry, baseline: Entry) -> str:
    environment, seconds = next(iter(compute_mean_seconds(entry).items()))
    time = f"{format_duration(seconds)} per image"
    if entry is not baseline and (baseline_seconds := compute_mean_seconds(baseline).get(environment)):
        time += f", {seconds / baseline_seconds:.1f} times as long as {baseline.label},"
    return f"{entry.label} takes {time} on {format_timing_environment(environment)}."
