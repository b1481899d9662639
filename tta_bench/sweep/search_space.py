"""The option values that `tune` tries."""

import dataclasses
import math
import random
import typing
from collections.abc import Collection, Sequence
from typing import Any

from tta_bench.core.hashing import derive_seed
from tta_bench.core.options import Range, split_optional


def sample_candidates(
    method: str, defaults: Any, fixed_names: Collection[str], trial_count: int
) -> list[dict[str, Any]]:
    """Return the defaults, then a Latin hypercube over the search space that a method's options declare.

    Args:
        method: The method's name, which seeds the sample.
        defaults: An instance of its `Options`.
        fixed_names: Options that are not searched.
        trial_count: The number of candidates, at least 2.

    Returns:
        The searched options of each trial, or an empty list if there is nothing to search.
    """
    spaces = {
        field.name: space
        for field in dataclasses.fields(defaults)
        if field.name not in fixed_names and (space := field.metadata.get("search"))
    }
    if not spaces:
        return []
    generator, annotations = random.Random(derive_seed("tune", method)), typing.get_type_hints(type(defaults))
    sample_count = trial_count - 1
    strata = {name: generator.sample(range(sample_count), sample_count) for name in spaces}
    samples = [
        {
            name: _select_value(space, (strata[name][index] + 0.5) / sample_count, annotations[name])
            for name, space in spaces.items()
        }
        for index in range(sample_count)
    ]
    return [{name: getattr(defaults, name) for name in spaces}, *samples]


def _select_value(space: Range | Sequence[object], quantile: float, annotation: Any) -> object:
    if not isinstance(space, Range):
        return space[int(quantile * len(space))]
    low, high = (math.log(space.low), math.log(space.high)) if space.log else (space.low, space.high)
    value = low + quantile * (high - low)
    value = math.exp(value) if space.log else value
    if split_optional(annotation)[0] is int:
        return round(value)
    # Two significant digits are readable, unless they leave a narrow range.
    rounded = float(f"{value:.2g}")
    return rounded if min(space.low, space.high) <= rounded <= max(space.low, space.high) else value
