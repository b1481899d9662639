"""The 95th percentile of the Hausdorff distance (HD95), as MedPy defines it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.spatial import KDTree

from tta_bench.core.tasks import IGNORE_LABEL
from tta_bench.metrics.binary import Floats


def compute_hd95(predicted: NDArray[Any], truth: NDArray[Any], class_count: int) -> Floats:
    """Compute the HD95 in pixels of each class but the first.

    Args:
        predicted: An (H, W) class map.
        truth: An (H, W) class map. A pixel that is `IGNORE_LABEL` here belongs to no class in either map.
        class_count: The number of classes.

    Returns:
        Shape (class_count - 1,). NaN for a class that both maps lack, and the image's diagonal if only one does.

    Raises:
        ValueError: The maps are not two-dimensional, or differ in shape.
    """
    if truth.ndim != 2 or predicted.shape != truth.shape:
        raise ValueError(f"`predicted` has shape {predicted.shape} and `truth` {truth.shape}; expected one (H, W).")
    is_scored = truth != IGNORE_LABEL
    distances = np.full(class_count - 1, np.nan)
    for index in range(1, class_count):
        first, second = (_find_boundary((class_map == index) & is_scored) for class_map in (predicted, truth))
        if len(first) and len(second):
            both_directions = [KDTree(first).query(second)[0], KDTree(second).query(first)[0]]
            distances[index - 1] = np.percentile(np.concatenate(both_directions), 95)
        elif len(first) or len(second):
            distances[index - 1] = math.hypot(*truth.shape)
    return distances


def _find_boundary(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Find the coordinates of the pixels of `mask` that have one of their four neighbours outside it."""
    padded = np.pad(mask, 1)
    return np.argwhere(mask & ~(padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]))
