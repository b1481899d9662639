"""The decision rule: from one image's logits to a class and a confidence per pixel, at any size."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_bench.ops.constants import get_constant

# Logits per strip. A CPU's strip fits its cache. On a GPU each further strip costs kernel launches.
CPU_STRIP_ELEMENTS = 2**21
CUDA_STRIP_ELEMENTS = 2**26


def compute_logit(probability: float) -> float:
    """Return the logit of `probability`."""
    return math.log(probability / (1 - probability))


def compute_is_finite(logits: Tensor) -> Tensor:
    """Return `logits.isfinite().all()` without a temporary of that size. A NaN propagates to the extremes."""
    return torch.stack(logits.aminmax()).isfinite().all()


def resize_logits(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize one image's (K, h, w) logits bilinearly to (K, height, width)."""
    if logits.shape[1:] == tuple(size):
        return logits
    return F.interpolate(logits[None], size=size, mode="bilinear", align_corners=False)[0]


def resize_in_strips(logits: Tensor, size: tuple[int, ...]) -> Iterator[tuple[slice, Tensor]]:
    """Yield `resize_logits(logits, size)` as ranges of rows with their (K, rows, width) logits, to bound memory."""
    (class_count, input_height, _), (height, width) = logits.shape, size
    strip_height = max(1, (CUDA_STRIP_ELEMENTS if logits.is_cuda else CPU_STRIP_ELEMENTS) // (class_count * width))
    if height <= strip_height:
        yield slice(0, height), resize_logits(logits, size)
        return
    above, below, weights = _get_row_weights(input_height, height, logits.device)
    for start in range(0, height, strip_height):
        rows = slice(start, start + strip_height)
        if input_height == height:
            strip = logits[:, rows]
        else:
            strip = logits.index_select(1, above[rows]).lerp_(logits.index_select(1, below[rows]), weights[rows, None])
        yield rows, resize_logits(strip, (strip.shape[1], width))


def _get_row_weights(input_height: int, height: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for each output row, the two input rows around its centre and the weight of the second."""

    def build_positions() -> Tensor:
        centres = torch.arange(height, device=device, dtype=torch.float64) + 0.5
        return (centres * (input_height / height) - 0.5).clamp(0, input_height - 1)

    positions = get_constant(("row positions", input_height, height), device, build_positions)
    return positions.long(), positions.ceil().long(), positions.frac().float()


def select_top_classes(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pixel's uint8 class and its softmax probability, from (C, H, W) logits. A tie gives the first."""
    top_logits, classes = logits.max(0)
    return classes.to(torch.uint8), (logits - top_logits).exp_().sum(0).reciprocal_()


def select_foreground(logits: Tensor, threshold: float) -> Tensor:
    """Return the uint8 map that is 1 where the probability of the (H, W) `logits` is above `threshold`."""
    return (logits > compute_logit(threshold)).view(torch.uint8)


def predict_classes(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    """Return the uint8 class map of `size` for one image's (K, h, w) logits. K is 1 for a binary task."""
    if len(logits) == 1:
        return select_foreground(resize_logits(logits, size)[0], 0.5)
    return torch.cat([select_top_classes(strip)[0] for _, strip in resize_in_strips(logits, size)])


def compute_probability_maps(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    """Return (K, height, width) uint8 probabilities, of which 255 is 1, for one image's (K, h, w) logits."""
    if len(logits) == 1:
        return resize_logits(logits, size).sigmoid().mul_(255).round_().byte()
    return torch.cat([strip.softmax(0).mul_(255).round_().byte() for _, strip in resize_in_strips(logits, size)], 1)
