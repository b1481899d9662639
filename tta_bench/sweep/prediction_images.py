"""The image files of a prediction: its mask and its overlay."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.palette import get_class_colours
from tta_bench.core.tasks import TaskSpec
from tta_bench.data.png import write_png


def write_mask(path: Path, classes: NDArray[np.uint8], task: TaskSpec, *, command: str | None = None) -> None:
    """Write (H, W) `classes` as grey levels: 0 and 255 for a binary task, and otherwise the class indices."""
    write_png(path, classes.view(np.bool_) if task.is_binary else classes, command=command)


def draw_overlay(image: NDArray[np.uint8], classes: NDArray[np.uint8], task: TaskSpec) -> NDArray[np.uint8]:
    """Blend the (H, W, 3) `image` with the colours of (H, W) `classes`, except in a binary task's background."""
    blended = image // 2 + (np.array(get_class_colours(task), np.uint8) // 2)[classes]
    return np.where(classes[..., None], blended, image) if task.is_binary else blended
