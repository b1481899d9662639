"""A method's score as a function of the epoch, of the index in a stream, or of one setting."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from tta_bench.analysis.comparison import NO_SHIFT, Comparison, Entry, select_plotted_entries
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.study import Study, split_shift
from tta_bench.data.shifts import SHIFTS
from tta_bench.metrics.definitions import Metric


@dataclass(frozen=True)
class Curve:
    """The values `y` at `x` of the configuration of `entry`, with an optional (low, high) `band` for each point."""

    entry: Entry
    x: Sequence[float]
    y: Sequence[float]
    band: Sequence[tuple[float, float]] = ()


def subtract_source(curves: Sequence[Curve]) -> list[Curve]:
    """Subtract the source model's curve from all `curves`, dropping those that share no point with it."""
    source = next(dict(zip(curve.x, curve.y, strict=True)) for curve in curves if curve.entry.is_source)
    changes = [
        replace(curve, y=[y - source.get(x, math.nan) for x, y in zip(curve.x, curve.y, strict=True)])
        for curve in curves
    ]
    return [curve for curve in changes if any(map(math.isfinite, curve.y))]


def compute_epoch_curves(comparison: Comparison, max_band_count: int) -> list[Curve]:
    """Compute each method's score by epoch, with the interval of its change from source as the band.

    A method with several epochs starts from the source model's score at 0. A method with one has one point.

    Args:
        comparison: The comparison.
        max_band_count: If more methods have several epochs, no curve has a band.

    Returns:
        The curves, or none if no method has several epochs.
    """
    metric = comparison.metric
    entries = select_plotted_entries(comparison.entries, metric)
    all_series = group_by(entries, lambda entry: entry.label).values()
    curve_count = sum(len(series) > 1 for series in all_series)
    if not curve_count:
        return []

    def compute_point(entry: Entry) -> tuple[float, float, tuple[float, float]]:
        score, (low, high) = entry.compute_mean(metric.key), metric.bounds
        change = comparison.compute_source_change(entry, metric)
        if change is None or math.isnan(change.low):
            return entry.epoch, score, (math.nan, math.nan)
        offset = score - change.estimate
        return entry.epoch, score, (max(change.low + offset, low), min(change.high + offset, high))

    source_scores = [entry.compute_mean(metric.key) for entry in entries if entry.is_source]
    curves = []
    for series in all_series:
        if series[0].is_source:
            curves.append(Curve(series[0], [0, max(entry.epoch for entry in entries)], source_scores * 2))
        elif len(series) == 1:
            curves.append(Curve(series[0], [series[0].epoch], [series[0].compute_mean(metric.key)]))
        elif curve_count > max_band_count:
            epochs = [*(0 for _ in source_scores), *(entry.epoch for entry in series)]
            curves.append(
                Curve(series[0], epochs, [*source_scores, *(item.compute_mean(metric.key) for item in series)])
            )
        else:
            initial_points = [(0, score, (score, score)) for score in source_scores]
            curves.append(Curve(series[0], *zip(*initial_points, *map(compute_point, series), strict=True)))
    return curves


def compute_block_scores(entry: Entry, block_ends: Sequence[int], metric: Metric) -> list[float]:
    """Score the consecutive blocks of the stream that end at `block_ends`, averaging over the runs' orders."""
    streams = (scores.statistics[np.argsort(scores.rows)] for scores in entry.scores.values())
    blocks = list(pairwise([0, *block_ends]))
    block_scores = [[metric.compute(stream[start:end]) for start, end in blocks] for stream in streams]
    return [float(score) for score in np.mean(block_scores, axis=0)]


