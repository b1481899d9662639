"""Quantiles from a partial sort, which is faster than `torch.quantile` and reads no value on the host."""

import math

from torch import Tensor


def compute_quantile(values: Tensor, fraction: float) -> Tensor:
    """Return the `fraction` quantile of all `values`, interpolated linearly as by `torch.quantile`."""
    from_top = fraction > 0.5
    position = (1 - fraction if from_top else fraction) * (values.numel() - 1)
    extremes = values.flatten().topk(math.ceil(position) + 1, largest=from_top).values
    return extremes[math.floor(position)].lerp(extremes[-1], position % 1)
