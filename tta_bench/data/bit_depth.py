"""Convert pixels of more than 8 bits, whose scale the file does not state, to 8 bits."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from tta_bench.core.errors import InputError

HIGH_DEPTH_MODES = ("I", "I;16", "I;16L", "I;16B", "I;16N", "F")

MAX_OVERSHOOT = 1.1  # resampling and rounding take floating-point values slightly past full scale
_MIN_FLOAT_PEAK = 32  # a lower floating-point maximum is not evidence of the scale 0..255
_MAX_14_BIT_VALUE = 2**14 - 1
_OPPOSITE_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


def check_value_range(values: NDArray[Any], path: Path) -> None:
    """Raise `InputError` unless all `values` of the file `path` are in 0..65535."""
    if not 0 <= values.min() <= values.max() <= 65535:
        raise InputError(
            f"{path} holds values from {values.min():g} to {values.max():g}, which fit no known scale. "
            "Save it with values in 0..1, 0..255 or 0..65535."
        )


def infer_full_scale(values: NDArray[Any], path: Path) -> int:
    """Return the value that means white: 1 (floating point only), 255 or 65535.

    Raises:
        InputError: If the maximum of `values` fits none of these, as in 12-bit data. The message names `path`.
    """
    peak = float(values.max())
    if values.dtype.kind == "f":
        if peak <= MAX_OVERSHOOT:
            return 1
        if _MIN_FLOAT_PEAK <= peak <= 255 * MAX_OVERSHOOT:
            return 255
    elif peak <= 255:
        return 255
    # Multiples of 257 are 8-bit values that were scaled to 16 bits, however dark.
    if peak > _MAX_14_BIT_VALUE or not (values % 257).any():
        return 65535
    cause = "floating-point values" if values.dtype.kind == "f" else "10-, 12- or 14-bit values in a 16-bit file"
    raise InputError(
        f"{path} has the maximum value {peak:g}, so its scale is ambiguous: it holds {cause} that would be read as "
        "nearly black. Rescale it to 0..255 and save it with 8 bits per channel."
    )


def scale_to_8_bit(values: NDArray[Any], full_scale: int) -> NDArray[np.uint8]:
    """Map 0..`full_scale` to 0..255, and clip larger values."""
    scaled = values.astype(np.float32)
    scaled *= 255 / full_scale
    scaled -= 0.5  # halves round down, so that "above half" selects the same pixels before and after
    return np.asarray(np.ceil(scaled, out=scaled).clip(0, 255), np.uint8)


def _get_raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def is_16_bit_colour(image: ImageFile.ImageFile) -> bool:
    """Return whether a PNG or TIFF image, not yet loaded, has 16-bit channels of which Pillow keeps the high byte."""
    return (
        image.format in ("PNG", "TIFF")
        and image.mode in ("RGB", "RGBA")
        and all(_get_raw_mode(tile.args)[-3:] in _OPPOSITE_BYTE_ORDER for tile in image.tile)
    )


def find_16_bit_ppm_offset(image: ImageFile.ImageFile) -> int | None:
    """Return the offset of the big-endian values of a 16-bit RGB PPM image, not yet loaded, or else None."""
    is_16_bit = image.format == "PPM" and image.tile[0].codec_name == "ppm" and image.tile[0].args == ("RGB", 65535)
    return image.tile[0].offset if is_16_bit else None


def load_low_bytes(image: ImageFile.ImageFile) -> NDArray[np.uint8]:
    """Return the (H, W, C) low bytes of an image that `is_16_bit_colour`, by decoding in the opposite byte order."""
    raw_mode = _get_raw_mode(image.tile[0].args)
    is_grey_with_alpha = raw_mode == "LA;16B"  # it has no little-endian mode, so its 4 bytes are read as 4 channels
    swapped = "RGBA" if is_grey_with_alpha else raw_mode[:-3] + _OPPOSITE_BYTE_ORDER[raw_mode[-3:]]
    image.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in image.tile
    ]
    return np.asarray(image)[..., [1, 1, 1, 3]] if is_grey_with_alpha else np.asarray(image)


def reduce_16_bit_colour(values: NDArray[np.uint16], full_scale: int) -> Image.Image:
    """Return the 8-bit image of (H, W, 3 or 4) `values`. An alpha channel has a scale of its own."""
    pixels = (values if full_scale == 255 else values >> 8).astype(np.uint8)
    if values.shape[-1] == 4:
        alpha = values[..., 3]
        pixels[..., 3] = alpha if alpha.max() <= 255 else alpha >> 8
    return Image.fromarray(pixels)
