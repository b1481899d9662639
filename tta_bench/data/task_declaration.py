"""Validate the task fields of dataset.toml and `Dataset`, and convert them to a `TaskSpec`."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

from tta_bench.core.errors import InputError, create_unknown_name_error
from tta_bench.core.tasks import IGNORE_LABEL, SHADOW_TASK, TaskSpec

TASK_KEYS = ("classes", "mask_values", "ignore_index", "metric")
MAX_CLASS_COUNT = IGNORE_LABEL - 1  # a class map has 8 bits, and the reader reserves one label for undeclared values
MAX_MASK_VALUE = 65535

_COMMON_METRICS = ("miou", "dice", "pixel_accuracy", "ece", "hd95")


def _find_duplicate(items: Iterable[int | str]) -> int | str | None:
    return next((item for item, count in Counter(items).items() if count > 1), None)


def _parse_classes(classes: object) -> tuple[str, ...]:
    if not isinstance(classes, list | tuple) or not 2 <= len(classes) <= MAX_CLASS_COUNT:
        raise InputError(
            f"classes is {classes!r}. Expected a list of 2 to {MAX_CLASS_COUNT} names that includes the background, "
            'as in ["background", "polyp"].'
        )
    for name in classes:
        if not isinstance(name, str) or not name or name != name.strip() or not name.isprintable():
            raise InputError(f"classes holds {name!r}. Expected printable names with no leading or trailing space.")
    if (duplicate := _find_duplicate(classes)) is not None:
        raise InputError(f"classes holds {duplicate!r} twice. Give each class a name of its own.")
    return tuple(classes)


def _parse_mask_value(value: object, key: str) -> int | str:
    if isinstance(value, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", value):
        return value.lower()
    if isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) <= MAX_MASK_VALUE:
        return int(value)
    raise InputError(f'{key} holds {value!r}. Expected an integer from 0 to {MAX_MASK_VALUE}, or a "#rrggbb" colour.')


def _parse_mask_values(mask_values: object, class_count: int) -> tuple[int | str, ...]:
    if not isinstance(mask_values, Sequence) or isinstance(mask_values, str) or len(mask_values) != class_count:
        raise InputError(f"mask_values is {mask_values!r}. Expected a list of {class_count} values, one per class.")
    return tuple(_parse_mask_value(value, "mask_values") for value in mask_values)


def _parse_ignore_index(ignore_index: object) -> int | str | tuple[int | str, ...] | None:
    values = ignore_index if isinstance(ignore_index, list | tuple) else [ignore_index]
    parsed = tuple(dict.fromkeys(_parse_mask_value(value, "ignore_index") for value in values))
    return parsed[0] if len(parsed) == 1 else parsed or None


def _check_values_distinct(task: TaskSpec) -> None:
    if len({type(value) for value in (*task.class_values, *task.ignored_values)}) > 1:
        raise InputError("mask_values and ignore_index mix pixel values and colours. Write all as one or the other.")
    if (duplicate := _find_duplicate(task.class_values)) is not None:
        raise InputError(f"mask_values holds {duplicate!r} twice. Give each class a value of its own.")
    for name, value in zip(task.classes, task.class_values, strict=True):
        if value in task.ignored_values:
            raise InputError(
                f"ignore_index {value!r} is also the value of the class {name!r}. Leave the ignored label out of "
                "classes, and list the values of the other classes in mask_values."
            )


def _check_metric(task: TaskSpec) -> None:
    # The data package cannot import the metrics. A test compares these keys with theirs.
    keys = [*_COMMON_METRICS, *(f"{prefix}_{name}" for prefix in ("iou", "dice") for name in task.classes)]
    if task.is_binary:
        keys += ["ber", "ber_image"]
    elif task.metric in ("ber", "ber_image"):
        raise InputError(f"metric {task.metric!r} needs two classes, and there are {task.class_count}.")
    if task.metric not in keys:
        raise create_unknown_name_error("metric", task.metric, keys)


def create_task(declaration: Mapping[str, object]) -> TaskSpec:
    """Return the task that the TASK_KEYS of `declaration` describe. A missing key, or None, takes its default.

    Raises:
        InputError: A value is invalid. The message names its key.
    """
    classes, mask_values, ignore_index, metric = map(declaration.get, TASK_KEYS)
    names = SHADOW_TASK.classes if classes is None else _parse_classes(classes)
    if metric is None:
        metric = SHADOW_TASK.metric if classes is None else "dice" if len(names) == 2 else "miou"
    task = TaskSpec(
        names,
        None if mask_values is None else _parse_mask_values(mask_values, len(names)),
        None if ignore_index is None else _parse_ignore_index(ignore_index),
        str(metric),
    )
    _check_values_distinct(task)
    _check_metric(task)
    return task


def get_declaration(task: TaskSpec) -> dict[str, object]:
    """Return the values of TASK_KEYS from which `create_task` gives `task`, with None for each default."""
    classes = None if task.is_shadow_detection else task.classes
    metric = None if task.metric == create_task({"classes": classes}).metric else task.metric
    return dict(zip(TASK_KEYS, (classes, task.mask_values, task.ignore_index, metric), strict=True))
