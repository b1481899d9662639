import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import normalize

from tta_bench import (
    Adapter,
    Range,
    Weights,
    count_classes,
    entropy,
    last_stage,
    norm_parameters,
    option,
    register_method,
    use_batch_statistics,
)


@register_method("sar")
class Sar(Adapter):
    """Sharpness-aware descent on the entropy of confident pixels, with a reset when the model collapses."""

    citation = "Niu et al., Towards Stable Test-Time Adaptation in Dynamic Wild World, ICLR 2023"
    supports_multiclass = True

    @dataclass(frozen=True)
    class Options:
        lr: float = option(2.5e-4, "SGD's learning rate", search=Range(1e-5, 1e-1, log=True))
        margin: float = option(0.4, "entropy bound over ln(class count)", at_least=0, search=Range(0.1, 0.9))
        radius: float = option(0.05, "the length of the ascent step", at_least=0)
        # For 1,000 classes the default gives the published 0.2.
        reset_below: float = option(
            0.02, "reset when the average loss is under this times log2(class count)", at_least=0, search=(0.005, 0.02)
        )

    def setup(self) -> None:
        use_batch_statistics(self.model)
        if self.model.encoder is self.model.network:
            self.note("the model has no part named `encoder`, so the last part of all of it is frozen")
        frozen = set(norm_parameters(last_stage(self.model.encoder)))
        self.weights = Weights(parameter for parameter in norm_parameters(self.model) if parameter not in frozen)
        self.optimizer = self.sgd(self.weights.parameters, self.options.lr, momentum=0.9)
        self.source = self.weights.copy()
        self.average_loss: float | None = None

    def adapt(self, images: Tensor) -> None:
        logits = self.model(images)
        entropies, class_count = entropy(logits), count_classes(logits)
        bound = self.options.margin * math.log(class_count)
        confident = entropies < bound
        if not confident.any():
            return
        ascent = normalize(self.weights.gradient(entropies[confident].mean()), dim=0)
        with self.weights.moved(self.options.radius * ascent):
            entropies = entropy(self.model(images))
            confident = confident & (entropies < bound)
            if not confident.any():
                return
            loss = entropies[confident].mean()
            gradient = self.weights.gradient(loss)
        self.weights.step(self.optimizer, gradient)
        self.reset_if_collapsed(loss.item(), class_count)

    def reset_if_collapsed(self, loss: float, class_count: int = 2) -> None:
        self.average_loss = loss if self.average_loss is None else 0.9 * self.average_loss + 0.1 * loss
        if self.average_loss < self.options.reset_below * math.log2(class_count):
            self.note("its average loss fell under `reset_below`, so it was reset to the source weights at least once")
            self.weights.load(self.source)
            self.optimizer.state.clear()
            self.average_loss = None
