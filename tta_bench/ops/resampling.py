"""Bilinear resampling as matrix products, whose CUDA backward is deterministic, unlike that of `interpolate`."""

import torch
from torch import Tensor

from tta_bench.ops.constants import get_constant


def build_sampling_matrix(positions: Tensor, length: int) -> Tensor:
    """Build the float32 matrix that samples an axis linearly, with edge padding.

    Args:
        positions: (..., M) coordinates in pixels; 0 is the centre of the first pixel.
        length: The number of pixels on the axis.

    Returns:
        (..., M, length) weights on the device of `positions`.
    """
    pixels = torch.arange(length, device=positions.device)
    return (1 - (positions.clamp(0, length - 1)[..., None] - pixels).abs()).clamp(min=0).float()


def build_resizing_matrix(
    input_length: int, output_length: int, device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return the (output_length, input_length) matrix that resizes an axis. It is cached: do not modify it."""

    def build_matrix() -> Tensor:
        centres = torch.arange(output_length, device=device, dtype=torch.float64) + 0.5
        return build_sampling_matrix(centres * (input_length / output_length) - 0.5, input_length).to(dtype)

    return get_constant(("resizing matrix", input_length, output_length, dtype), device, build_matrix)


def resize_maps(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize (..., H, W) `maps` bilinearly to `size`, which is (height, width), without antialiasing."""
    if maps.shape[-2:] == tuple(size):
        return maps
    rows, columns = (
        build_resizing_matrix(input_length, output_length, maps.device, maps.dtype)
        for input_length, output_length in zip(maps.shape[-2:], size, strict=True)
    )
    return rows @ maps @ columns.T


def add_upsampled(base: Tensor, levels: list[Tensor]) -> Tensor:
    """Add each (N, C, h, w) level, resized, to the (N, C, H, W) `base`. The full-size map is written only once."""
    batch_size, channel_count, height, width = base.shape
    widened_levels = [
        build_resizing_matrix(level.shape[3], width, base.device, level.dtype) @ level.permute(0, 2, 3, 1)
        for level in levels
    ]
    rows = torch.cat([build_resizing_matrix(level.shape[2], height, base.device, base.dtype) for level in levels], 1)
    flat_base = base.permute(0, 2, 3, 1).reshape(batch_size, height, -1)
    total = torch.baddbmm(flat_base, rows.expand(batch_size, -1, -1), torch.cat(widened_levels, 1).flatten(2))
    return total.view(batch_size, height, width, channel_count).permute(0, 3, 1, 2)
