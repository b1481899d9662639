"""Compare the (height, width) shapes of an image and its mask."""

import math

type Shape = tuple[int, int]

ASPECT_TOLERANCE = 0.02
_ROTATION_TOLERANCE = 0.1  # wider, since networks round their output size to a multiple of their stride


def is_same_aspect_ratio(shape: Shape, reference: Shape) -> bool:
    """Return whether the aspect ratios differ by at most ASPECT_TOLERANCE."""
    return abs(shape[1] / shape[0] / (reference[1] / reference[0]) - 1) <= ASPECT_TOLERANCE + 1e-9


def is_rotated(shape: Shape, reference: Shape) -> bool:
    """Return whether `shape` is that of `reference` rotated by 90 degrees, at any scale. A square never is."""
    log_ratio, reference_log_ratio = math.log(shape[1] / shape[0]), math.log(reference[1] / reference[0])
    if log_ratio * reference_log_ratio >= 0:
        return False
    if is_same_aspect_ratio(shape, reference):
        return shape == reference[::-1]
    return abs(log_ratio + reference_log_ratio) <= _ROTATION_TOLERANCE


def format_shape(shape: Shape) -> str:
    """Return "WIDTH x HEIGHT"."""
    return f"{shape[1]} x {shape[0]}"
