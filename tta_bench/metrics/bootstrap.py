"""Paired bootstrap intervals over whole scenes and training seeds, from stored counts alone. See docs/statistics.md."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import stdtr, stdtrit

from tta_bench.metrics.binary import Floats
from tta_bench.metrics.definitions import Metric
from tta_bench.metrics.image_statistics import ImageStatistics
from tta_bench.metrics.ratios import compute_mean_ratio

RESAMPLE_COUNT = 2000
SCENES_FOR_INTERVAL = 5
SCENES_FOR_VERDICT = 10
_TOLERANCE = 1e-10  # a smaller difference between two scores is rounding error
_MAX_BATCH_ROWS = 512  # runs times terms in one matrix product, which bounds memory


class Verdict(StrEnum):
    """The conclusion from a change's interval. The values appear in the CSV."""

    BETTER = "better"
    WORSE = "worse"
    NOT_DISTINGUISHABLE = "not distinguishable"
    TOO_FEW_SCENES = "too few scenes"
    UNDEFINED = "undefined"


@dataclass(frozen=True)
class Change:
    """A score minus a baseline's score, with its 95% interval.

    Attributes:
        metric: The metric, whose direction decides which sign is better.
        estimate: The difference; NaN where the metric is undefined.
        low: The interval's lower bound; NaN with fewer than `SCENES_FOR_INTERVAL` scenes.
        high: The interval's upper bound, likewise.
        scene_count: The scenes that have the classes that the metric needs.
        helped: The number of images whose score improved.
        harmed: The number of images whose score worsened.
        degrees_of_freedom: Of the interval: one less than the scenes, and fewer where training seeds widen it.
    """

    metric: Metric
    estimate: float
    low: float
    high: float
    scene_count: int
    helped: int
    harmed: int
    degrees_of_freedom: float = math.inf

    @property
    def verdict(self) -> Verdict:
        """The conclusion from the interval and the number of scenes."""
        if np.isnan(self.estimate):
            return Verdict.UNDEFINED
        if self.scene_count < SCENES_FOR_VERDICT:
            return Verdict.TOO_FEW_SCENES
        losses = [self.metric.to_loss(bound) for bound in (self.low, self.high)]
        if max(losses) < 0:
            return Verdict.BETTER
        if min(losses) > 0:
            return Verdict.WORSE
        return Verdict.NOT_DISTINGUISHABLE

    @property
    def p_value(self) -> float:
        """The two-sided p-value that the interval implies under Student's t; NaN without a verdict."""
        if self.verdict in (Verdict.UNDEFINED, Verdict.TOO_FEW_SCENES):
            return math.nan
        if not self.estimate:
            return 1.0
        margin = self.estimate - self.low if self.estimate > 0 else self.high - self.estimate
        if margin <= 0:
            return 0.0
        statistic = abs(self.estimate) / margin * stdtrit(self.degrees_of_freedom, 0.975)
        return float(2 * stdtr(self.degrees_of_freedom, -statistic))


class RunPair(NamedTuple):
    """A run and its baseline on the same images, with the training seed of their source model."""

    candidate: ImageStatistics
    baseline: ImageStatistics
    train_seed: int | None = None


class _Scenes:
    """Sums per-image values by scene."""

    def __init__(self, groups: NDArray[Any]) -> None:
        self._order = np.argsort(groups, kind="stable")
        self._starts = np.unique(groups[self._order], return_index=True)[1]
        self.count = len(self._starts)

    def sum(self, values: Floats) -> Floats:
        """Convert (..., images) to (..., scenes)."""
        values = values.take(self._order, axis=-1)
        return values if self.count == len(self._order) else np.add.reduceat(values, self._starts, axis=-1)


class _ResampledRuns(NamedTuple):
    """The first axis of each array is the runs. `influence` is each scene's first-order effect on the score."""

    scores: Floats
    resampled_scores: Floats
    influence: Floats
    image_scores: Floats
    scene_counts: NDArray[np.intp]


