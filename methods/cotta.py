from dataclasses import dataclass

import torch
from torch import Tensor

from tta_bench import (
    Adapter,
    Range,
    Weights,
    aligned_logits,
    compute_cross_entropy,
    compute_probabilities,
    count_classes,
    mean_prediction,
    option,
    predict_classes,
    register_method,
    use_batch_statistics,
)


@register_method("cotta")
class Cotta(Adapter):
    """Learns from a slowly moving average of itself, and restores random weights to their source values."""

    citation = "Wang et al., Continual Test-Time Domain Adaptation, CVPR 2022"
    supports_multiclass = True

    @dataclass(frozen=True)
    class Options:
        lr: float = option(7.5e-6, "Adam's learning rate", search=Range(1e-6, 1e-3, log=True))
        decay: float = option(0.999, "of the teacher's average", at_least=0, at_most=1, search=(0.9, 0.99, 0.999))
        restore: float = option(
            0.01, "each weight's probability per step to return to source", at_least=0, at_most=0.99
        )
        confidence: float | None = option(
            None, "a pixel is uncertain under this probability; none is 0.69, or 0.84 if binary", at_least=0, at_most=1
        )
        hard_labels: bool = option(False, "the target is the teacher's most probable class", search=(False, True))
        batch_statistics: bool = option(False, "BatchNorm uses the batch's statistics", search=(False, True))

    def setup(self) -> None:
        if self.options.batch_statistics:
            use_batch_statistics(self.model)
        self.student = Weights(self.model.parameters())
        self.source, self.teacher = self.student.copy(), self.student.copy()
        self.optimizer = self.adam(self.student.parameters, self.options.lr)

    def adapt(self, images: Tensor) -> None:
        with torch.no_grad():
            logits = self.predict(images)
        target = predict_classes(logits) if self.options.hard_labels else compute_probabilities(logits)
        self.descend(compute_cross_entropy(self.model(images), target))
        self.student.pull(self.teacher, 1 - self.options.decay)
        self.student.load_some(self.source, self.options.restore)

    def predict(self, images: Tensor) -> Tensor:
        with self.student.replaced(self.source):
            source = self.model(images)
        if (confidence := self.options.confidence) is None:
            confidence = 0.84 if count_classes(source) == 2 else 0.69
        uncertain = compute_probabilities(source).amax(1, keepdim=True) < confidence
        with self.student.replaced(self.teacher):
            views = aligned_logits(self.model, images, scales=(1, 0.75, 1.25))
        return torch.where(uncertain, mean_prediction(views), views[0])
