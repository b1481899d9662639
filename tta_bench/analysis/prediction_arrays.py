"""Score predictions and masks that are given as arrays."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tta_bench.analysis.prediction_scores import ImageScore, Scorer
from tta_bench.core.errors import InputError
from tta_bench.core.tasks import IGNORE_LABEL, TaskSpec
from tta_bench.data.class_maps import ClassMap, look_up_classes

_SUM_TOLERANCE = 0.02  # of one pixel's probabilities, which may have been computed in half precision


def _convert_array(value: object, name: str) -> NDArray[Any]:
    """Return a numeric array, with (1, H, W) reduced to (H, W)."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be converted to a NumPy array: {error}") from error
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3) or not array.size:
        raise InputError(f"{name} has dtype {array.dtype} and shape {array.shape}. Expected an image of numbers.")
    array = array[0] if array.shape[:-2] == (1,) else array
    return array.astype(np.uint8) if array.dtype == bool else array


def _is_binary_mask(values: NDArray[Any]) -> bool:
    return any(((values == 0) | (values == foreground)).all() for foreground in (1, 255))


def _convert_mask(values: NDArray[Any], task: TaskSpec, name: str) -> ClassMap:
    if values.ndim != 2:
        raise InputError(f"{name} has shape {values.shape}. Expected (H, W).")
    if isinstance(task.class_values[0], str):  # an array has no colours
        task = replace(task, mask_values=None, ignore_index=IGNORE_LABEL)
    if task.has_class_maps:
        return look_up_classes(values, task, name)
    if not _is_binary_mask(values):
        raise InputError(
            f"{name} is not binary: found the values {np.unique(values)[:8].tolist()}. Expected 0 and 1, or 0 and "
            "255. For other values, give classes and ignore_index."
        )
    return (values > 0).astype(np.uint8)


def _check_probabilities(values: NDArray[Any], name: str) -> None:
    """Check (pixels,) or (classes, pixels) values. NaN fails both comparisons."""
    is_normalized = values.ndim == 1 or (np.abs(values.sum(0, dtype=np.float64) - 1) <= _SUM_TOLERANCE).all()
    if not (is_normalized and ((values >= 0) & (values <= 1)).all()):
        raise InputError(
            f"{name} holds values from {values.min():g} to {values.max():g} that are not probabilities. Apply "
            "sigmoid or softmax to logits, and divide 8-bit maps by 255. For class indices, give classes."
        )


def _score_prediction(values: NDArray[Any], truth: ClassMap, scorer: Scorer, name: str) -> ImageScore:
    task, is_scored = scorer.task, truth != IGNORE_LABEL
    if values.shape not in (truth.shape, probability_shape := (task.class_count, *truth.shape)):
        raise InputError(f"{name} has shape {values.shape}. Expected its mask's {truth.shape}, or {probability_shape}.")
    if values.ndim == 3:
        _check_probabilities(values[:, is_scored], name)
        if task.is_binary:
            return scorer.score_foreground(values[1], truth)
        return scorer.score_classes(values.argmax(0), truth, values.max(0).astype(np.float64))
    if not task.is_binary:
        return scorer.score_classes(look_up_classes(values, scorer.index_task, name, is_scored), truth)
    if _is_binary_mask(values[is_scored]):
        if task.class_values[0] == 255 and (values[is_scored] == 255).any():
            raise InputError(
                f"{name} is ambiguous: 255 would be {task.classes[1]}, but is {task.classes[0]} in mask_values. "
                "Expected the class indices 0 and 1, or probabilities."
            )
        return scorer.score_classes((values > 0).view(np.uint8), truth)
    _check_probabilities(values[is_scored], name)
    return scorer.score_foreground(values, truth)


def score_arrays(predictions: Any, masks: Any, scorer: Scorer) -> list[ImageScore]:
    """Score one image's arrays, or two sequences of them. `tta_bench.score` gives the shapes and values.

    Raises:
        InputError: The counts or shapes differ, or an array holds invalid values.
    """
    try:
        if len(masks) and len(masks[0]) and not np.ndim(masks[0][0]):  # the rows of a single mask
            predictions, masks = [predictions], [masks]
        counts = len(predictions), len(masks)
    except (TypeError, LookupError) as error:
        raise InputError(
            f"predictions and masks must be two directories, arrays or lists of arrays: {error}"
        ) from error
    if counts[0] != counts[1] or not counts[0]:
        raise InputError(f"There are {counts[0]} predictions and {counts[1]} masks. Expected equal, nonzero counts.")
    scores = []
    for index, (prediction, mask) in enumerate(zip(predictions, masks, strict=True)):
        name, mask_name = f"predictions[{index}]", f"masks[{index}]"
        truth = _convert_mask(_convert_array(mask, mask_name), scorer.task, mask_name)
        scores.append(_score_prediction(_convert_array(prediction, name), truth, scorer, name))
    return scores
