"""One image's confusion counts and calibration bins, counted on the device of its logits without synchronizing it.

Only integers are added, so the result does not depend on the order of a GPU's atomic additions.
"""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tta_bench.core.tasks import IGNORE_LABEL
from tta_bench.metrics.binary import BIN_WIDTH, BINS, Counts, Floats
from tta_bench.metrics.calibration import CALIBRATION_BINS
from tta_bench.ops.decisions import (
    compute_logit,
    resize_in_strips,
    resize_logits,
    select_foreground,
    select_top_classes,
)

# A binary task has one fine histogram, which gives both the stored one and the calibration bins. It covers logits
# within 16 of the threshold, and fits a GPU's shared memory. A power of two keeps the stored bins' edges exact.
_FINE_BINS_PER_BIN = 32
_FINE_BIN_WIDTH = BIN_WIDTH / _FINE_BINS_PER_BIN
_FINE_BINS = 2 * BINS * _FINE_BINS_PER_BIN
_STORED_BIN_STARTS = np.r_[0, _FINE_BINS // 4 + _FINE_BINS_PER_BIN * np.arange(1, BINS)]

# With more classes, one int64 addition per pixel counts it in the high bits and sums its confidence in the low bits.
_CONFIDENCE_BITS = 20
_COUNT_SHIFT = 42


def count_pixels(logits: Tensor, mask: Tensor, threshold: float = 0.5) -> tuple[Tensor, Tensor]:
    """Resize one image's logits to its mask, predict each pixel's class, and count the pixels that are not ignored.

    Args:
        logits: (K, h, w). K is 1 for a binary task.
        mask: (H, W) uint8 classes or `IGNORE_LABEL`, on the same device.
        threshold: For a binary task, the probability above which a pixel is foreground.

    Returns:
        The (H, W) uint8 predicted classes, and a vector of integers for `decode_counts`.
    """
    if len(logits) == 1:
        resized = resize_logits(logits, mask.shape)[0]
        return select_foreground(resized, threshold), _count_logit_bins(resized, mask, threshold)
    strips = [_count_classes(strip, mask[rows]) for rows, strip in resize_in_strips(logits, mask.shape)]
    if len(strips) == 1:
        return strips[0]
    return torch.cat([classes for classes, _ in strips]), torch.stack([counts for _, counts in strips]).sum(0)


def decode_counts(counts: Counts, class_count: int, threshold: float = 0.5) -> tuple[Counts, Floats]:
    """Decode the vector that `count_pixels` gave for `threshold`.

    Returns:
        The (2, BINS) logit histogram of a binary task, or else the (C, C) confusion matrix, by true class first.
        Then the (CALIBRATION_BINS, 3) calibration array.
    """
    if class_count == 2:
        histogram = counts.reshape(2, _FINE_BINS)
        bins, confidences = _get_fine_bin_confidences(threshold)
        totals = histogram.sum(0)
        correct = np.concatenate([histogram[0, : _FINE_BINS // 2], histogram[1, _FINE_BINS // 2 :]])
        columns = [np.bincount(bins, weights, CALIBRATION_BINS) for weights in (totals, correct, totals * confidences)]
        return np.add.reduceat(histogram, _STORED_BIN_STARTS, axis=1), np.stack(columns, -1, dtype=np.float64)
    confusion, calibration = np.split(counts, [class_count**2])
    (wrong, correct), confidence_sums = calibration.reshape(2, 2, CALIBRATION_BINS)
    confidence = confidence_sums.sum(0) / 2**_CONFIDENCE_BITS
    return confusion.reshape(class_count, class_count), np.column_stack([wrong + correct, correct, confidence])


def _count_codes(codes: Tensor, code_count: int) -> Tensor:
    """Count each value under `code_count` in the int32 `codes`, which are overwritten. Larger values are dropped."""
    # On CUDA `bincount` synchronizes to find its length. On a CPU `histc` takes no integers.
    if codes.is_cuda:
        return torch.histc(codes, code_count + 1, 0, code_count + 1)[:code_count]
    return codes.clamp_(0, code_count).flatten().bincount(minlength=code_count)[:code_count]


def _count_logit_bins(logits: Tensor, mask: Tensor, threshold: float) -> Tensor:
    """The upper half of each true class's bins holds exactly the pixels above `threshold`."""
    bins = (logits - compute_logit(threshold)).div_(_FINE_BIN_WIDTH).ceil_().add_(_FINE_BINS // 2 - 1)
    return _count_codes(bins.clamp_(0, _FINE_BINS - 1).int().add_(mask, alpha=_FINE_BINS), 2 * _FINE_BINS)


@cache
def _get_fine_bin_confidences(threshold: float) -> tuple[NDArray[np.intp], Floats]:
    """Return the calibration bin and the predicted class's probability at the centre of each fine bin."""
    offsets = (np.arange(_FINE_BINS) - (_FINE_BINS - 1) / 2) * _FINE_BIN_WIDTH
    confidences = 1 / (1 + np.exp(-np.sign(offsets) * (offsets + compute_logit(threshold))))
    return np.minimum((confidences * CALIBRATION_BINS).astype(np.intp), CALIBRATION_BINS - 1), confidences


def _count_classes(logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the predicted classes, and the confusion counts followed by `_count_confidences`."""
    class_count = len(logits)
    classes, confidences = select_top_classes(logits)
    confusion = _count_codes(classes.int().add_(mask, alpha=class_count), class_count**2)
    return classes, torch.cat([confusion.long(), _count_confidences(confidences, classes, mask)])


def _count_confidences(confidences: Tensor, classes: Tensor, mask: Tensor) -> Tensor:
    """Return, flattened, the pixel counts and then the fixed-point confidence sums, by (is correct, bin)."""
    values = confidences.mul(2**_CONFIDENCE_BITS).round_().long().add_(1 << _COUNT_SHIFT)
    bins = confidences.mul(CALIBRATION_BINS).to(torch.uint8).clamp_(max=CALIBRATION_BINS - 1)
    bins.add_(classes == mask, alpha=CALIBRATION_BINS).add_(mask == IGNORE_LABEL, alpha=2 * CALIBRATION_BINS)
    # Each column has its own counters: most pixels fall in the last bin, and would contend for one address.
    sums = values.new_zeros(3 * CALIBRATION_BINS, mask.shape[1]).scatter_add_(0, bins.long(), values)
    sums = sums[: 2 * CALIBRATION_BINS]
    return torch.cat([sums >> _COUNT_SHIFT, sums & ((1 << _COUNT_SHIFT) - 1)]).sum(1)
