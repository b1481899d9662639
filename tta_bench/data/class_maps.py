"""Convert masks whose values a task declares to class indices. docs/tasks.md lists the rules."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tta_bench.core.errors import InputError
from tta_bench.core.tasks import IGNORE_LABEL, TaskSpec
from tta_bench.data.error_lists import format_names
from tta_bench.data.formats import is_lossy
from tta_bench.data.images import DecodedImage
from tta_bench.data.task_declaration import MAX_CLASS_COUNT, MAX_MASK_VALUE

type ClassMap = NDArray[np.uint8]

_UNDECLARED_LABEL = MAX_CLASS_COUNT
_LOSSY_TIFF_COMPRESSIONS = ("jpeg", "tiff_jpeg", "webp")


def _has_colours(task: TaskSpec) -> bool:
    return isinstance(task.class_values[0], str)


@lru_cache(maxsize=2)  # a table of colours takes 16 MiB
def _create_lookup_table(task: TaskSpec) -> ClassMap:
    """Return the label of every pixel value, or of every colour as 0xRRGGBB."""
    table = np.full(2**24 if _has_colours(task) else MAX_MASK_VALUE + 1, _UNDECLARED_LABEL, np.uint8)
    for label, value in (*enumerate(task.class_values), *((IGNORE_LABEL, value) for value in task.ignored_values)):
        table[int(value[1:], 16) if isinstance(value, str) else value] = label
    return table


def _pack_colours(image: Image.Image) -> NDArray[np.uint32]:
    """Return the (H, W) pixels of an RGB image as 0xRRGGBB."""
    return (np.frombuffer(image.tobytes("raw", "BGRX"), "<u4") & 0xFFFFFF).reshape(image.height, image.width)


def _format_values(values: NDArray[Any], *, as_colours: bool) -> str:
    return format_names([f"#{value:06x}" if as_colours else f"{value:g}" for value in np.unique(values).tolist()])


def _create_undeclared_error(name: Path | str, found: str, task: TaskSpec) -> InputError:
    ignored = format_names([str(value) for value in task.ignored_values]) or "not set"
    return InputError(
        f"{name} holds the undeclared value(s) {found}. The classes have the values "
        f"{format_names([str(value) for value in task.class_values])}, and ignore_index is {ignored}. "
        "Correct the file, or classes, mask_values or ignore_index in dataset.toml."
    )


def _check_lossless(decoded: DecodedImage) -> None:
    image = decoded.image
    # Pillow does not report whether a JPEG 2000 file is lossless.
    if is_lossy(image.format, decoded.path) or image.format == "JPEG2000":
        compression = str(image.format)
    elif (compression := image.info.get("compression", "")) not in _LOSSY_TIFF_COMPRESSIONS:
        return
    raise InputError(
        f"{decoded.path} has lossy {compression.upper()} compression, which changes class values into other ones. "
        "Export it again as PNG from the original labels. Only two classes with neither mask_values nor "
        "ignore_index may be lossy."
    )


def _read_palette_values(decoded: DecodedImage, task: TaskSpec) -> NDArray[np.uint8]:
    """Return the indices, or the grey levels where an encoder has renumbered a grey mask, as GIF encoders do."""
    indices = np.asarray(decoded.image.getchannel(0))
    palette = np.array(decoded.image.getpalette() or [], np.uint8).reshape(-1, 3)
    levels, table = palette[:, 0], _create_lookup_table(task)
    used_indices = np.flatnonzero(decoded.image.histogram()[:256])
    if used_indices[-1] >= len(levels) or (palette != levels[:, None]).any():
        return indices
    level_labels, index_labels = table[levels[used_indices]], table[used_indices]
    # Unused entries are declared levels too, or black padding.
    if _UNDECLARED_LABEL in level_labels or _UNDECLARED_LABEL in table[levels[levels > 0]]:
        return indices
    if (
        _UNDECLARED_LABEL not in index_labels
        and ((level_labels == IGNORE_LABEL) & (index_labels != IGNORE_LABEL)).any()
    ):
        raise InputError(
            f"{decoded.path} is ambiguous: its palette indices {_format_values(used_indices, as_colours=False)} are "
            "classes, and their grey levels include ignore_index. Save it without a palette, or write mask_values "
            'and ignore_index as "#rrggbb" colours.'
        )
    return np.asarray(levels[indices])


def _read_pixel_values(decoded: DecodedImage, task: TaskSpec) -> NDArray[Any]:
    """Return the (H, W) values of a grey or palette mask. Grey may be stored in three equal channels."""
    image = decoded.image
    if image.mode in ("P", "PA"):
        return _read_palette_values(decoded, task)
    if image.mode == "1":  # white is 1, or 255 where 1 is not declared
        return np.asarray(image).astype(np.uint8) * np.uint8(1 if 1 in task.class_values else 255)
    if image.mode in ("L", "LA"):
        return np.asarray(image.getchannel(0))
    channels = decoded.colour_values
    if channels is None:
        channels = np.asarray(decoded.convert_to_rgb())
    values, *others = np.moveaxis(channels, -1, 0)
    if others and (is_coloured := (values != others[0]) | (values != others[1])).any():
        colours = _pack_colours(decoded.convert_to_rgb())[is_coloured]
        raise _create_undeclared_error(decoded.path, _format_values(colours, as_colours=True), task)
    return np.asarray(values)


def read_mask_values(decoded: DecodedImage, task: TaskSpec) -> NDArray[Any]:
    """Return the (H, W) values of a mask, or its colours as 0xRRGGBB if `task` declares colours.

    Raises:
        InputError: The file is lossy, or is in colour although `task` declares pixel values.
    """
    _check_lossless(decoded)
    return _pack_colours(decoded.convert_to_rgb()) if _has_colours(task) else _read_pixel_values(decoded, task)


def look_up_classes(
    values: NDArray[Any], task: TaskSpec, name: Path | str, is_scored: NDArray[np.bool_] | None = None
) -> ClassMap:
    """Return the class index of each of the (H, W) mask `values`, or IGNORE_LABEL.

    Where `is_scored` is false, any value is accepted and the result is 0.

    Raises:
        InputError: `task` does not declare a value. The message calls the mask `name`.
    """
    table = _create_lookup_table(task)
    if values.dtype == np.uint8:  # several times faster than indexing
        labels = np.asarray(Image.fromarray(values).point(table[:256].tolist()))
    elif values.dtype.kind == "u" and values.max() < len(table):
        labels = table[values]
    else:
        is_index = (values >= 0) & (values < len(table)) & (values == np.trunc(values))
        labels = np.where(is_index, table[np.where(is_index, values, 0).astype(np.intp)], _UNDECLARED_LABEL)
    if is_scored is not None:
        labels = labels * is_scored
    if (is_undeclared := labels == _UNDECLARED_LABEL).any():
        raise _create_undeclared_error(name, _format_values(values[is_undeclared], as_colours=_has_colours(task)), task)
    return np.asarray(labels, np.uint8)


def convert_to_class_map(decoded: DecodedImage, task: TaskSpec) -> ClassMap:
    """Return the (H, W) class indices of a decoded mask, with IGNORE_LABEL at ignored pixels.

    Raises:
        InputError: The file is lossy, holds a value that `task` does not declare, or has labels in its alpha channel.
    """
    labels = look_up_classes(read_mask_values(decoded, task), task, decoded.path)
    if decoded.image.mode in ("LA", "RGBA"):
        alpha = np.asarray(decoded.image.getchannel("A"))
        is_faint = alpha < alpha.max()
        if is_faint.any() and np.isin(labels[~is_faint], np.unique(labels[is_faint])).any():
            raise InputError(
                f"{decoded.path} has pixels of one value that differ in alpha, so their class is ambiguous. "
                "Save it without an alpha channel."
            )
    return labels
