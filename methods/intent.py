from dataclasses import dataclass

import torch
from torch import Tensor

from tta_bench import (
    Adapter,
    BlendedStatistics,
    Range,
    batch_norms,
    count_classes,
    entropy,
    mean_prediction,
    option,
    predict_classes,
    register_method,
)


@register_method("intent")
class InTent(Adapter):
    """Averages predictions over blends of source and test statistics, weighted toward low entropy. No gradient."""

    citation = "Dong et al., Medical Image Segmentation with InTEnt, CVPR Workshops 2024"
    supports_multiclass = True

    @dataclass(frozen=True)
    class Options:
        blends: int = option(6, "how many predictions are averaged", at_least=2, at_most=101)
        reach: float = option(1.0, "the largest weight of test statistics", at_least=0, at_most=1, search=Range(0.1, 1))

    def setup(self) -> None:
        self.blend = BlendedStatistics(self.model, unbiased=True)
        if not batch_norms(self.model.encoder):
            self.note(f"the encoder has no BatchNorm, so this reaches only {len(self.blend.source)} decoder layer(s)")

    def predict(self, images: Tensor) -> Tensor:
        statistics, predictions = self.blend.measure_statistics(self.model, images), []
        for index in range(self.options.blends):
            with self.blend.at(1 - self.options.reach * index / (self.options.blends - 1), statistics):
                predictions.append(self.model(images))
        logits = torch.stack(predictions)
        scores = compute_balanced_entropy(logits)
        # Equal scores give equal weights.
        weights = (scores.amax(0) - scores) / (scores.amax(0) - scores.amin(0)).clamp(min=1e-12)
        return mean_prediction(logits, weights.softmax(0))


def compute_balanced_entropy(logits: Tensor) -> Tensor:
    """Return each map's mean of the predicted classes' mean entropies. An empty class is left out."""
    classes = predict_classes(logits) == torch.arange(count_classes(logits), device=logits.device).view(-1, 1, 1)
    means = (entropy(logits) * classes).sum((-2, -1), keepdim=True) / classes.sum((-2, -1), keepdim=True)
    return means.nanmean(-3, keepdim=True)
