"""Every metric as a mean of ratios, whose numerators and denominators are sums over images.

Each `get_*_terms` function returns the images' numerators and denominators, both of shape (..., images, terms).
Because they are additive, the metric of any resample of the images takes one matrix product.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tta_bench.metrics.binary import Floats
from tta_bench.metrics.calibration import CALIBRATION_BINS
from tta_bench.metrics.image_statistics import ImageStatistics

type Terms = tuple[NDArray[Any], NDArray[Any]]


def compute_mean_ratio(numerators: NDArray[Any], denominators: NDArray[Any], needs_all_terms: bool) -> Floats:
    """Compute the mean absolute ratio over the first axis, which holds the terms. Only ECE has negative ratios.

    A ratio with denominator 0 makes the mean NaN if `needs_all_terms`, and is otherwise left out.
    """
    with np.errstate(invalid="ignore"):
        if needs_all_terms:
            return np.asarray(np.abs(numerators / denominators).mean(0))
        # Denominators are counts, and the numerator is 0 where they are.
        return np.asarray(np.abs(numerators / np.maximum(denominators, 1)).sum(0) / (denominators > 0).sum(0))


def _get_image_mean_terms(values: NDArray[Any]) -> Terms:
    is_defined = ~np.isnan(values)
    return np.where(is_defined, values.astype(np.float64, copy=False), 0), is_defined


def get_error_terms(statistics: ImageStatistics, classes: slice) -> Terms:
    """Return the terms of the mean pooled error of `classes`."""
    true_pixels = statistics.true_pixels[..., classes]
    return 100 * (true_pixels - statistics.true_positives[..., classes]), true_pixels


def get_image_ber_terms(statistics: ImageStatistics) -> Terms:
    """Return the terms of the mean BER over the images that have both classes."""
    errors, true_pixels = get_error_terms(statistics, slice(None))
    return _get_image_mean_terms(compute_mean_ratio(errors.T, true_pixels.T, needs_all_terms=True).T[..., None])


def get_iou_terms(statistics: ImageStatistics, classes: slice) -> Terms:
    """Return the terms of the mean pooled IoU of `classes`."""
    intersection = statistics.true_positives[..., classes]
    union = statistics.true_pixels[..., classes] + statistics.predicted_pixels[..., classes] - intersection
    return 100 * intersection, union


def get_dice_terms(statistics: ImageStatistics, classes: slice) -> Terms:
    """Return the terms of the mean Dice of `classes`, each over the images whose truth or prediction has it."""
    sizes = statistics.true_pixels[..., classes] + statistics.predicted_pixels[..., classes]
    return 200 * statistics.true_positives[..., classes] / np.maximum(sizes, 1), sizes > 0


def get_accuracy_terms(statistics: ImageStatistics) -> Terms:
    """Return the terms of the pooled pixel accuracy."""
    return 100 * statistics.true_positives.sum(-1, keepdims=True), statistics.true_pixels.sum(-1, keepdims=True)


def get_calibration_terms(statistics: ImageStatistics) -> Terms:
    """Return the terms of the ECE, which is undefined without `calibration_gaps`."""
    if statistics.calibration_gaps is None:
        return _get_image_mean_terms(np.full((*statistics.true_pixels.shape[:-1], CALIBRATION_BINS), np.nan))
    # The factor turns the mean over bins into their sum.
    numerators = 100 * CALIBRATION_BINS * statistics.calibration_gaps.astype(np.float64)
    return numerators, np.broadcast_to(statistics.true_pixels.sum(-1, keepdims=True), numerators.shape)


def get_distance_terms(statistics: ImageStatistics) -> Terms:
    """Return the terms of the mean HD95, which is undefined without `hd95`."""
    if statistics.hd95 is None:
        return _get_image_mean_terms(np.full((*statistics.true_pixels.shape[:-1], statistics.class_count - 1), np.nan))
    return _get_image_mean_terms(statistics.hd95)
