"""`wrap_model`: adapts any `nn.Module` in the caller's own loop."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from torch import nn

from tta_bench.adaptation.adapter import Adapter, overrides_hook
from tta_bench.adaptation.method_options import build_method_options
from tta_bench.core.errors import InputError
from tta_bench.core.options import build_options, convert_value
from tta_bench.core.registry import METHODS
from tta_bench.core.tasks import TaskSpec
from tta_bench.engine.adapted_model import AdaptationSettings, AdaptedModel
from tta_bench.models.detector import Detector


def wrap_model(
    model: nn.Module,
    method: str | type[Adapter],
    *,
    steps: int = 1,
    episodic: bool = False,
    predict: Literal["after", "before"] = "after",
    seed: int = 0,
    precision: Literal["fp32", "bf16"] = "fp32",
    classes: Sequence[str] | None = None,
    source_data: Iterable[Any] | None = None,
    options: Mapping[str, object] | None = None,
    **option_values: object,
) -> AdaptedModel:
    """Return a module that adapts a copy of `model` to each batch, and returns its logits.

    Args:
        model: Returns logits per pixel, as a tensor or as the `.logits` or `["out"]` of its output. It is not changed.
        method: A registered name, or a subclass of `Adapter`.
        steps: The adaptation steps on each batch.
        episodic: Reset before each batch.
        predict: Return the prediction made "after" the batch's steps, or "before" its last step.
        seed: The seed of the method's random draws.
        precision: "fp32", or "bf16" for autocast.
        classes: The class names. None is shadow detection for one or two output channels, or numbered classes.
        source_data: Source images for a method that needs them: a tensor, or an iterable of images, of batches, or of
            tuples that start with either. It is read at the first call.
        options: The method's options, for names that are also parameters of this function.
        **option_values: The method's options.

    Raises:
        InputError: An argument is invalid, or the method needs `source_data`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, AdaptedModel):
        raise InputError("model is already wrapped. Wrap the original, or its adapted copy `model.network`.")
    if repeated_names := option_values.keys() & (options or {}).keys():
        raise InputError(f"The option '{min(repeated_names)}' is given both as a keyword and in options.")
    name, method_class, method_options = _resolve_method(method, {**(options or {}), **option_values})
    if overrides_hook(method_class, "prepare") and source_data is None:
        raise InputError(f"{name} needs unlabelled source images. Pass them as source_data.")
    settings = AdaptationSettings(
        method=method_class,
        options=method_options,
        steps=convert_value(steps, int, "steps"),
        is_episodic=convert_value(episodic, bool, "episodic"),
        predicts_before=convert_value(predict, Literal["after", "before"], "predict") == "before",
        seed=convert_value(seed, int, "seed"),
        precision=convert_value(precision, Literal["fp32", "bf16"], "precision"),
        task=_resolve_task(model, classes),
    )
    if settings.steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}. To predict without a step, call with adapt=False.")
    if settings.is_episodic and settings.predicts_before:
        raise InputError('predict="before" needs episodic=False: an episode is predicted after its steps.')
    return AdaptedModel(model.network if isinstance(model, Detector) else model, settings, source_data)


def _resolve_method(method: object, values: Mapping[str, object]) -> tuple[str, type[Adapter], Any]:
    """Return the method's name, class and options."""
    if isinstance(method, str):
        return method, METHODS.get(method), build_method_options(method, values)
    if isinstance(method, type) and issubclass(method, Adapter):
        return method.__name__, method, build_options(method.Options, values, method.__name__)
    raise InputError(f"method must be a registered name or a subclass of tta_bench.Adapter, not {method!r}.")


def _resolve_task(model: nn.Module, classes: Sequence[str] | None) -> TaskSpec | None:
    if classes is None:
        return model.task if isinstance(model, Detector) else None
    if isinstance(classes, str) or not isinstance(classes, Sequence) or len(classes) < 2:
        raise InputError(f"classes must be a sequence of at least two names, not {classes!r}.")
    return TaskSpec(tuple(map(str, classes)), metric="dice" if len(classes) == 2 else "miou")
