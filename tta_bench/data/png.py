"""Write PNG files with their origin and a checksum, so that a command replaces only its own unedited output."""

import hashlib
import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from tta_bench.core.files import write_atomically

SOFTWARE = "tta-bench"  # the value of the standard text chunk Software
_COMMAND_KEY = "tta-bench command"
_CHECKSUM_KEY = "tta-bench checksum"


def _compute_checksum(image: Image.Image) -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()


def write_png(path: Path, pixels: NDArray[np.uint8] | NDArray[np.bool_], *, command: str | None = None) -> None:
    """Write (H, W) or (H, W, 3) `pixels` atomically, booleans as 0 and 255. `command` is recorded if given."""
    image = Image.fromarray(pixels)
    image = image.convert("L") if image.mode == "1" else image
    metadata, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    metadata.add_text("Software", SOFTWARE)
    if command is not None:
        metadata.add_text(_COMMAND_KEY, command)
        metadata.add_text(_CHECKSUM_KEY, _compute_checksum(image))
    image.save(buffer, "PNG", pnginfo=metadata, compress_level=3)
    write_atomically(path, buffer.getvalue(), durable=False)


def read_png_command(path: Path) -> str | None:
    """Return the command that `write_png` recorded in the header of `path`, or None for any other file."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            command: str | None = image.info.get(_COMMAND_KEY)
    except OSError, ValueError, Image.DecompressionBombError:
        return None
    return command


def is_unedited_png(path: Path, command: str) -> bool:
    """Return whether `command` wrote `path`, and its pixels are still the ones that it wrote."""
    if read_png_command(path) != command:
        return False
    try:
        with Image.open(path) as image:
            return bool(image.info.get(_CHECKSUM_KEY) == _compute_checksum(image))
    except OSError, SyntaxError:
        return False
