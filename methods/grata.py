from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tta_bench import (
    Adapter,
    Range,
    Weights,
    compute_cross_entropy,
    compute_probabilities,
    distort,
    norm_parameters,
    option,
    register_method,
    use_batch_statistics,
)


@register_method("grata")
class GraTa(Adapter):
    """Descends a consistency loss, the faster the better its gradient agrees with that of entropy."""

    citation = "Chen et al., Gradient Alignment Improves Test-Time Adaptation for Medical Image Segmentation, AAAI 2025"
    supports_multiclass = True
    requires_unit_range = True

    @dataclass(frozen=True)
    class Options:
        lr: float = option(1e-4, "Adam's learning rate where the gradients agree", search=Range(1e-5, 1e-2, log=True))

    def setup(self) -> None:
        use_batch_statistics(self.model)
        self.weights = Weights(norm_parameters(self.model))
        self.optimizer = self.adam(self.weights.parameters, self.options.lr)

    def adapt(self, images: Tensor) -> None:
        # The authors' networks have no output for the background, so their entropy has no term for it.
        foreground = compute_probabilities(self.model(images))[:, 1:]
        entropy_gradient = self.weights.gradient(-(foreground * foreground.clamp(min=1e-30).log()).sum(1).mean())
        with self.weights.moved(-entropy_gradient):
            target = self.compute_mean_probability(images)
            loss = compute_cross_entropy(self.model(distort(images)), target).mean()
            consistency_gradient = self.weights.gradient(loss)
        cosine = float(normalize(entropy_gradient, dim=0) @ normalize(consistency_gradient, dim=0))
        self.optimizer.param_groups[0]["lr"] = self.options.lr * (1 + cosine) ** 2 / 4
        self.weights.step(self.optimizer, consistency_gradient)

    @torch.no_grad()
    def compute_mean_probability(self, images: Tensor) -> Tensor:
        rotated = [self.model(images.rot90(count, (2, 3))).rot90(-count, (2, 3)) for count in range(4)]
        flipped = [self.model(images.flip(axis)).flip(axis) for axis in (2, 3)]
        return compute_probabilities(torch.stack(rotated + flipped)).mean(0)
