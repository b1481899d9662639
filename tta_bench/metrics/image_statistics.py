"""The per-image statistics from which every metric is computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.tasks import IGNORE_LABEL
from tta_bench.metrics.binary import Counts, threshold_histograms
from tta_bench.metrics.calibration import CALIBRATION_BINS


def count_class_confusion(predicted: NDArray[Any], truth: NDArray[Any], class_count: int) -> Counts:
    """Count the pixels of two class maps by true class and predicted class, except where `truth` is `IGNORE_LABEL`.

    Returns:
        Counts of shape (class_count, class_count).

    Raises:
        ValueError: The shapes differ, or a scored pixel is not a class index.
    """
    if predicted.shape != truth.shape:
        raise ValueError(f"`predicted` has shape {predicted.shape}; expected that of `truth`, {truth.shape}.")
    is_scored = truth != IGNORE_LABEL
    indices = np.ravel_multi_index((truth[is_scored], predicted[is_scored]), (class_count, class_count))
    return np.bincount(indices, minlength=class_count**2).reshape(class_count, class_count)


@dataclass(frozen=True, eq=False)
class ImageStatistics:
    """Per-image statistics. Create them with `from_counts` or `from_histograms`, and select images by indexing.

    Only the diagonal and the margins of a confusion matrix are kept, so memory is linear in the number of classes.

    Attributes:
        true_positives: The correctly predicted pixels of each class, of shape (..., images, classes).
        true_pixels: The pixels of each class in the truth, likewise.
        predicted_pixels: The scored pixels that are predicted as each class, likewise.
        calibration_gaps: The correct pixels minus the summed confidence, of shape (..., images, bins).
        hd95: Each class's distance but the first's, of shape (..., images, classes - 1); NaN where it is absent.
    """

    true_positives: Counts
    true_pixels: Counts
    predicted_pixels: Counts
    calibration_gaps: NDArray[np.float32] | None = None
    hd95: NDArray[Any] | None = None

    @classmethod
    def from_counts(
        cls, counts: NDArray[Any], calibration: NDArray[Any] | None = None, hd95: NDArray[Any] | None = None
    ) -> Self:
        """Create the statistics of some images. Leading axes, such as epochs, are kept.

        Args:
            counts: True class by predicted class, of shape (..., images, classes, classes).
            calibration: The pixel count, correct count and summed confidence, of shape (..., images, bins, 3).
            hd95: The results of `compute_hd95`, of shape (..., images, classes - 1).

        Raises:
            ValueError: An array has another shape.
        """
        if counts.ndim < 3 or counts.shape[-1] != counts.shape[-2]:
            raise ValueError(f"`counts` has shape {counts.shape}; expected (..., images, classes, classes).")
        optional_arrays = {"calibration": (calibration, [CALIBRATION_BINS, 3]), "hd95": (hd95, [counts.shape[-1] - 1])}
        for name, (array, axes) in optional_arrays.items():
            if array is not None and array.shape != (expected_shape := (*counts.shape[:-2], *axes)):
                raise ValueError(f"`{name}` has shape {array.shape}; expected {expected_shape}.")
        gaps = None if calibration is None else (calibration[..., 1] - calibration[..., 2]).astype(np.float32)
        counts = counts.astype(np.int64, copy=False)
        # `einsum` is several times faster than `sum` over short axes.
        margins = np.einsum("...tp->...t", counts), np.einsum("...tp->...p", counts)
        return cls(counts.diagonal(0, -2, -1).copy(), *margins, gaps, hd95)

    @classmethod
    def from_histograms(cls, histograms: Counts) -> Self:
        """Create the statistics of a binary task from logit `histograms` of shape (..., images, 2, bins)."""
        return cls.from_counts(threshold_histograms(histograms))

    @classmethod
    def stack(cls, runs: Sequence[Self]) -> Self:
        """Stack `runs` of the same images along a new first axis. An optional field is kept if all have it."""
        fields = zip(*(vars(run).values() for run in runs), strict=True)
        stacked: list[Any] = [None if any(item is None for item in arrays) else np.array(arrays) for arrays in fields]
        return cls(*stacked)

    def __len__(self) -> int:
        return len(self.true_pixels)

    def __getitem__(self, index: Any) -> Self:
        arrays: list[Any] = [None if array is None else array[index] for array in vars(self).values()]
        return type(self)(*arrays)

    @property
    def class_count(self) -> int:
        """The number of classes."""
        return int(self.true_pixels.shape[-1])

    def count_incomplete_images(self) -> int:
        """Count the images whose truth lacks a class."""
        return int((self.true_pixels == 0).any(-1).sum())
