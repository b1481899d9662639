"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), which needs a quarter of the multiplications.

oneDNN has no such kernel for CPUs. Here the transforms and the 36 channel products are all matrix products.
The algorithm is from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

OUTPUT_SIDE, TILE_SIDE = 4, 6
TILE_AREA = TILE_SIDE**2
# Interpolation points for which the relative error in float32 is about 1e-6.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)


def count_tiles(maps: Tensor) -> int:
    """Return the number of tiles that cover (N, C, H, W) `maps`."""
    row_count, column_count = _get_grid_shape(maps)
    return len(maps) * row_count * column_count


def apply_conv3x3(maps: Tensor, weight: Tensor, *, transforms_forward: bool = True) -> Tensor:
    """Return `conv2d(maps, weight, padding=1)` in channels-last format.

    Args:
        maps: (N, C, H, W) float32.
        weight: (K, C, 3, 3).
        transforms_forward: If false, only the backward pass uses the transforms.
    """
    result: Tensor = _Convolution.apply(maps, weight, transforms_forward)
    return result


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, transforms_forward: bool) -> Tensor:
        # The transforms are computed again in the backward pass: they are 2.25 and 4 times as large.
        context.save_for_backward(maps, weight)
        if not transforms_forward:
            return torch.conv2d(maps, weight, padding=1)
        products = _transform_input(maps) @ _transform_weight(weight).mT
        tiles = _get_transforms()[2] @ products.flatten(1)
        result = _allocate_maps(maps, len(weight))
        for target, source in _pair_tiles(result, tiles):
            target.copy_(source)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        maps, weight = context.saved_tensors
        needs_maps, needs_weight = context.needs_input_grad[:2]
        if torch.is_grad_enabled():  # a second derivative is requested
            arguments = (None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [needs_maps, needs_weight, False])
            gradients = torch.ops.aten.convolution_backward(gradient, maps, weight, *arguments)
            return gradients[0], gradients[1], None
        input_transform, weight_transform, output_transform = _get_transforms()
        tiles = gradient.new_empty(OUTPUT_SIDE**2, count_tiles(maps) * len(weight))
        if any(length % OUTPUT_SIDE for length in maps.shape[2:]):
            tiles.zero_()
        for source, target in _pair_tiles(gradient, tiles):
            target.copy_(source)
        product_gradient = (output_transform.T @ tiles).view(TILE_AREA, -1, len(weight))
        maps_gradient = weight_gradient = None
        if needs_maps:
            tile_gradient = input_transform.T @ (product_gradient @ _transform_weight(weight)).flatten(1)
            maps_gradient = _add_overlapping_tiles(tile_gradient, maps)
        if needs_weight:
            taps = weight_transform.T @ (product_gradient.mT @ _transform_input(maps)).flatten(1)
            weight_gradient = torch.empty_like(weight).copy_(taps.view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1))
        return maps_gradient, weight_gradient, None


@cache
def _get_transforms() -> tuple[Tensor, Tensor, Tensor]:
    """Return the transforms of flattened tiles: (36, 36) of inputs, (36, 9) of weights and (16, 36) of outputs."""
    with torch.inference_mode(False):
        points = torch.tensor(_POINTS, dtype=torch.float64, device="cpu")

        def evaluate_polynomials(term_count: int) -> Tensor:
            at_infinity = torch.eye(term_count, dtype=torch.float64, device="cpu")[-1:]
            return torch.cat([torch.linalg.vander(points, N=term_count), at_infinity])

        matrices = evaluate_polynomials(TILE_SIDE).inverse().T, evaluate_polynomials(3), evaluate_polynomials(4).T
        input_transform, weight_transform, output_transform = (
            torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in matrices
        )
    return input_transform, weight_transform, output_transform


def _get_grid_shape(maps: Tensor) -> tuple[int, int]:
    return -(-maps.shape[2] // OUTPUT_SIDE), -(-maps.shape[3] // OUTPUT_SIDE)


def _allocate_maps(maps: Tensor, channel_count: int) -> Tensor:
    shape = (len(maps), channel_count, *maps.shape[2:])
    return torch.empty(shape, dtype=maps.dtype, device=maps.device, memory_format=torch.channels_last)


def _allocate_padded(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return views of one zeroed buffer: the (N, C, H, W) interior, and the (6, 6, N, rows, columns, C) tiles."""
    (count, channel_count, height, width), (row_count, column_count) = maps.shape, _get_grid_shape(maps)
    padded = maps.new_zeros(count, row_count * OUTPUT_SIDE + 2, column_count * OUTPUT_SIDE + 2, channel_count)
    tiles = padded.unfold(1, TILE_SIDE, OUTPUT_SIDE).unfold(2, TILE_SIDE, OUTPUT_SIDE).permute(4, 5, 0, 1, 2, 3)
    return padded[:, 1 : height + 1, 1 : width + 1].permute(0, 3, 1, 2), tiles


def _transform_input(maps: Tensor) -> Tensor:
    """Return (36, tiles, C)."""
    interior, tiles = _allocate_padded(maps)
    interior.copy_(maps)
    return (_get_transforms()[0] @ tiles.reshape(TILE_AREA, -1)).view(TILE_AREA, -1, maps.shape[1])


def _transform_weight(weight: Tensor) -> Tensor:
    """Return (36, K, C)."""
    return (_get_transforms()[1] @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(TILE_AREA, *weight.shape[:2])


def _add_overlapping_tiles(tiles: Tensor, maps: Tensor) -> Tensor:
    """Sum (36, tiles * C) input tiles into the shape of `maps`, in four parts that each have no overlap."""
    interior, targets = _allocate_padded(maps)
    tiles = tiles.view(targets.shape)
    for rows in (slice(OUTPUT_SIDE), slice(OUTPUT_SIDE, None)):
        for columns in (slice(OUTPUT_SIDE), slice(OUTPUT_SIDE, None)):
            targets[rows, columns].add_(tiles[rows, columns])
    return interior.contiguous(memory_format=torch.channels_last)


def _pair_tiles(maps: Tensor, tiles: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return matching views of (N, C, H, W) `maps` and their (16, tiles * C) output tiles, partial tiles apart."""

    def split_axis(length: int) -> list[tuple[slice, slice, int]]:
        full_count, remainder = divmod(length, OUTPUT_SIDE)
        full = slice(length - remainder), slice(full_count), OUTPUT_SIDE
        partial = slice(length - remainder, None), slice(full_count, None), remainder
        return [part for part, is_present in ((full, full_count), (partial, remainder)) if is_present]

    grid = tiles.view(OUTPUT_SIDE, OUTPUT_SIDE, len(maps), *_get_grid_shape(maps), -1).permute(2, 5, 3, 0, 4, 1)
    return [
        (
            maps[:, :, rows, columns].unflatten(3, (-1, width)).unflatten(2, (-1, height)),
            grid[:, :, tile_rows, :height, tile_columns, :width],
        )
        for rows, tile_rows, height in split_axis(maps.shape[2])
        for columns, tile_columns, width in split_axis(maps.shape[3])
    ]
