"""Compare the predictions that users give to `score` with their class maps, one image at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.tasks import IGNORE_LABEL, TaskSpec
from tta_bench.metrics.binary import Counts, Floats
from tta_bench.metrics.calibration import CALIBRATION_BINS, count_calibration_bins
from tta_bench.metrics.distances import compute_hd95
from tta_bench.metrics.image_statistics import ImageStatistics, count_class_confusion


@dataclass(frozen=True)
class ImageScore:
    """One image's arguments of `ImageStatistics.from_counts`, and whether any confidence is below 1."""

    counts: Counts
    calibration: Floats
    hd95: Floats | None
    has_probabilities: bool


@dataclass(frozen=True)
class Scorer:
    """Scores (H, W) predictions. A binary task's foreground is above `threshold`, a fraction of full scale."""

    task: TaskSpec
    threshold: float
    needs_distances: bool

    @property
    def index_task(self) -> TaskSpec:
        """The task whose mask values are the class indices."""
        return replace(self.task, mask_values=None, ignore_index=None)

    def score_classes(
        self, predicted: NDArray[Any], truth: NDArray[np.uint8], confidence: NDArray[Any] | None = None
    ) -> ImageScore:
        """Score a class map. `confidence` is the probability of each pixel's predicted class; None is 1."""
        counts = count_class_confusion(predicted, truth, self.task.class_count)
        hd95 = compute_hd95(predicted, truth, self.task.class_count) if self.needs_distances else None
        if confidence is not None and ((scored_confidence := confidence[truth != IGNORE_LABEL]) < 1).any():
            calibration = count_calibration_bins(scored_confidence, (predicted == truth)[truth != IGNORE_LABEL])
            return ImageScore(counts, calibration, hd95, has_probabilities=True)
        calibration = np.zeros((CALIBRATION_BINS, 3))
        calibration[-1] = counts.sum(), counts.trace(), counts.sum()
        return ImageScore(counts, calibration, hd95, has_probabilities=False)

    def score_foreground(
        self, values: NDArray[Any], truth: NDArray[np.uint8], full_scale: int = 1, *, is_probability: bool = True
    ) -> ImageScore:
        """Score a binary task's foreground `values`. With `is_probability`, they also give the confidence."""
        # Rounded, so that a threshold typed as 0.490196 is level 125 exactly.
        predicted = values > (self.threshold if full_scale == 1 else round(self.threshold * full_scale, 3))
        confidence = None
        if is_probability:
            probabilities = (values / np.float64(full_scale)).clip(0, 1)
            confidence = np.where(predicted, probabilities, 1 - probabilities)
        return self.score_classes(predicted.view(np.uint8), truth, confidence)


def combine_scores(scores: Sequence[ImageScore]) -> ImageStatistics:
    """Return the statistics of at least one image. They have no calibration unless some image has probabilities."""
    has_probabilities = any(score.has_probabilities for score in scores)
    return ImageStatistics.from_counts(
        np.stack([score.counts for score in scores]),
        np.stack([score.calibration for score in scores]) if has_probabilities else None,
        None if scores[0].hd95 is None else np.array([score.hd95 for score in scores]),
    )
