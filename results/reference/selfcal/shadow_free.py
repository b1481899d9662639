"""A test set with no shadow: the largest background square of each of sbu-mini's test photographs."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tta_bench import Dataset, pair_folders, register_dataset
from tta_bench.core.files import get_cache_directory
from tta_bench.data.images import read_image
from tta_bench.data.lookup import open_dataset
from tta_bench.data.masks import read_mask
from tta_bench.data.png import write_png

MIN_SIDE, SIDE_STEP = 160, 16  # in the photograph's pixels
MARGIN = 8  # left out on every side, for a penumbra that the mask does not cover


def find_background_square(shadow: NDArray[np.bool_]) -> tuple[slice, slice] | None:
    """Return the rows and columns of the largest square without shadow in an (H, W) mask, or None."""
    sums = np.pad(shadow.cumsum(0).cumsum(1), (1, 0))
    for side in range(min(shadow.shape), MIN_SIDE + 2 * MARGIN - 1, -SIDE_STEP):
        shadow_counts = sums[side:, side:] - sums[:-side, side:] - sums[side:, :-side] + sums[:-side, :-side]
        for top, left in np.argwhere(shadow_counts == 0)[:1]:
            return slice(top + MARGIN, top + side - MARGIN), slice(left + MARGIN, left + side - MARGIN)
    return None


@register_dataset("shadow-free")
def create_shadow_free_dataset(root: Path | None) -> Dataset:
    """Write the crops to the cache directory, and return them as a test split."""
    images, masks = (get_cache_directory("shadow-free", kind) for kind in ("images", "masks"))
    for sample in open_dataset("sbu-mini", root).splits["test"]:
        file_name, shadow = f"{sample.name}.png", read_mask(sample.mask)
        if not (masks / file_name).exists() and (square := find_background_square(shadow)):
            write_png(images / file_name, read_image(sample.image)[square])
            write_png(masks / file_name, shadow[square])
    return Dataset("shadow-free", {"test": pair_folders(images, masks)})
