"""Differentiable channel statistics, at the speed of BatchNorm's own kernel."""

from typing import Any

import torch
from torch import Tensor


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(maps, None, None, 0.0)
        context.save_for_backward(maps, mean)
        return mean, variance

    @staticmethod
    def backward(context: Any, mean_gradient: Tensor, variance_gradient: Tensor) -> Tensor:
        maps, mean = context.saved_tensors
        count, shape = maps.numel() / len(mean), (-1, *[1] * (maps.ndim - 2))
        slope = 2 * variance_gradient / count
        gradient: Tensor = (maps * slope.view(shape)).add_((mean_gradient / count - slope * mean).view(shape))
        return gradient


def channel_moments(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (C,) mean and biased variance of (N, C, ...) `maps`, in float32."""
    moments: tuple[Tensor, Tensor] = _Moments.apply(maps.float())
    return moments
