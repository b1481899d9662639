from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from tta_bench import (
    Adapter,
    Range,
    Views,
    compute_divergence,
    compute_probabilities,
    drifting_statistics,
    option,
    predict_classes,
    register_method,
)


@register_method("tica")
class Tica(Adapter):
    """Makes the predictions of two random views agree, in the foreground and in the background."""

    citation = "Zhu et al., Test-Time Intensity Consistency Adaptation for Shadow Detection, 2024"
    supports_multiclass = True

    @dataclass(frozen=True)
    class Options:
        lr: float = option(1e-5, "Adam's learning rate", search=Range(1e-7, 1e-4, log=True))
        fg: float = option(0.5, "weight where the views agree on a foreground class", at_least=0, search=Range(0, 1))
        bg: float = option(1.0, "weight where both views predict the first class", at_least=0, search=Range(0, 1))
        pairs: int = option(4, "pairs of views per step, and at least one per image", at_least=1, at_most=1024)
        freeze_statistics: bool = option(False, "keep BatchNorm's source statistics", search=(False, True))
        train_decoder: bool = option(False, "train the decoder too")
        map_back: bool = option(True, "compare the two predictions at the same pixels of the image")
        double_sigmoid: bool = option(False, "take the probabilities as logits in the divergence")

    def setup(self) -> None:
        trained = self.model if self.options.train_decoder else self.model.encoder
        if trained is self.model.network:
            self.note("the model has no part named `encoder`, so all of it is trained")
        self.optimizer = self.adam(trained.parameters(), self.options.lr)

    def adapt(self, images: Tensor) -> None:
        images = images[torch.arange(max(self.options.pairs, len(images)), device=images.device) % len(images)]
        with nullcontext() if self.options.freeze_statistics else drifting_statistics(self.model):
            (a, seen_a), (b, seen_b) = self.predict_views(images), self.predict_views(images)
        classes = predict_classes(a)
        agreed = (classes == predict_classes(b)) & seen_a & seen_b
        weight = torch.where(classes > 0, self.options.fg, self.options.bg) * agreed
        if self.options.double_sigmoid:
            a, b = use_probabilities_as_logits(a), use_probabilities_as_logits(b)
        self.descend((weight * compute_divergence(a, b)).sum() / 2)

    def predict_views(self, images: Tensor) -> tuple[Tensor, Tensor | bool]:
        views = Views.draw(len(images))
        logits = self.model(views.of(images))
        return (views.back(logits), views.seen(images)) if self.options.map_back else (logits, True)


def use_probabilities_as_logits(logits: Tensor) -> Tensor:
    """Return the foreground classes' probabilities in the shape of `logits`. The first class keeps the logit 0."""
    foreground = compute_probabilities(logits)[:, 1:]
    return pad(foreground, (0, 0, 0, 0, logits.shape[1] - foreground.shape[1], 0))


@register_method("tica-released")
class TicaReleased(Tica):
    """TICA as its authors' code has it: views compared without mapping back, after two sigmoids."""

    @dataclass(frozen=True)
    class Options(Tica.Options):
        map_back: bool = False
        double_sigmoid: bool = True
