"""Distinguish a third label from soft edges among the values between a mask's minimum and maximum.

A soft edge is a ramp: it spreads over many values, each in a line one pixel wide between a darker and a brighter
neighbour. A label concentrates in one value, and fills a region or lies away from any ramp.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tta_bench.data.foreground import MAX_CLASS_COUNT, NOISE_LEVEL

_ROUNDING_ERROR = 2  # of 255: the foreground itself may be this far below the maximum
_MAX_RINGING = 64  # how far compression overshoots the foreground beside an edge
_MIN_REGION_PIXELS = 64  # fewer pixels of one value occur by chance among many values
_MAX_SAMPLED_PIXELS = 20_000  # per value
_NEIGHBOUR_OFFSETS = np.array([(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)])  # clockwise


def _get_neighbours(values: NDArray[Any], selection: NDArray[np.bool_]) -> NDArray[Any]:
    """Return the (8, N) values around a subsample of the selected pixels. The border is reflected."""
    indices = np.flatnonzero(selection)
    rows, columns = np.divmod(indices[:: 1 + len(indices) // _MAX_SAMPLED_PIXELS], values.shape[1])
    padded = np.pad(values, 1, mode="reflect")
    return np.asarray(padded[rows + 1 + _NEIGHBOUR_OFFSETS[:, :1], columns + 1 + _NEIGHBOUR_OFFSETS[:, 1:]])


def _is_region(selection: NDArray[np.bool_]) -> bool:
    """Return whether most selected pixels belong to a selected 2 x 2 block."""
    neighbours = _get_neighbours(selection, selection)
    blocks = neighbours[0::2] & neighbours[1::2] & np.roll(neighbours[1::2], 1, axis=0)
    return bool(blocks.any(axis=0).mean() > 0.5)


def _is_label(values: NDArray[Any], level: float, levels: NDArray[Any]) -> bool:
    """Return whether `level` is a label in a lossless mask with the few distinct values `levels`."""
    minimum, maximum = float(levels[0]), float(levels[-1])
    unit = (maximum - minimum) / 255
    if maximum - level <= _ROUNDING_ERROR * unit:
        return False
    selection = values == level
    has_few_levels = len(levels) <= 8
    if not has_few_levels and np.count_nonzero(selection) < _MIN_REGION_PIXELS:
        return False
    neighbours = _get_neighbours(values, selection)
    if min(level - minimum, maximum - level) <= NOISE_LEVEL * unit:
        # Isolated pixels are noise, and narrow bands among other intermediate values are ringing.
        is_equal = neighbours == level
        if len(levels) == 3:
            return bool(is_equal.any(axis=0).mean() > 0.5)
        return _is_region(selection) and (has_few_levels or bool(is_equal.all(axis=0).mean() > 0.25))
    if _is_region(selection):
        return True
    is_on_ramp = (neighbours < level).any(axis=0) & (neighbours > level).any(axis=0)
    # Among many values, a line that is not on a ramp is a ringing lobe.
    return len(levels) == 3 or (has_few_levels and bool(is_on_ramp.mean() < 0.5))


def find_lossless_label(values: NDArray[Any]) -> float | None:
    """Return a third label of (H, W) `values` of any bit depth, or None. Only few distinct values are judged."""
    levels = np.flatnonzero(np.bincount(values.ravel())) if values.dtype == np.uint8 else np.unique(values)
    if len(levels) > MAX_CLASS_COUNT:
        return None
    return next((float(level) for level in levels[1:-1] if _is_label(values, float(level), levels)), None)


def find_histogram_label(values: NDArray[np.uint8], *, lossy: bool) -> int | None:
    """Return a third label of 8-bit (H, W) `values` that were resampled or compressed, or None.

    Such a label is a histogram peak that holds most intermediate pixels, and that fills a region.
    """
    counts = np.bincount(values.ravel(), minlength=256)
    minimum, maximum = (int(level) for level in np.flatnonzero(counts)[[0, -1]])
    # The margin to each extreme, and the half-width of the peak. Only lossless files keep a label as low as 1.
    searches = [(NOISE_LEVEL + 1, NOISE_LEVEL // 2)] + ([] if lossy else [(1, 0)])
    for margin, radius in searches:
        low, high = minimum + margin, maximum - NOISE_LEVEL
        if high - low <= 4 * radius:
            continue
        # The ringing of the background and of the foreground peaks at the two ends of this range.
        level = low + int(counts[low:high].argmax())
        if not low + radius <= level < high - radius:
            continue
        peak_count = counts[level - radius : level + radius + 1].sum()
        is_background = level <= NOISE_LEVEL and peak_count > counts[minimum]
        is_dominant = peak_count >= _MIN_REGION_PIXELS and 2 * peak_count > counts[low:high].sum()
        if not is_dominant or is_background:
            continue
        # With nothing but ringing above it, the peak is a dark foreground.
        has_brighter_class = maximum - level > _MAX_RINGING or _is_region(values >= (level + maximum) // 2 + radius)
        if has_brighter_class and _is_region((values >= level - radius) & (values <= level + radius)):
            return level
    return None
