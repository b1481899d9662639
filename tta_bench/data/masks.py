"""Read mask files, and binarize those that have no declared values. docs/data.md lists the rules."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from tta_bench.core.errors import InputError
from tta_bench.core.sizes import ImageSize, get_shape
from tta_bench.core.tasks import TaskSpec
from tta_bench.data.class_maps import ClassMap, convert_to_class_map
from tta_bench.data.dataset import Sample
from tta_bench.data.extra_labels import find_histogram_label, find_lossless_label
from tta_bench.data.foreground import NOISE_LEVEL, Foreground, estimate_foreground, get_brightest_channel
from tta_bench.data.formats import JPEG_FORMATS, LOSSY_FORMATS, is_lossy
from tta_bench.data.images import DecodedImage, apply_orientation, decode_image, read_orientation

type Mask = NDArray[np.bool_]

THRESHOLD = 127
_MIN_LOSSY_FULL_SCALE = 224  # a foreground this bright is full scale; ringing does not raise a mid-grey so far
_MIN_LOSSLESS_FULL_SCALE = 192
_LUMINANCE_WEIGHTS = (0.299, 0.587, 0.114)


def read_mask(path: Path, size: ImageSize | None = None) -> Mask:
    """Return the (H, W) foreground mask, resized to `size` if given.

    Raises:
        InputError: If the file is unreadable or not binary.
    """
    mask = Image.fromarray(binarize_mask(decode_image(path)).astype(np.uint8))
    return np.asarray(_resize_binary_mask(mask, size), bool)


def read_sample_mask(sample: Sample, size: ImageSize | None = None) -> ClassMap:
    """Return the sample's (H, W) class map, aligned with its displayed image, and resized to `size` if given.

    It holds class indices, and IGNORE_LABEL at ignored pixels.

    Raises:
        InputError: If the file is unreadable, or does not fit the sample's task.
    """
    decoded = decode_image(sample.mask)
    mask = Image.fromarray(convert_mask(decoded, sample.task))
    if sample.mask_orientation == "stored" and decoded.orientation == 1:
        mask = apply_orientation(mask, read_orientation(sample.image))
    if not sample.task.has_class_maps:
        return np.array(_resize_binary_mask(mask, size))
    return np.array(mask if size is None else mask.resize(get_shape(size)[::-1], Image.Resampling.NEAREST))


def convert_mask(decoded: DecodedImage, task: TaskSpec) -> ClassMap:
    """Return the (H, W) class map of a decoded mask. Raises `InputError` if it does not fit `task`."""
    return convert_to_class_map(decoded, task) if task.has_class_maps else binarize_mask(decoded).astype(np.uint8)


def _resize_binary_mask(mask: Image.Image, size: ImageSize | None) -> Image.Image:
    if size is None or mask.size[::-1] == get_shape(size):
        return mask
    # Resizing follows binarization, so that every encoding of one mask gives the same pixels.
    coverage = mask.point(lambda index: 255 * index).resize(get_shape(size)[::-1], Image.Resampling.BILINEAR)
    return coverage.point(lambda level: int(level > THRESHOLD))


def binarize_mask(decoded: DecodedImage) -> Mask:
    """Return the (H, W) foreground of a decoded mask. Raises `InputError` if it is not binary."""
    path, file_format = decoded.path, decoded.image.format
    if (index := _find_foreground_index(decoded.image)) is not None:
        return np.asarray(np.asarray(decoded.image) == index)
    if (colour_values := decoded.colour_values) is not None:
        # Conversion to 8 bits would merge 0 and 1 beside 65535.
        values = get_brightest_channel(colour_values)
        if find_lossless_label(values) is not None:
            raise _create_label_error(path, values)
        is_opaque_grey = not decoded.image.has_transparency_data and (colour_values == values[..., None]).all()
        # Two levels need no scale, so 0/4095 is not ambiguous.
        if is_opaque_grey and values.min() == 0 and values.max() >= 1 and len(np.unique(values)) == 2:
            return np.asarray(values > 0)
    image = composite_on_black(decoded.convert_to_8_bit())
    values = get_brightest_channel(np.atleast_3d(np.asarray(image)))
    mask = _binarize_grey(image, file_format, path) if image.mode == "L" else _binarize_colour(image, file_format, path)
    if image.getcolors(2) is None:
        lossy = is_lossy(file_format, path)
        if not lossy and find_lossless_label(values) is not None:
            raise _create_label_error(path, values)
        if (label := find_histogram_label(values, lossy=lossy)) is not None:
            description = f"regions of the value {label} between {values.min()} and {values.max()}"
            raise _create_not_binary_error(path, description)
    return mask


def _find_foreground_index(image: Image.Image) -> int | None:
    """Return the foreground index of an opaque palette image that uses only the indices 0 and 1, or else None."""
    if image.mode != "P" or any(image.histogram()[2:]) or image.has_transparency_data:
        return None
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    if len(palette) < 2:
        return None
    first, second = palette[:2].max(axis=1)
    is_class_palette = len(np.unique(palette[palette.any(axis=1)], axis=0)) > 2
    is_reversed = second == 0 < first or (second <= THRESHOLD < first and not is_class_palette)
    return 0 if is_reversed else 1


def composite_on_black(image: Image.Image) -> Image.Image:
    """Return an 8-bit image times its alpha, in mode L if it is grey and in RGB otherwise."""
    if image.has_transparency_data:
        image = _multiply_by_alpha(image)
    if image.mode in ("1", "L"):
        return image if image.mode == "L" else image.convert("L")
    image = image if image.mode == "RGB" else image.convert("RGB")
    red = image.getchannel("R")
    is_grey = not any(ImageChops.difference(red, image.getchannel(band)).getbbox() for band in "GB")
    return red if is_grey else image


def _multiply_by_alpha(image: Image.Image) -> Image.Image:
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    alpha = layer.getchannel("A")
    composite = Image.new("RGB", image.size)
    composite.paste(layer, mask=alpha)
    black_level = NOISE_LEVEL if image.format in LOSSY_FORMATS else 0
    is_black_foreground = not np.reshape(composite.histogram(), (3, 256))[:, black_level + 1 :].any()
    return alpha if is_black_foreground and alpha.histogram()[0] else composite


def _binarize_grey(image: Image.Image, file_format: str | None, path: Path) -> Mask:
    values = np.asarray(image)
    levels = [int(level) for level in np.flatnonzero(image.histogram())]
    minimum, peak = levels[0], levels[-1]
    if file_format in (*JPEG_FORMATS, "AVIF") and peak <= NOISE_LEVEL:
        if len(levels) > 1:
            raise InputError(
                f"{path} is a lossy {file_format} file with values up to {peak}: class indices so small do not "
                "survive its compression. Export the mask again, as a PNG or with the foreground as 255."
            )
        return np.zeros(values.shape, bool)  # at some qualities black decodes as 1 or 2
    if peak == 1 and is_lossy(file_format, path):  # lossy WebP decodes black as zeros and ones
        return np.zeros(values.shape, bool)
    if peak <= 1 or (len(levels) == 2 and minimum == 0):
        return values > 0
    if len(levels) == 1:
        return values > THRESHOLD
    if peak <= NOISE_LEVEL:
        raise _create_label_error(path, values)
    if peak < _MIN_LOSSY_FULL_SCALE:
        foreground = estimate_foreground(image, lossy=file_format in LOSSY_FORMATS)
        if foreground.is_only_class:
            return values > _get_full_scale(foreground, file_format) // 2
    if peak <= THRESHOLD or (len(levels) == 2 and THRESHOLD < minimum < peak - NOISE_LEVEL):
        raise _create_label_error(path, values)
    return values > THRESHOLD


def _binarize_colour(image: Image.Image, file_format: str | None, path: Path) -> Mask:
    intensities = get_brightest_channel(np.asarray(image))
    minimum, peak = int(intensities.min()), int(intensities.max())
    if colours := image.getcolors(2):
        if minimum == 0:
            return np.asarray(intensities > 0)
        if len(colours) == 1 or minimum <= THRESHOLD < peak:
            return np.asarray(intensities > THRESHOLD)
    foreground = estimate_foreground(image, lossy=file_format in LOSSY_FORMATS)
    if peak <= NOISE_LEVEL or not foreground.is_only_class:
        colours = image.getcolors(256)
        names = sorted(f"#{bytes(np.uint8(colour).tolist()).hex()}" for _, colour in colours or ())
        raise _create_not_binary_error(path, f"the colours {_abbreviate_list(names)}" if names else "many colours")
    full_scale = _get_full_scale(foreground, file_format)
    if file_format in LOSSY_FORMATS:
        # These formats subsample the chroma, but keep the luminance at full resolution.
        luminance = float(foreground.colour @ _LUMINANCE_WEIGHTS) * full_scale / int(foreground.colour.max())
        return np.asarray(image.convert("L")) > luminance / 2
    return np.asarray(intensities > full_scale // 2)


def _get_full_scale(foreground: Foreground, file_format: str | None) -> int:
    """Return 255, or the foreground's intensity if a threshold at half of 255 would erode the foreground."""
    intensity = int(foreground.colour.max())
    minimum = _MIN_LOSSY_FULL_SCALE if file_format in LOSSY_FORMATS else _MIN_LOSSLESS_FULL_SCALE
    return 255 if intensity >= minimum else intensity


def _abbreviate_list(items: Sequence[str]) -> str:
    return ", ".join(items if len(items) <= 8 else [*items[:6], "...", items[-1]])


def _create_label_error(path: Path, values: NDArray[Any]) -> InputError:
    levels = [f"{level:g}" for level in np.unique(values)]
    return _create_not_binary_error(path, f"the pixel values {_abbreviate_list(levels)}")


def _create_not_binary_error(path: Path, description: str) -> InputError:
    return InputError(
        f"Mask {path} is not binary: found {description}, as with several class indices or an ignore label. "
        "Declare the classes and their values in dataset.toml, or save it with the foreground as 255 and all else as 0."
    )
