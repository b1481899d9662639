"""Decode every file once before any long computation, and cache the valid ones by content digest."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

import PIL
from PIL import Image

from tta_bench.core.errors import InputError
from tta_bench.core.files import get_cache_directory, write_atomically
from tta_bench.core.hashing import compute_digest, compute_file_digest
from tta_bench.core.limits import MAX_IMAGE_PIXELS
from tta_bench.core.tasks import TaskSpec
from tta_bench.data.aspect_ratios import ASPECT_TOLERANCE, format_shape, is_rotated, is_same_aspect_ratio
from tta_bench.data.dataset import Sample
from tta_bench.data.error_lists import format_names, raise_input_errors
from tta_bench.data.images import TRANSPOSING_ORIENTATIONS, decode_image, read_pixel_count
from tta_bench.data.masks import convert_mask
from tta_bench.data.perceptual_hash import compute_perceptual_hash

# Raise it when any file would be read or validated differently. For results, see `DecodedImage.reader_revision`.
CACHE_REVISION = 4

_LARGE_PIXEL_COUNT = 4_000_000  # larger files are decoded one at a time, to bound memory
_large_file_lock = threading.Lock()

_ORIENTATION_ADVICE = (
    'Set mask_orientation = "displayed" if the masks match the images as a viewer shows them, or "stored" if they '
    "match the pixels before the EXIF orientation: in dataset.toml in the dataset's directory, or as an argument "
    "of Dataset."
)


@dataclass(frozen=True)
class ValidatedSample:
    """A sample whose files decode, with their hashes."""

    sample: Sample
    image_digest: str  # of the file's bytes
    mask_digest: str
    pixels_digest: str  # of the decoded image, which a lossless copy shares
    perceptual_hash: str
    reader_revision: int


@dataclass(frozen=True)
class _FileInfo:
    content_digest: str
    height: int
    width: int
    orientation: int
    reader_revision: int
    pixels_digest: str = ""
    perceptual_hash: str = ""


type _Inspector = Callable[[Path, str], _FileInfo]


def _get_reading_rules(task: TaskSpec) -> list[object]:
    """Return what decides the meaning of a mask's pixels; nothing for the default task."""
    if not task.has_class_maps:
        return [] if task.is_shadow_detection else [task.classes]
    return [task.classes, task.class_values, sorted(task.ignored_values)]


def _compute_pixels_digest(image: Image.Image) -> str:
    digest = hashlib.sha256(str(image.size).encode())
    for top in range(0, image.height, 256):
        digest.update(image.crop((0, top, image.width, min(top + 256, image.height))).tobytes())
    return digest.hexdigest()


def _inspect_image(path: Path, content_digest: str) -> _FileInfo:
    decoded = decode_image(path)
    image = decoded.convert_to_rgb()
    hashes = _compute_pixels_digest(image), compute_perceptual_hash(image)
    return _FileInfo(content_digest, image.height, image.width, decoded.orientation, decoded.reader_revision, *hashes)


def _inspect_mask(task: TaskSpec, path: Path, content_digest: str) -> _FileInfo:
    decoded = decode_image(path)
    height, width = convert_mask(decoded, task).shape
    return _FileInfo(content_digest, height, width, decoded.orientation, decoded.reader_revision)


def _load_file_info(path: Path, task: TaskSpec | None, cache_directory: Path) -> _FileInfo:
    try:
        content_digest = compute_file_digest(path)
    except OSError as error:
        raise InputError(f"{path} is unreadable ({error.strerror}). Replace or remove it.") from error
    inspect: _Inspector = _inspect_image if task is None else partial(_inspect_mask, task)
    rules = None if task is None else _get_reading_rules(task)
    key = compute_digest(
        content_digest, Path(path).suffix.lower(), rules, CACHE_REVISION, PIL.__version__, MAX_IMAGE_PIXELS
    )
    entry = cache_directory / key[:2] / key[2:]
    with suppress(OSError, ValueError, TypeError):
        fields, checksum = json.loads(entry.read_bytes())
        if checksum == compute_digest(key, fields):
            return _FileInfo(*fields)
    with _large_file_lock if read_pixel_count(path) > _LARGE_PIXEL_COUNT else nullcontext():
        info = inspect(path, content_digest)
    with suppress(OSError, InputError):  # without the entry the file is only decoded again
        write_atomically(entry, json.dumps([astuple(info), compute_digest(key, astuple(info))]), durable=False)
    return info


