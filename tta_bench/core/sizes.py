"""Image sizes, which are a side for a square and otherwise a height and a width."""

import re

from tta_bench.core.errors import InputError
from tta_bench.core.limits import MAX_SIZE, MIN_SIZE

# A square is always an int, as stored keys and digests hold it.
type ImageSize = int | tuple[int, int]


def get_shape(size: ImageSize) -> tuple[int, int]:
    """Return the height and the width."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def format_size(size: ImageSize) -> str:
    """Return `256` or `360x480`."""
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"


def parse_size(value: object, name: str = "--size", minimum: int = MIN_SIZE) -> ImageSize:
    """Convert `256`, `"360x480"` or `(360, 480)`. Raise InputError, naming `name`, for anything else."""
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    if not (match := re.fullmatch(r"\s*(\d{1,9})(?:\s*[xX\u00d7]\s*(\d{1,9}))?\s*", text)):
        raise InputError(f"{name} must be a side, as in 256, or HEIGHTxWIDTH, as in 360x480, not '{value}'.")
    height, width = int(match[1]), int(match[2] or match[1])
    if not minimum <= min(height, width) <= max(height, width) <= MAX_SIZE:
        raise InputError(f"{name} must be from {minimum:,} to {MAX_SIZE:,}, not {value}.")
    return height if height == width else (height, width)
