from dataclasses import dataclass

from tta_bench import Adapter, BlendedStatistics, Range, batch_norms, option, register_method


@register_method("bn")
class BatchNormAdapt(Adapter):
    """Blends each BatchNorm layer's source statistics with the batch's. No gradient and no state."""

    citation = (
        "Schneider et al., Improving Robustness against Common Corruptions by Covariate Shift Adaptation, NeurIPS 2020"
    )
    supports_multiclass = True

    @dataclass(frozen=True)
    class Options:
        prior: float = option(16.0, "how many images the source counts as", at_least=0, search=Range(1, 64, log=True))

    def setup(self) -> None:
        blend = BlendedStatistics(self.model, self.options.prior, unbiased=True)
        if not batch_norms(self.model.encoder):
            self.note(f"the encoder has no BatchNorm, so this reaches only {len(blend.source)} decoder layer(s)")
