"""Dispatch of functional calls to faster CPU kernels. The modules that methods see are unchanged."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from tta_bench.backends import narrow_norm, winograd

# With AVX2, PyTorch's BLAS reaches the processor's peak and beats oneDNN's weight gradients by a third.
# With AVX-512 on AMD processors, it has half of oneDNN's speed.
PREFERS_BLAS = torch.backends.cpu.get_cpu_capability() == "AVX2"
# Below these sizes the transforms, or BLAS's packing, cost more than they save.
MIN_BLAS_CHANNELS = 128
MIN_WINOGRAD_TILES = 48
MIN_WINOGRAD_BACKWARD_CHANNELS, MIN_WINOGRAD_BACKWARD_TILES = 64, 256


def _apply_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if PREFERS_BLAS and groups == 1 and stride in (1, (1, 1)) and _is_plain_float32(input, weight):
        channel_count = min(weight.shape[:2])
        if weight.shape[2:] == (1, 1) and padding in (0, (0, 0)) and channel_count >= MIN_BLAS_CHANNELS:
            return F.linear(input.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        if weight.shape[2:] == (3, 3) and padding in (1, (1, 1)) and dilation in (1, (1, 1)):
            tile_count = winograd.count_tiles(input)
            transforms_forward = channel_count >= MIN_BLAS_CHANNELS and tile_count >= MIN_WINOGRAD_TILES
            is_large = channel_count >= MIN_WINOGRAD_BACKWARD_CHANNELS and tile_count >= MIN_WINOGRAD_BACKWARD_TILES
            if transforms_forward or (is_large and weight.requires_grad):
                result = winograd.apply_conv3x3(input, weight, transforms_forward=transforms_forward)
                return result if bias is None else result + bias[:, None, None]
    # On one thread PyTorch dispatches an undilated 1x1 kernel to BLAS. Dilation selects oneDNN, with the same result.
    if torch.get_num_threads() == 1 and weight.shape[2:] == (1, 1):
        dilation = 2
    return F.conv2d(input, weight, bias, stride, padding, dilation, groups)


def _is_plain_float32(input: Tensor, weight: Tensor) -> bool:
    """Return whether the call is on channels-last float32 maps, outside autocast and `torch.func`."""
    if torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active():
        return False
    is_channels_last = input.dim() == 4 and input.is_contiguous(memory_format=torch.channels_last)
    return is_channels_last and input.dtype == weight.dtype == torch.float32


def _apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve the tokens as a channels-last image, which selects oneDNN."""
    if PREFERS_BLAS or weight.dim() != 2 or not input.numel():
        return F.linear(input, weight, bias)
    tokens = input.reshape(1, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
    kernel = weight.reshape(len(weight), 1, 1, -1).permute(0, 3, 1, 2)
    return _apply_conv2d(tokens, kernel, bias).permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


def _apply_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training and weight is not None and bias is not None and narrow_norm.is_supported_input(input):
        return narrow_norm.apply_batch_norm(input, running_mean, running_var, weight, bias, momentum, eps)
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


_REPLACEMENTS: dict[object, Callable[..., Tensor]] = {
    F.conv2d: _apply_conv2d,
    F.linear: _apply_linear,
    F.batch_norm: _apply_batch_norm,
}


class FastKernels(TorchFunctionMode):
    """A context in which `conv2d`, `linear` and `batch_norm` use the replacements above."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))
