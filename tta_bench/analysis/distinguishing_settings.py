"""The settings in which comparisons of the same dataset, backbone, protocol and stream differ."""

from collections.abc import Sequence

from tta_bench.analysis.comparison import Comparison, get_conditions
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.sorting import get_natural_sort_key
from tta_bench.core.sizes import get_shape
from tta_bench.store.context import Context


def get_setting_values(context: Context) -> dict[str, object]:
    """Return, by name, each setting that can distinguish two contexts. Values of one name are sortable."""
    return {
        "model": get_natural_sort_key(context.model),
        "split": context.split,
        "images": (context.images, context.limit or 0),
        "size": get_shape(context.size),
        "batch_size": context.batch_size,
        "precision": context.precision,
        "threshold": context.threshold,
        "score_size": get_shape(context.score_size or 0),
        "crf": context.crf,
        **{name: get_natural_sort_key(str(value)) for name, value in context.extra_settings.items()},
    }


def assign_distinguishing_settings(comparisons: Sequence[Comparison]) -> None:
    """Set each comparison's `distinguishing_settings`.

    These are the settings that differ within its table, and those that a reader would not assume: another split than
    `test`, a subset of the images, the CRF and any extra setting.
    """
    for same_names in group_by(comparisons, lambda item: (item.context.dataset, item.context.backbone)).values():
        has_several_models = len({comparison.context.model for comparison in same_names}) > 1
        for same_table in group_by(same_names, lambda item: get_conditions(item.context)).values():
            all_values = [get_setting_values(comparison.context) for comparison in same_table]
            for comparison, values in zip(same_table, all_values, strict=True):
                context = comparison.context
                is_always_stated = {
                    "model": has_several_models,
                    "split": context.split != "test",
                    "images": context.limit is not None,
                    "crf": context.crf,
                    **dict.fromkeys(context.extra_settings, True),
                }
                comparison.distinguishing_settings = tuple(
                    name
                    for name, value in values.items()
                    if is_always_stated.get(name) or any(other_values.get(name) != value for other_values in all_values)
                )
