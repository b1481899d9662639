"""A whole method. Run it with: tta-bench run --plugin examples/confident.py --methods confident"""

from dataclasses import dataclass

from torch import Tensor

import tta_bench as tta


@tta.register_method("confident")
class Confident(tta.Adapter):
    """Self-training on the pixels that the model predicts with confidence."""

    supports_multiclass = True

    @dataclass(frozen=True)
    class Options:
        lr: float = tta.option(1e-3, search=tta.Range(1e-5, 1e-2, log=True))
        margin: float = 2.0  # the predicted class's lowest log-odds

    def setup(self) -> None:
        self.optimizer = self.adam(tta.norm_parameters(self.model), self.options.lr)

    def adapt(self, images: Tensor) -> None:
        logits = self.model(images)
        confidence = tta.compute_probabilities(logits).amax(1, keepdim=True)
        losses = tta.compute_cross_entropy(logits, tta.predict_classes(logits))
        self.descend(losses, mask=confidence.logit(eps=1e-7) > self.options.margin)