def _inspect_files(paths: Iterable[Path], task: TaskSpec | None, errors: list[str]) -> dict[Path, _FileInfo]:
    """Inspect images, or the masks of `task`. Return the valid files, and append to `errors` for the others."""
    cache_directory = get_cache_directory("checked")
    pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1))
    infos = {}
    try:
        futures = {path: pool.submit(_load_file_info, path, task, cache_directory) for path in dict.fromkeys(paths)}
        for path, future in futures.items():
            try:
                infos[path] = future.result()
            except InputError as error:
                errors.append(str(error))
                error.__traceback__ = error.__cause__ = error.__context__ = None  # their frames hold the pixels
    finally:
        pool.shutdown(cancel_futures=True)
    return infos


def _is_orientation_ambiguous(sample: Sample, image: _FileInfo, mask: _FileInfo) -> bool:
    """Return whether the mask's shape fits the image both before and after the image's EXIF orientation."""
    if sample.mask_orientation or image.orientation == 1 or mask.orientation != 1:
        return False
    if image.orientation not in TRANSPOSING_ORIENTATIONS:
        return True
    image_shape, mask_shape = (image.height, image.width), (mask.height, mask.width)
    # Either direction, since the tolerance is not symmetric.
    return all(
        is_same_aspect_ratio(mask_shape, shape) or is_same_aspect_ratio(shape, mask_shape)
        for shape in (image_shape, image_shape[::-1])
    )


def _find_shape_error(sample: Sample, image: _FileInfo, mask: _FileInfo) -> str | None:
    image_shape, mask_shape = (image.height, image.width), (mask.height, mask.width)
    may_be_stored = image.orientation in TRANSPOSING_ORIENTATIONS and mask.orientation == 1
    if may_be_stored and sample.mask_orientation == "stored":
        image_shape = image.width, image.height
    if is_rotated(mask_shape, image_shape):
        advice = _ORIENTATION_ADVICE if may_be_stored else "Rotate it to match the image after its EXIF orientation."
        cause = f"their aspect ratios differ, as if the mask were rotated by 90 degrees. {advice}"
    elif not is_same_aspect_ratio(mask_shape, image_shape):
        cause = f"their aspect ratios differ by more than {ASPECT_TOLERANCE:.0%}. Export the mask at the image's shape."
    else:
        return None
    return (
        f"{sample.mask} is {format_shape(mask_shape)} and its image {sample.image.name} is "
        f"{format_shape(image_shape)}: {cause}"
    )


def validate_samples(samples: Sequence[Sample]) -> tuple[ValidatedSample, ...]:
    """Return the samples with their hashes. Raises one `InputError` that names every invalid file."""
    errors: list[str] = []
    images = _inspect_files((sample.image for sample in samples), None, errors)
    masks = {
        task: _inspect_files((sample.mask for sample in samples if sample.task == task), task, errors)
        for task in dict.fromkeys(sample.task for sample in samples)
    }
    validated_samples, ambiguous_images = [], []
    for sample in samples:
        if not ((image := images.get(sample.image)) and (mask := masks[sample.task].get(sample.mask))):
            continue
        if _is_orientation_ambiguous(sample, image, mask):
            ambiguous_images.append(f"{sample.image} (orientation {image.orientation})")
        elif error := _find_shape_error(sample, image, mask):
            errors.append(error)
        hashes = image.content_digest, mask.content_digest, image.pixels_digest, image.perceptual_hash
        validated_samples.append(ValidatedSample(sample, *hashes, max(image.reader_revision, mask.reader_revision)))
    if ambiguous_images:
        errors.append(
            f"{len(ambiguous_images)} image(s) have an EXIF orientation and their masks have none, so the alignment "
            f"is ambiguous: {format_names(ambiguous_images)}. {_ORIENTATION_ADVICE}"
        )
    raise_input_errors(errors)
    return tuple(validated_samples)


def validate_images(paths: Iterable[Path]) -> None:
    """Decode images that have no masks. Raises one `InputError` that names every invalid file."""
    errors: list[str] = []
    _inspect_files(paths, None, errors)
    raise_input_errors(errors)


def compute_data_digest(samples: Sequence[ValidatedSample]) -> str:
    """Return a digest of the ordered names, groups, contents and mask reading rules. Paths do not enter it."""
    rows = []
    for validated in samples:
        sample = validated.sample
        row = [
            sample.name,
            sample.group,
            validated.image_digest,
            validated.mask_digest,
            *_get_reading_rules(sample.task),
        ]
        rows.append([*row, sample.mask_orientation] if sample.mask_orientation else row)
    return compute_digest(max((validated.reader_revision for validated in samples), default=1), rows)


def verify_unchanged(samples: Iterable[ValidatedSample]) -> None:
    """Raise `InputError` if a file changed after validation, so that no result is stored under a stale digest."""
    for validated in samples:
        sample = validated.sample
        digests = compute_file_digest(sample.image), compute_file_digest(sample.mask)
        if digests != (validated.image_digest, validated.mask_digest):
            raise InputError(f"{sample.image} or its mask changed while it was in use. Run the command again.")
