from torch import Tensor

from tta_bench import Adapter, aligned_logits, register_method


@register_method("views")
class MeanOverViews(Adapter):
    """A control: the mean logit over flips and three scales, with nothing adapted."""

    supports_multiclass = True

    def predict(self, images: Tensor) -> Tensor:
        return aligned_logits(self.model, images).mean(0)
