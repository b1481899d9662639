"""The confidence bins of the expected calibration error (ECE).

A pixel's confidence is the probability of its predicted class. Its bin is `min(floor(15 * confidence), 14)`.
A calibration array has shape (..., 15, 3): each bin's pixel count, correct count and summed confidence.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tta_bench.metrics.binary import Floats

CALIBRATION_BINS = 15


def count_calibration_bins(confidence: NDArray[Any], is_correct: NDArray[np.bool_]) -> Floats:
    """Compute the (bins, 3) calibration array of the scored pixels, from two arrays of the same shape."""
    bins = np.minimum((confidence.ravel() * CALIBRATION_BINS).astype(np.intp), CALIBRATION_BINS - 1)
    all_weights = (None, is_correct.ravel(), confidence.ravel())
    return np.stack([np.bincount(bins, weights, CALIBRATION_BINS) for weights in all_weights], -1, dtype=np.float64)
