"""Pairing of scores with a baseline's, by training seed, adaptation seed and image. Every change is computed here."""

from collections.abc import Mapping, Sequence
from itertools import batched

from tta_bench.analysis.scores import RunSeeds, Scores
from tta_bench.metrics.bootstrap import Change, RunPair, compute_paired_changes
from tta_bench.metrics.definitions import Metric

type ScoresBySeed = Mapping[RunSeeds, Scores]

_BATCH_SIZE = 64  # changes whose resamples are in memory at once


def compute_changes(requests: Sequence[tuple[ScoresBySeed, ScoresBySeed]], metric: Metric) -> list[Change | None]:
    """Compute the mean change from a baseline, over the seeds that both sides have finished.

    Args:
        requests: Pairs of a candidate's scores and its baseline's, all on one test set.
        metric: The metric whose change is computed.

    Returns:
        One change per request. None where the sides share no seed, are the same cells, differ in their images, or
        did not record the metric.
    """
    pairs_by_index = {index: pairs for index, request in enumerate(requests) if (pairs := _pair_by_seed(*request))}
    changes: dict[int, Change] = {}
    if pairs_by_index:
        _, reference = next(pair for pairs in pairs_by_index.values() for pair in pairs.values())
        valid_indices = [
            index
            for index, pairs in pairs_by_index.items()
            if all(
                scores.has_same_images(reference) and metric.is_recorded(scores.statistics)
                for pair in pairs.values()
                for scores in pair
            )
        ]
        for indices in batched(valid_indices, _BATCH_SIZE, strict=False):
            run_pairs = [
                [
                    RunPair(candidate.statistics, baseline.statistics, seeds.train_seed)
                    for seeds, (candidate, baseline) in pairs_by_index[index].items()
                ]
                for index in indices
            ]
            batch_changes = compute_paired_changes(run_pairs, reference.groups, metric)
            changes.update(zip(indices, batch_changes, strict=True))
    return [changes.get(index) for index in range(len(requests))]


def _pair_by_seed(candidate: ScoresBySeed, baseline: ScoresBySeed) -> dict[RunSeeds, tuple[Scores, Scores]]:
    shared_seeds = sorted(candidate.keys() & baseline.keys())
    return {key: (candidate[key], baseline[key]) for key in shared_seeds if candidate[key] is not baseline[key]}