def compute_stream_curves(stages: Sequence[Comparison], block_count: int) -> list[Curve]:
    """Compute each method's score along the `stages` of one stream, in `block_count` blocks per stage."""
    metric = stages[0].metric
    starts = list(accumulate((stage.image_count for stage in stages), initial=0))
    curves = []
    for entry in select_plotted_entries(stages[0].final_entries, metric):
        x: list[float] = []
        y: list[float] = []
        for stage, start in zip(stages, starts, strict=False):
            block_ends = [stage.image_count * (index + 1) // block_count for index in range(block_count)]
            for stage_entry in stage.final_entries:
                if stage_entry.key == entry.key:
                    x += [start, *(start + (low + high) / 2 for low, high in pairwise([0, *block_ends]))]
                    y += [math.nan, *compute_block_scores(stage_entry, block_ends, metric)]  # NaN breaks the line
        if any(map(math.isfinite, y)):
            curves.append(Curve(entry, x, y))
    return curves


def compute_setting_curves(comparisons: Mapping[float, Comparison]) -> list[Curve]:
    """Compute each configuration's score in `comparisons`, by their keys. It has a point only where it ran."""
    points = [
        (x, entry, entry.compute_mean(comparison.metric.key))
        for x, comparison in sorted(comparisons.items())
        for entry in select_plotted_entries(comparison.final_entries, comparison.metric)
    ]
    return [
        Curve(series[0][1], [x for x, _, _ in series], [y for _, _, y in series])
        for series in group_by(points, lambda point: point[1].key).values()
    ]


@dataclass(frozen=True)
class SeveritySweep:
    """Comparisons that differ only in one shift's severity. The clean images are at `neutral_severity`."""

    shift_name: str
    neutral_severity: float | None
    comparisons: Mapping[float, Comparison]


def find_severity_sweeps(study: Study) -> Iterator[SeveritySweep]:
    """Yield a sweep for each shift, test set, model and protocol that has at least two severities."""
    unstaged = (item for item in study.comparisons if not item.context.protocol_spec.has_stages)
    for comparisons in group_by(unstaged, lambda item: replace(item.context, shifts=()).comparison_key).values():
        comparisons_by_shift = group_by(comparisons, lambda item: split_shift(item.shift)[0])
        clean_comparisons = comparisons_by_shift.pop(NO_SHIFT, [])
        for name, shifted_comparisons in comparisons_by_shift.items():
            by_severity = {split_shift(comparison.shift)[1]: comparison for comparison in shifted_comparisons}
            neutral_severity = SHIFTS[name].neutral if name in SHIFTS else None
            if clean_comparisons and neutral_severity is not None:
                by_severity[neutral_severity] = clean_comparisons[0]
            if len(by_severity) > 1:
                yield SeveritySweep(name, neutral_severity, by_severity)


def find_batch_size_sweeps(study: Study) -> list[dict[float, Comparison]]:
    """Find the groups of comparisons that differ only in the batch size, each by batch size."""
    groups = group_by(study.comparisons, lambda item: (replace(item.context, batch_size=0).comparison_key, item.stage))
    return [{item.context.batch_size: item for item in group} for group in groups.values() if len(group) > 1]


def compute_option_curves(comparison: Comparison) -> dict[str, list[Curve]]:
    """Compute, by option name, a curve for each group of entries that differ only in that numeric option."""
    metric = comparison.metric
    entries = [entry for entry in select_plotted_entries(comparison.final_entries, metric) if not entry.spec.outdated]
    curves: dict[str, list[Curve]] = {}
    for variants in group_by(entries, lambda entry: (entry.spec.method, entry.epoch)).values():
        for name in dict.fromkeys(name for entry in variants for name in entry.spec.changed_options):
            for series in _group_by_other_options(variants, name):
                x, y = [item.spec.options[name] for item in series], [item.compute_mean(metric.key) for item in series]
                curves.setdefault(name, []).append(Curve(series[0], x, y))
    return curves


def _group_by_other_options(variants: Sequence[Entry], name: str) -> list[list[Entry]]:
    """Group the `variants` whose option `name` is a number, sorted by it. Groups of one are dropped."""
    numeric = [entry for entry in variants if type(entry.spec.options.get(name)) in (int, float)]
    numeric.sort(key=lambda entry: entry.spec.options[name])
    groups = group_by(numeric, lambda entry: str(sorted({**entry.spec.options, name: None}.items())))
    return [group for group in groups.values() if len(group) > 1]


def compute_reliability_curves(comparison: Comparison) -> list[Curve]:
    """Compute each method's accuracy by mean confidence, in percent, over the occupied bins of all its runs."""
    curves = []
    for entry in select_plotted_entries(comparison.final_entries, comparison.metric):
        arrays = [scores.calibration for scores in entry.scores.values() if scores.calibration is not None]
        if len(arrays) == len(entry.scores):
            bins = np.sum(arrays, axis=0)
            pixels, correct, confidence = bins[bins[:, 0] > 0].T
            if len(pixels):
                curves.append(Curve(entry, (100 * confidence / pixels).tolist(), (100 * correct / pixels).tolist()))
    return curves
