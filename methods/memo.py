from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from tta_bench import (
    Adapter,
    BlendedStatistics,
    NotApplicable,
    Range,
    Views,
    entropy,
    mean_prediction,
    option,
    register_method,
)


@register_method("memo")
class Memo(Adapter):
    """Minimises the entropy of each pixel's mean probability over random views, with all weights."""

    citation = "Zhang et al., MEMO: Test Time Robustness via Adaptation and Augmentation, NeurIPS 2022"
    supports_multiclass = True

    @dataclass(frozen=True)
    class Options:
        lr: float = option(2.5e-4, "SGD's learning rate", search=Range(1e-5, 1e-1, log=True))
        views: int = option(8, "views of each image per step", at_least=1, at_most=1024)
        prior: float = option(16.0, "source statistics weigh prior / (prior + 1)", at_least=0, search=(4, 16, 64))

    def setup(self) -> None:
        with suppress(NotApplicable):  # without BatchNorm, the steps are the whole method
            BlendedStatistics(self.model, source_weight=self.options.prior / (self.options.prior + 1), unbiased=True)
        self.optimizer = self.sgd(self.model.parameters(), self.options.lr)

    def adapt(self, images: Tensor) -> None:
        # One image's views at a time, so that memory does not grow with the batch.
        for image in images:
            torch.autograd.backward(self.compute_marginal_entropy(image) / len(images))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def compute_marginal_entropy(self, image: Tensor) -> Tensor:
        views, copies = Views.draw(self.options.views), image.expand(self.options.views, -1, -1, -1)
        logits, seen = views.back(self.model(views.of(copies))), views.seen(copies)
        covered = seen.any(0)
        return (entropy(mean_prediction(logits, seen)[None]) * covered).sum() / covered.sum()
