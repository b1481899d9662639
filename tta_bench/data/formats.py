"""The file formats and suffixes that count as images. Pillow's registry is the source of both."""

from functools import cache
from pathlib import Path

lazy from PIL import Image

# Pillow registers these, but they hold documents, video or arrays.
_NON_IMAGE_FORMATS = frozenset({"PDF", "MPEG", "HDF5", "GRIB", "BUFR"})
# Pillow needs an external program to render these.
_VECTOR_FORMATS = frozenset({"EPS", "WMF"})
# Formats with a signature that no text or metadata file has by chance.
_SIGNATURE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF")

JPEG_FORMATS = ("JPEG", "MPO")
LOSSY_FORMATS = (*JPEG_FORMATS, "WEBP", "AVIF")  # WebP also has a lossless mode

# Refused by suffix: Pillow would open some camera raw files as TIFF, and return their embedded preview.
UNSUPPORTED_SUFFIXES = frozenset(
    {".heic", ".heif", ".hif", ".jxl", ".jxr", ".exr", ".hdr", ".pam", ".dcm", ".svg", ".eps", ".ps", ".wmf", ".emf"}
    | {".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef"}
)


@cache
def list_readable_formats() -> tuple[str, ...]:
    """Return the names of the raster formats that Pillow can open, in the order in which it tries them."""
    Image.init()
    return tuple(name for name in Image.ID if name not in _NON_IMAGE_FORMATS | _VECTOR_FORMATS)


@cache
def get_image_suffixes() -> frozenset[str]:
    """Return the lowercase suffixes of image files, with those of unsupported formats."""
    registered = Image.registered_extensions()
    return UNSUPPORTED_SUFFIXES | {suffix for suffix, name in registered.items() if name not in _NON_IMAGE_FORMATS}


def is_lossy(file_format: str | None, path: Path) -> bool:
    """Return whether the file `path`, whose Pillow format is `file_format`, is in one of LOSSY_FORMATS' lossy modes."""
    if file_format == "WEBP":  # Pillow does not report which kind of WebP it read
        return b"VP8L" not in Path(path).read_bytes()
    return file_format in LOSSY_FORMATS


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image suffix, or else is a visible file that Pillow identifies as an image."""
    if path.name.startswith("._") or (path.exists() and not path.is_file()):
        return False
    if path.suffix.lower() in get_image_suffixes():
        return True  # also for a broken link, which is then reported as unreadable
    if path.name.startswith("."):
        return False
    try:
        Image.open(path, formats=_SIGNATURE_FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except OSError, ValueError:
        return False
    return True
