"""Balanced error rate (BER), from confusion counts or from stored logit histograms.

Counts have shape (..., images, 2, 2) and histograms (..., images, 2, bins). The axis of length 2 after `images` is
the true class: 0 for the background and 1 for the foreground. Counts are a histogram of two bins.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Counts = NDArray[np.integer[Any]]
type Floats = NDArray[np.float64]

BINS = 64
BIN_WIDTH = 0.25  # in logits; the edge between the two middle bins is the decision threshold
BACKGROUND, FOREGROUND = 0, 1


def count_confusion(predicted: NDArray[np.bool_], truth: NDArray[np.bool_]) -> Counts:
    """Count [[TN, FP], [FN, TP]] for two boolean masks of the same shape. Raises ValueError for other arrays."""
    if predicted.dtype != bool or truth.dtype != bool or predicted.shape != truth.shape:
        raise ValueError(
            f"`predicted` is {predicted.dtype} {predicted.shape} and `truth` {truth.dtype} {truth.shape}; "
            "expected boolean masks of one shape."
        )
    true_positives, positives, predicted_positives = map(np.count_nonzero, (predicted & truth, truth, predicted))
    false_positives = predicted_positives - true_positives
    return np.array(
        [[truth.size - positives - false_positives, false_positives], [positives - true_positives, true_positives]],
        dtype=np.int64,
    )


def threshold_histograms(histograms: Counts, edge: int = BINS // 2) -> Counts:
    """Convert histograms (..., 2, bins) to counts (..., 2, 2), predicting the foreground from bin `edge` up.

    Raises:
        ValueError: The last two axes of `histograms` are not 2 x `BINS`.
    """
    if histograms.shape[-2:] != (2, BINS):
        raise ValueError(f"`histograms` has shape {histograms.shape}; expected (..., 2, {BINS}).")
    below, above = histograms[..., :edge], histograms[..., edge:]
    return np.stack([below.sum(-1, dtype=np.int64), above.sum(-1, dtype=np.int64)], axis=-1)


def compute_class_error(counts: Counts, true_class: int) -> Floats:
    """Compute the error of `true_class` in percent for each matrix of `counts` (..., 2, 2); NaN without its pixels.

    Raises:
        ValueError: The last two axes of `counts` are not 2 x 2.
    """
    if counts.shape[-2:] != (2, 2):
        raise ValueError(f"`counts` has shape {counts.shape}; expected (..., 2, 2).")
    with np.errstate(invalid="ignore"):
        return np.asarray(100 * counts[..., true_class, 1 - true_class] / counts[..., true_class, :].sum(-1))


def compute_ber(counts: Counts) -> Floats:
    """Compute the BER in percent for each matrix of `counts` (..., 2, 2); NaN where a class has no pixels."""
    return (compute_class_error(counts, FOREGROUND) + compute_class_error(counts, BACKGROUND)) / 2


def compute_oracle_ber(histogram: Counts) -> float:
    """Compute the lowest BER over all bin edges of a pooled `histogram` (2, bins). This uses the test labels."""
    below = np.pad(histogram.cumsum(-1), ((0, 0), (1, 0))).T
    return float(compute_ber(np.stack([below, below[-1] - below], axis=-1)).min())
