from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from tta_bench import Range, Weights, compute_cross_entropy, norm_parameters, option, predict_classes, register_method
from tta_bench.methods.eta import Eta


@register_method("eata")
class Eata(Eta):
    """ETA, with the weights that matter on source images held near their source values."""

    citation = Eta.citation
    supports_multiclass = True

    @dataclass(frozen=True)
    class Options(Eta.Options):
        penalty: float = option(2000.0, "weight of the Fisher term", at_least=0, search=Range(20, 2e5, log=True))
        source_images: int = option(64, "how many source images give the Fisher information", at_least=1)

    def prepare(self, source_images: Iterable[Tensor]) -> Tensor:
        self.setup()
        gradients = []
        for image in islice(source_images, self.options.source_images):
            logits = self.model(image)
            gradients.append(self.weights.gradient(compute_cross_entropy(logits, predict_classes(logits)).mean()))
        return torch.stack(gradients).square().mean(0)

    def setup(self) -> None:
        super().setup()
        self.weights = Weights(norm_parameters(self.model))
        self.source = self.weights.vector().detach()

    def masked_loss(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        fisher: Tensor = self.prepared
        penalty = self.options.penalty * (fisher * (self.weights.vector() - self.source).square()).sum()
        losses, selected = super().masked_loss(logits)
        # Added to each pixel's loss, so that with none selected there is still no step.
        return losses + penalty, selected
