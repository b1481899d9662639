"""The example images that a cell keeps for the report, selected by rule."""

import io
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from tta_bench.core.tasks import IGNORE_LABEL, TaskSpec
from tta_bench.metrics.definitions import Metric
from tta_bench.metrics.image_statistics import ImageStatistics
from tta_bench.store.journal import TILE_SIZE

HARMED_ROLES = ("harmed", "harmed-2", "harmed-3")
BINARY_IGNORE_LEVEL = 128


def downsample_mask(mask: Tensor) -> Tensor:
    """Return the (TILE_SIZE, TILE_SIZE) nearest-neighbour samples of an (H, W) mask, on its device."""
    doubled_centres = torch.arange(1, 2 * TILE_SIZE, 2, device=mask.device)
    rows, columns = (doubled_centres * length // (2 * TILE_SIZE) for length in mask.shape)
    return mask[rows[:, None], columns]


def select_example_rows(
    source: ImageStatistics, adapted: ImageStatistics, metric: Metric, image_keys: Sequence[Hashable]
) -> dict[str, int]:
    """Return, by role, the row whose own score improved most, the three that worsened most, and the median one.

    Args:
        source: Each row's statistics under the source model.
        adapted: The method's, likewise.
        metric: The score.
        image_keys: Equal for rows that hold the same image, as those of two rounds do. It fills one role at most.
    """
    changes = metric.to_loss(metric.compute_per_image(adapted) - metric.compute_per_image(source))
    order = [int(row) for row in np.argsort(changes, kind="stable") if np.isfinite(changes[row])]
    harmed_rows = [row for row in reversed(order) if changes[row] > 0]
    candidates = {
        "helped": [row for row in order if changes[row] < 0],
        **dict.fromkeys(HARMED_ROLES, harmed_rows),
        "typical": order[len(order) // 2 :][:1],
    }
    selected: dict[Hashable, tuple[str, int]] = {}
    for role, rows in candidates.items():
        if (row := next((row for row in rows if image_keys[row] not in selected), None)) is not None:
            selected[image_keys[row]] = role, row
    return dict(selected.values())


def encode_example(image: NDArray[np.uint8], tiles: Sequence[NDArray[np.uint8]], task: TaskSpec) -> bytes:
    """Return a PNG of one row of square tiles: the (H, W, 3) image, then each downsampled class map in grey levels."""
    strip = Image.new("RGB", (TILE_SIZE * (1 + len(tiles)), TILE_SIZE))
    strip.paste(Image.fromarray(image).resize((TILE_SIZE, TILE_SIZE), Image.Resampling.BILINEAR))
    levels = np.hstack(tiles)
    if task.is_binary:
        levels = np.where(levels == IGNORE_LABEL, np.uint8(BINARY_IGNORE_LEVEL), 255 * levels)
    strip.paste(Image.fromarray(levels), (TILE_SIZE, 0))
    buffer = io.BytesIO()
    strip.save(buffer, "PNG")
    return buffer.getvalue()
