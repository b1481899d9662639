"""Geometric views of images, and the mapping of a view's prediction back to the image's pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tta_bench.adaptation.randomness import draw_random
from tta_bench.ops.resampling import build_sampling_matrix, resize_maps


@dataclass(frozen=True)
class Views:
    """One flipped, enlarged and cropped view per image.

    With both running from -1 to 1, a view's coordinate u shows the image's coordinate `scale * u + offset`.

    Attributes:
        scale: (N, 2), rows first. A negative scale is a flip.
        offset: (N, 2), rows first.
    """

    scale: Tensor
    offset: Tensor

    @classmethod
    def draw(cls, count: int, least: float = 1.05, most: float = 1.2) -> Self:
        """Draw `count` views, each axis enlarged by `least` to `most`. Every device gets the same views."""

        def draw_parameters() -> Tensor:
            scale = 1 / (least + (most - least) * torch.rand(count, 2, dtype=torch.float64))
            offset = (2 * torch.rand(count, 2, dtype=torch.float64) - 1) * (1 - scale)
            scale[:, 1] *= torch.where(torch.rand(count) < 0.5, -1, 1)
            return torch.stack([scale, offset])

        return cls(*draw_random(draw_parameters).unbind())

    def of(self, images: Tensor) -> Tensor:
        """Return the views of (N, C, H, W) `images`, at the same size."""
        views = self._move_to(images.device)
        rows, columns = (
            build_sampling_matrix(((views._compute_coordinates(length, axis) + 1) * length - 1) / 2, length)[:, None]
            for axis, length in enumerate(images.shape[2:])
        )
        return rows @ images @ columns.mT

    def back(self, predictions: Tensor) -> Tensor:
        """Map (N, C, H, W) predictions on the views to the images' pixels. They are valid only where `seen`."""
        return self._move_to(predictions.device)._invert().of(predictions)

    def seen(self, images: Tensor) -> Tensor:
        """Return the (N, 1, H, W) mask of the pixels of `images` that lie inside their view."""
        inverse = self._move_to(images.device)._invert()
        rows, columns = (
            inverse._compute_coordinates(length, axis).abs() <= 1 for axis, length in enumerate(images.shape[2:])
        )
        return rows[:, None, :, None] & columns[:, None, None, :]

    def _move_to(self, device: torch.device) -> Views:
        return Views(self.scale.to(device, non_blocking=True), self.offset.to(device, non_blocking=True))

    def _invert(self) -> Views:
        return Views(1 / self.scale, -self.offset / self.scale)

    def _compute_coordinates(self, length: int, axis: int) -> Tensor:
        centres = (2 * torch.arange(length, dtype=torch.float64, device=self.scale.device) + 1) / length - 1
        return self.scale[:, axis, None] * centres + self.offset[:, axis, None]


def aligned_logits(
    model: Callable[[Tensor], Tensor], images: Tensor, scales: Sequence[float] = (0.75, 1, 1.25)
) -> Tensor:
    """Return the logits of `images` and of their mirror images at each scale, mapped back to the images' pixels.

    Args:
        model: Maps images to logits.
        images: (N, 3, H, W).
        scales: A side of at least 128 that is a multiple of 32 is scaled to the nearest such multiple.

    Returns:
        (2 * len(scales), N, C, H, W), each scale's plain view before its mirrored one.
    """
    size = images.shape[2:]
    logits = []
    for scale in scales:
        scaled = resize_maps(images, tuple(_scale_side(side, scale) for side in size))
        # One pass per view: views in one batch would share BatchNorm's batch statistics.
        logits += [resize_maps(model(scaled), size), resize_maps(model(scaled.flip(-1)), size).flip(-1)]
    return torch.stack(logits)


def _scale_side(side: int, scale: float) -> int:
    """Keep a multiple of 32, which some networks require, unless that would merge the scales."""
    step = 32 if side % 32 == 0 and side >= 128 else 1
    return max(1, round(side * scale / step)) * step