def compute_paired_changes(requests: Sequence[Sequence[RunPair]], groups: NDArray[Any], metric: Metric) -> list[Change]:
    """Compute mean changes from baselines, with their intervals.

    Args:
        requests: The pairs of each change. They are averaged within each training seed, and then over those seeds.
        groups: Each image's scene, of shape (images,). Scenes are the resampling unit.
        metric: The metric whose change is computed.

    Returns:
        One change for each request.
    """
    scenes = _Scenes(groups)
    runs = list(dict.fromkeys(run for pairs in requests for pair in pairs for run in pair[:2]))
    run_indices = {run: index for index, run in enumerate(runs)}
    batch_size = max(1, _MAX_BATCH_ROWS // metric.get_terms(runs[0][:1])[0].size)
    batches = [
        _resample_runs(runs[start : start + batch_size], scenes, metric) for start in range(0, len(runs), batch_size)
    ]
    resampled = _ResampledRuns(*map(np.concatenate, zip(*batches, strict=True)))

    candidates, baselines = np.array([[run_indices[run] for run in pair[:2]] for pairs in requests for pair in pairs]).T
    starts = np.cumsum([0, *map(len, requests[:-1])])
    weights = np.concatenate([_compute_pair_weights(pairs) for pairs in requests])

    def average_changes(values: Floats) -> Floats:
        changes = values[candidates] - values[baselines]
        if len(changes) > len(requests):
            changes = np.add.reduceat((changes.T * weights).T, starts)
        changes[np.abs(changes) < _TOLERANCE] = 0
        return np.asarray(changes)

    estimates, resampled_changes, influence, image_changes = map(average_changes, resampled[:4])
    pair_scene_counts = np.minimum(resampled.scene_counts[candidates], resampled.scene_counts[baselines])
    scene_counts = np.minimum.reduceat(pair_scene_counts, starts)
    bounds = np.full((2, len(requests)), np.nan)
    if (has_interval := scene_counts >= SCENES_FOR_INTERVAL).any():
        bounds[:, has_interval] = _compute_scene_intervals(
            estimates[has_interval], resampled_changes[has_interval], influence[has_interval]
        )
    image_losses = metric.to_loss(image_changes)
    image_counts = np.stack([(image_losses < 0).sum(-1), (image_losses > 0).sum(-1)], axis=-1).tolist()
    pair_changes = np.split(resampled.scores[candidates] - resampled.scores[baselines], starts[1:])
    changes = []
    for index, pairs in enumerate(requests):
        (low, high), (helped, harmed) = bounds[:, index].tolist(), image_counts[index]
        scene_count = int(scene_counts[index])
        change = Change(metric, float(estimates[index]), low, high, scene_count, helped, harmed, scene_count - 1)
        changes.append(_include_training_seeds(change, pairs, pair_changes[index]))
    return changes


def _compute_pair_weights(pairs: Sequence[RunPair]) -> list[float]:
    pair_counts = Counter(pair.train_seed for pair in pairs)
    return [1 / (len(pair_counts) * pair_counts[pair.train_seed]) for pair in pairs]


def _resample_runs(runs: Sequence[ImageStatistics], scenes: _Scenes, metric: Metric) -> _ResampledRuns:
    image_terms = [
        np.ascontiguousarray(np.moveaxis(terms, -1, 0), np.float64)
        for terms in metric.get_terms(ImageStatistics.stack(runs))
    ]
    # An image's score is undefined in just one run of a pair where that run is right to predict none of a class.
    best_score = metric.bounds[0 if metric.lower_is_better else 1]
    image_scores = compute_mean_ratio(image_terms[0], image_terms[1], needs_all_terms=False)
    image_scores[np.isnan(image_scores)] = best_score

    numerators, denominators = map(scenes.sum, image_terms)  # (terms, runs, scenes)
    has_term = denominators > 0
    scene_counts = has_term.sum(-1).min(0) if metric.needs_all_terms else has_term.any(0).sum(-1)
    if (denominators == denominators[:, :1]).all():  # as where they count true pixels; saves half of the products
        denominators = denominators[:, :1]
    numerator_totals, denominator_totals = numerators.sum(-1, keepdims=True), denominators.sum(-1, keepdims=True)
    scores = compute_mean_ratio(numerator_totals, denominator_totals, metric.needs_all_terms)[:, 0]

    divisors = np.maximum(denominator_totals, 1)
    residuals = numerators - numerator_totals / divisors * denominators
    influence = (np.sign(numerator_totals) * residuals / divisors).sum(0) / np.maximum(
        (denominator_totals > 0).sum(0), 1
    )

    weights = _draw_resample_weights(scenes.count)
    numerator_sums, denominator_sums = (
        (terms.reshape(-1, scenes.count) @ weights).reshape(*terms.shape[:2], -1)
        for terms in (numerators, denominators)
    )
    resampled_scores = compute_mean_ratio(numerator_sums, denominator_sums, metric.needs_all_terms)
    return _ResampledRuns(scores, resampled_scores, influence, image_scores, scene_counts)


def _compute_scene_intervals(estimates: Floats, resampled_changes: Floats, influence: Floats) -> tuple[Floats, Floats]:
    """Compute intervals from each change's (changes, resamples) values and (changes, scenes) influence.

    The plain percentile interval is too narrow for a few dozen skewed scenes. On each side this takes the wider of
    the expanded percentile interval, which corrects for their number, and the bootstrap-t, which corrects for skew.
    """
    scene_count = influence.shape[-1]
    tail = NormalDist().cdf(-np.sqrt(scene_count / (scene_count - 1)) * _compute_student_quantile(scene_count - 1))
    percentile = _compute_quantiles(resampled_changes, (tail, 1 - tail))

    moments = np.concatenate([influence, influence**2])
    influence_sums, squared_sums = np.split(moments @ _draw_resample_weights(scene_count), 2)
    standard_error = np.sqrt((influence**2).sum(-1, keepdims=True))
    # Where few scenes change, a resample can contain none of them and have zero variance. The floor keeps t finite.
    variance_floor = (standard_error / 4) ** 2 + np.finfo(float).tiny
    resampled_error = np.sqrt(np.maximum(squared_sums - influence_sums**2 / scene_count, variance_floor))
    studentized = estimates - standard_error[:, 0] * _compute_quantiles(
        influence_sums / resampled_error, (0.975, 0.025)
    )
    return np.minimum(percentile[0], studentized[0]), np.maximum(percentile[1], studentized[1])


def _compute_quantiles(values: Floats, levels: Sequence[float]) -> Floats:
    """Compute `np.nanquantile(values, levels, axis=1)` without its loop over rows. A resample can lack a class."""
    ordered, rows = np.sort(values), np.arange(len(values))  # NaN sorts last
    positions = np.multiply.outer(levels, (~np.isnan(ordered)).sum(-1) - 1)
    below, above = (ordered[rows, round_index(positions).astype(np.intp)] for round_index in (np.floor, np.ceil))
    return np.asarray(below + (above - below) * (positions % 1))


def _include_training_seeds(change: Change, pairs: Sequence[RunPair], pair_changes: Floats) -> Change:
    """Widen the interval over scenes by the uncertainty of the mean over training seeds.

    Resampling a few seeds understates their variance, and has too short tails. So the variance that it would give is
    computed exactly, unbiased and scaled by Student's t, and the two margins add in quadrature.
    """
    changes_by_seed: dict[int | None, list[float]] = {}
    for pair, pair_change in zip(pairs, pair_changes.tolist(), strict=True):
        changes_by_seed.setdefault(pair.train_seed, []).append(pair_change)
    seed_count = len(changes_by_seed)
    if seed_count == 1 or math.isnan(change.low):
        return change
    standard_error = np.std([fmean(values) for values in changes_by_seed.values()], ddof=1) / math.sqrt(seed_count)
    if standard_error < _TOLERANCE:
        return change
    seed_margin = float(stdtrit(seed_count - 1, 0.975) * standard_error)
    scene_margin = (change.high - change.low) / 2
    # Satterthwaite's approximation.
    degrees_of_freedom = (scene_margin**2 + seed_margin**2) ** 2 / (
        scene_margin**4 / change.degrees_of_freedom + seed_margin**4 / (seed_count - 1)
    )
    return replace(
        change,
        low=change.estimate - math.hypot(change.estimate - change.low, seed_margin),
        high=change.estimate + math.hypot(change.high - change.estimate, seed_margin),
        degrees_of_freedom=degrees_of_freedom,
    )


@lru_cache(maxsize=4)
def _draw_resample_weights(scene_count: int) -> Floats:
    """Draw each scene's multiplicity, (scenes, resamples). The fixed seed makes an interval independent of others."""
    rng = np.random.default_rng(0)
    weights = [
        np.bincount(rng.integers(scene_count, size=scene_count), minlength=scene_count) for _ in range(RESAMPLE_COUNT)
    ]
    return np.stack(weights, axis=1, dtype=np.float64)


def _compute_student_quantile(degrees_of_freedom: int) -> float:
    """Approximate Student's 97.5% quantile by Fisher's expansion, within 0.01 from four degrees of freedom."""
    z = NormalDist().inv_cdf(0.975)
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return float(sum(term / degrees_of_freedom**power for power, term in enumerate(terms)))
