from tta_bench import Adapter, register_method


@register_method("source")
class Source(Adapter):
    """The source model, unadapted."""

    supports_multiclass = True
