"""BatchNorm on a batch's own statistics, for channel counts that do not fill a CPU's vectors.

PyTorch's channels-last kernel is up to ten times slower on HRNet's 18 channels than on 16 or 32. Here several
neighbouring pixels are read as one row that does fill them, and the row's statistics are then pooled by channel.
"""

import math
from typing import Any

import torch
from torch import Tensor

VECTOR_WIDTH = 16
MIN_ELEMENT_COUNT = 40_000  # below it the extra calls cost more than they save


def _count_pixels_per_row(maps: Tensor) -> int:
    return VECTOR_WIDTH // math.gcd(VECTOR_WIDTH, maps.shape[1])


def is_supported_input(maps: Tensor) -> bool:
    """Return whether `apply_batch_norm` accepts `maps` and is faster on it than PyTorch's kernel."""
    if (
        maps.dim() != 4
        or maps.dtype != torch.float32
        or maps.numel() < MIN_ELEMENT_COUNT
        or maps.shape[1] % VECTOR_WIDTH == 0
    ):
        return False
    fills_rows = maps.numel() % (maps.shape[1] * _count_pixels_per_row(maps)) == 0
    return fills_rows and maps.is_contiguous(memory_format=torch.channels_last)


def _view_as_rows(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(-1, _count_pixels_per_row(maps), maps.shape[1]).flatten(1)


def _apply_channel_affine(factor: Tensor, offset: Tensor, maps: Tensor) -> Tensor:
    result = torch.empty_like(maps)
    torch.addcmul(offset, _view_as_rows(maps), factor, out=_view_as_rows(result))
    return result


class _BatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        inverse_std = (variance + eps).rsqrt()
        ctx.save_for_backward(maps, weight, mean, inverse_std)
        ctx.eps, factor = eps, weight * inverse_std
        factors = torch.stack([factor, bias - mean * factor]).repeat(1, _count_pixels_per_row(maps))
        return _apply_channel_affine(factors[0], factors[1], maps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        maps, weight, mean, inverse_std = ctx.saved_tensors
        native_backward, pixel_count = torch.ops.aten.native_batch_norm_backward, _count_pixels_per_row(maps)
        if torch.is_grad_enabled():  # a second derivative is required
            return (
                *native_backward(gradient, maps, weight, None, None, mean, inverse_std, True, ctx.eps, [True] * 3),
                None,
                None,
                None,
            )
        rows, (means, row_inverse_stds) = (
            _view_as_rows(gradient),
            torch.stack([mean, inverse_std]).repeat(1, pixel_count),
        )
        _, *sums = native_backward(
            rows,
            _view_as_rows(maps),
            row_inverse_stds,
            None,
            None,
            means,
            row_inverse_stds,
            True,
            ctx.eps,
            [False, True, True],
        )
        weight_gradient, bias_gradient = torch.stack(sums).view(2, pixel_count, -1).sum(1)
        gradient_factor = weight * inverse_std
        mean_factor = gradient_factor * (-maps.shape[1] / maps.numel())
        input_factor = mean_factor * inverse_std * weight_gradient
        factors = torch.stack(
            [gradient_factor, input_factor, mean_factor * bias_gradient - input_factor * mean]
        ).repeat(1, pixel_count)
        input_gradient = _apply_channel_affine(factors[1], factors[2], maps)
        _view_as_rows(input_gradient).addcmul_(rows, factors[0])
        return input_gradient, weight_gradient, bias_gradient, None, None, None


def apply_batch_norm(
    maps: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    momentum: float,
    eps: float,
) -> Tensor:
    """Compute `F.batch_norm` in training mode, for (N, C, H, W) `maps` that satisfy `is_supported_input`."""
    channel_count = maps.shape[1]
    with torch.no_grad():
        means, variances = (
            statistic.view(-1, channel_count)
            for statistic in torch.batch_norm_update_stats(_view_as_rows(maps), None, None, 0)
        )
        mean = means.mean(0)
        variance = (variances + (means - mean).square()).mean(0)
        if running_mean is not None and running_var is not None:
            # Through `data`, as in PyTorch's kernel: an earlier pass may have saved these for its backward.
            running_mean.data.lerp_(mean, momentum)
            running_var.data.lerp_(variance * (maps.numel() / (maps.numel() - channel_count)), momentum)
    normalized: Tensor = _BatchNormFunction.apply(maps, weight, bias, mean, variance, eps)
    return normalized
