"""Hold out part of a split for validation."""

from collections import Counter
from collections.abc import Sequence

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import compute_digest
from tta_bench.data.dataset import Sample


def split_holdout(samples: Sequence[Sample], fraction: float) -> tuple[tuple[Sample, ...], tuple[Sample, ...]]:
    """Return the remaining samples and a holdout of about `fraction`, in whole groups chosen by their names alone.

    Raises:
        InputError: If `fraction` is not between 0 and 1, or there are fewer than two groups.
    """
    if not 0 < fraction < 1:
        raise InputError(f"The holdout fraction must lie between 0 and 1, not {fraction}.")
    group_sizes = Counter(sample.group for sample in samples)
    if len(group_sizes) < 2:
        raise InputError(
            f"Holding out validation images needs at least two groups (scenes), and there are {len(group_sizes)}. "
            "Add a val split, or images of other scenes."
        )
    groups = sorted(group_sizes, key=compute_digest)
    holdout_groups: set[str] = set()
    missing_count = fraction * len(samples)
    for group in groups:
        is_closer_to_target = group_sizes[group] < 2 * missing_count
        if is_closer_to_target and len(holdout_groups) < len(group_sizes) - 1:
            holdout_groups.add(group)
            missing_count -= group_sizes[group]
    holdout_groups = holdout_groups or {min(groups, key=group_sizes.__getitem__)}
    return (
        tuple(sample for sample in samples if sample.group not in holdout_groups),
        tuple(sample for sample in samples if sample.group in holdout_groups),
    )
