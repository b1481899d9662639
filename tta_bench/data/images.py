"""Decode image files with Pillow, and apply their EXIF orientation."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from tta_bench.core.errors import InputError
from tta_bench.core.limits import MAX_IMAGE_PIXELS
from tta_bench.core.sizes import ImageSize, get_shape
from tta_bench.data import bit_depth
from tta_bench.data.formats import UNSUPPORTED_SUFFIXES, list_readable_formats

TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

# MAX_IMAGE_PIXELS is the stricter limit, so this warning would only precede our own error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class DecodedImage:
    """A file's pixels after its EXIF orientation.

    Attributes:
        path: The file.
        image: The pixels in Pillow's mode for the file.
        orientation: The EXIF orientation that was applied; 1 if the file has none.
        high_depth_values: The (H, W) or (H, W, C) values of a file with more than 8 bits per channel.
        has_trailing_orientation: Whether the orientation may come from metadata after the pixel data.
    """

    path: Path
    image: Image.Image
    orientation: int
    high_depth_values: NDArray[Any] | None
    has_trailing_orientation: bool

    @property
    def colour_values(self) -> NDArray[Any] | None:
        """Return `high_depth_values` as (H, W, 1 or 3), without alpha."""
        return None if self.high_depth_values is None else np.atleast_3d(self.high_depth_values)[..., :3]

    @property
    def reader_revision(self) -> int:
        """Return the earliest revision of this reader that gives the same pixels. It enters the data digest.

        Return a new number here for every kind of file whose pixels a change affects. The stored results of those
        files then expire, and all others stay comparable.
        """
        if self.has_trailing_orientation:
            return 2
        if (values := self.colour_values) is None:
            return 1
        peak = values.max()
        if values.dtype.kind == "f":
            return 1 if peak <= 1 or peak > 16383 else 2
        return 2 if values.shape[-1] == 3 and (peak <= 16383 or self.image.format == "PPM") else 1

    def convert_to_8_bit(self) -> Image.Image:
        """Return the image with 8 bits per channel. Raises `InputError` if its scale is ambiguous."""
        if self.high_depth_values is None or (colour_values := self.colour_values) is None:
            return self.image
        full_scale = bit_depth.infer_full_scale(colour_values, self.path)
        if self.high_depth_values.ndim == 2:
            return Image.fromarray(bit_depth.scale_to_8_bit(self.high_depth_values, full_scale))
        return bit_depth.reduce_16_bit_colour(self.high_depth_values, full_scale)

    def convert_to_rgb(self) -> Image.Image:
        """Return the image as 8-bit RGB, without alpha. Raises `InputError` if its scale is ambiguous."""
        image = self.convert_to_8_bit()
        image.info.pop("transparency", None)
        return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Read the header of `path`. A decoding failure, in the block too, raises an `InputError` that names the file."""
    if (suffix := Path(path).suffix.lower()) in UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path} has the unsupported format {suffix[1:].upper()}. Convert it to PNG, or remove it.")
    limit_message = f"over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
    try:
        with Path(path).open("rb") as file:
            image = Image.open(file, formats=list_readable_formats())
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise InputError(f"{path} is {image.width} x {image.height}, {limit_message}")
            yield image
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is {limit_message}") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path} is unreadable: it is damaged, or in a format that Pillow cannot decode. Replace or remove it."
        ) from error
    except InputError, MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many exception types on damaged data
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} is truncated or unreadable ({cause}). Replace or remove it.") from error


def _get_orientation(image: ImageFile.ImageFile) -> int:
    if image.format == "PNG":
        image.load()  # the eXIf chunk may follow the pixel data
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # as in image viewers, malformed EXIF means no orientation
        return 1
    return int(orientation) if orientation in range(2, 9) else 1


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return `image` transposed as the EXIF `orientation` (1 to 8) prescribes, whatever its own metadata says."""
    if orientation == 1:
        return image
    oriented = image.copy()
    # Pillow would serialize the file's other EXIF tags again, and fail on a malformed one.
    oriented.info = {key: value for key, value in image.info.items() if key == "transparency"}
    oriented.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(oriented, in_place=True)
    oriented.format = image.format
    return oriented


def read_orientation(path: Path) -> int:
    """Return the file's EXIF orientation, from 1 to 8; 1 if it has none."""
    with _open_image(path) as image:
        return _get_orientation(image)


def read_pixel_count(path: Path) -> int:
    """Return width times height, from the file's header."""
    with _open_image(path) as image:
        return image.width * image.height


def read_image_shape(path: Path) -> tuple[int, int]:
    """Return the height and width of the image after its EXIF orientation."""
    with _open_image(path) as image:
        # Pillow applies a TIFF's orientation itself.
        is_transposed = image.format != "TIFF" and _get_orientation(image) in TRANSPOSING_ORIENTATIONS
        return image.size if is_transposed else (image.height, image.width)


def decode_image(path: Path) -> DecodedImage:
    """Decode the whole file.

    Raises:
        InputError: If it is unreadable, over the pixel limit, or has values outside 0..65535.
    """
    with _open_image(path) as file_image:
        file_image.verify()  # decoding alone skips a PNG's checksums
    with _open_image(path) as file_image:
        header_keys, has_low_bytes = set(file_image.info), bit_depth.is_16_bit_colour(file_image)
        ppm_offset = bit_depth.find_16_bit_ppm_offset(file_image)
        orientation = _get_orientation(file_image)
        file_image.load()
    pending_orientation = 1 if file_image.format == "TIFF" else orientation  # Pillow applies a TIFF's itself
    image = apply_orientation(file_image, pending_orientation)
    values = None
    if image.mode in bit_depth.HIGH_DEPTH_MODES:
        values = np.asarray(image)
        bit_depth.check_value_range(values, path)
    elif has_low_bytes:
        with _open_image(path) as second_pass:
            low_bytes = Image.fromarray(bit_depth.load_low_bytes(second_pass))
        values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(
            apply_orientation(low_bytes, pending_orientation)
        )
    elif ppm_offset is not None:
        shape = image.height, image.width, 3
        values = np.fromfile(path, ">u2", math.prod(shape), offset=ppm_offset).reshape(shape)
    is_trailing = file_image.format == "PNG" and orientation != 1 and set(file_image.info) != header_keys
    return DecodedImage(path, image, orientation, values, is_trailing)


def read_image(path: Path, size: ImageSize | None = None) -> NDArray[np.uint8]:
    """Return the (H, W, 3) RGB pixels, resized bilinearly to `size` if given.

    Raises:
        InputError: If the file is unreadable, over the pixel limit, or has an ambiguous scale.
    """
    image = decode_image(path).convert_to_rgb()
    return np.array(image if size is None else image.resize(get_shape(size)[::-1], Image.Resampling.BILINEAR))
