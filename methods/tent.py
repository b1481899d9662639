from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from tta_bench import Adapter, Range, entropy, norm_parameters, option, register_method, use_batch_statistics


@register_method("tent")
class Tent(Adapter):
    """Minimises entropy over the scale and shift of normalisation layers."""

    citation = "Wang et al., Tent: Fully Test-Time Adaptation by Entropy Minimization, ICLR 2021"
    supports_multiclass = True

    @dataclass(frozen=True)
    class Options:
        lr: float = option(1e-3, "the learning rate", search=Range(1e-5, 1e-2, log=True))
        optimizer: Literal["adam", "sgd"] = option("adam", "SGD has momentum 0.9")

    def setup(self) -> None:
        use_batch_statistics(self.model)
        if getattr(self.options, "optimizer", "adam") == "sgd":  # a subclass may replace `Options`
            self.optimizer = self.sgd(norm_parameters(self.model), self.options.lr, momentum=0.9)
        else:
            self.optimizer = self.adam(norm_parameters(self.model), self.options.lr)

    def loss(self, logits: Tensor) -> Tensor:
        return entropy(logits)
