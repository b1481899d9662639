from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from tta_bench import (
    Adapter,
    BlendedStatistics,
    Range,
    aligned_logits,
    batch_norms,
    clamp_logits,
    colour_evidence,
    compute_foreground_logit,
    compute_quantile,
    guided_filter,
    option,
    register_method,
)


@register_method("selfcal")
class SelfCalibration(Adapter):
    """A photograph calibrates its own detector: by its black level, statistics, colours and edges. No gradient."""

    citation = "tta-bench. Colour models after Rother et al., GrabCut, 2004; He et al., Guided Image Filtering, 2010"
    supports_multiclass = True
    requires_unit_range = True

    @dataclass(frozen=True)
    class Options:
        level: float | None = option(
            None,
            "fraction of the black level removed; none: by task",
            at_least=0,
            at_most=1,
            search=Range(0, 1),
        )
        source_weight: float = option(0.9, "of BatchNorm's statistics", at_least=0, at_most=1, search=Range(0.8, 1))
        views: bool = option(True, "average over mirror images and two scales")
        colour: float = option(2.0, "weight of the colour evidence", at_least=0, search=Range(0, 4))
        radius: float = option(0.04, "of the guided filter, over the shorter side", at_least=0, search=Range(0, 0.08))
        sure: float = option(3.0, "the source logit from which foreground is fully trusted", at_least=0.01)

    def setup(self) -> None:
        self.statistics = BlendedStatistics(self.model, source_weight=1) if batch_norms(self.model) else None
        # A shadow multiplies the light above the black level. Other classes have no such model.
        self.level = float(self.model.task.is_shadow_detection) if self.options.level is None else self.options.level

    def predict(self, images: Tensor) -> Tensor:
        return torch.cat([self.predict_image(image) for image in images.split(1)])

    def predict_image(self, image: Tensor) -> Tensor:
        options = self.options
        source: Tensor = self.model(image)
        # Each step below assumes that there is foreground, so the source model must have predicted some.
        trust = (compute_quantile(compute_foreground_logit(source), 0.995) / options.sure).clamp(0, 1)
        levelled = (image - self.level * compute_quantile(image, 0.002)).clamp(min=0)
        with self.statistics.at(options.source_weight) if self.statistics else nullcontext():
            adapted = aligned_logits(self.model, levelled, (0.75, 1)).mean(0) if options.views else self.model(levelled)
        logits = torch.lerp(source, adapted, trust)
        logits = logits + options.colour * colour_evidence(image, logits)
        # Clamped, or a very confident side of an edge would push the other across the threshold.
        filtered = guided_filter(image, clamp_logits(logits, 6), round(options.radius * min(image.shape[2:])))
        return torch.where(trust == 0, source, filtered)
