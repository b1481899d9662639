import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tta_bench import Range, compute_probabilities, count_classes, entropy, option, register_method
from tta_bench.methods.tent import Tent


@register_method("eta")
class Eta(Tent):
    """TENT on the pixels of low entropy alone, with the most confident weighted most."""

    citation = "Niu et al., Efficient Test-Time Model Adaptation without Forgetting, ICML 2022"
    supports_multiclass = True

    @dataclass(frozen=True)
    class Options(Tent.Options):
        margin: float = option(0.4, "entropy bound over ln(class count)", at_least=0, search=Range(0.1, 0.9))
        # Off by default: with two classes it soon rejects every pixel.
        redundancy: float | None = option(None, "keep pixels whose cosine to the mean prediction is under this")

    mean_prediction: Tensor | None = None

    def masked_loss(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        bound = self.options.margin * math.log(count_classes(logits))
        entropies = entropy(logits)
        selected = entropies < bound
        if self.options.redundancy is not None:
            selected = self.filter_redundant(logits.detach(), selected)
        return entropies * torch.exp(bound - entropies.detach()), selected

    def filter_redundant(self, logits: Tensor, selected: Tensor) -> Tensor:
        predictions = compute_probabilities(logits).movedim(1, -1)[:, None]  # (N, 1, H, W, classes)
        if self.mean_prediction is not None:
            selected = selected & (
                torch.cosine_similarity(predictions, self.mean_prediction, dim=-1) < self.options.redundancy
            )
        if selected.any():
            mean = predictions[selected].mean(0)
            self.mean_prediction = mean if self.mean_prediction is None else self.mean_prediction.lerp(mean, 0.1)
        return selected
