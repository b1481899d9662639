"""List the images under a directory, and pair two directories by relative path."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from tta_bench.core.errors import InputError
from tta_bench.data.affixes import match_affixed_names
from tta_bench.data.dataset import Sample
from tta_bench.data.error_lists import format_names, raise_input_errors
from tta_bench.data.formats import is_image_file
from tta_bench.data.paths import make_absolute, normalize_unicode

logger = logging.getLogger("tta_bench")

_METADATA_DIRECTORIES = ("__MACOSX", "@eaDir")  # macOS archives and Synology thumbnails


def _walk_images(directory: Path, excluded: frozenset[Path]) -> Iterator[Path]:
    """Yield the images under `directory`. `excluded` gains each ancestor, which ends cycles of symbolic links."""
    excluded |= {directory.resolve()}
    try:
        paths = list(directory.iterdir())
    except OSError as error:
        raise InputError(f"The directory {directory} cannot be read: {error.strerror}. Check the path.") from error
    for path in paths:
        if not path.is_dir():
            if is_image_file(path):
                yield path
        elif path.name.startswith(".") or path.name in _METADATA_DIRECTORIES:
            if any(map(is_image_file, path.rglob("*"))):
                logger.warning("Skipping the images in the hidden directory %s.", path)
        elif path.resolve() not in excluded:
            yield from _walk_images(path, excluded)


def _get_relative_name(path: Path, directory: Path) -> str:
    return normalize_unicode(path.relative_to(directory).as_posix())


def list_images(directory: Path, exclude: Collection[Path] = ()) -> list[Path]:
    """Return the absolute paths of the images in `directory` and its subdirectories, sorted by relative path.

    Args:
        directory: The directory to search. Hidden subdirectories are skipped with a warning.
        exclude: Subdirectories to skip.

    Raises:
        InputError: If a directory cannot be read.
    """
    directory = make_absolute(directory)
    paths = _walk_images(directory, frozenset(make_absolute(path).resolve() for path in exclude))
    return sorted(paths, key=lambda path: _get_relative_name(path, directory))


def _index_by_sample_name(directory: Path, exclude: Collection[Path], stem_suffix: str = "") -> dict[str, list[Path]]:
    files = defaultdict(list)
    for path in list_images(directory, exclude):
        if path.stem.endswith(stem_suffix):
            files[_get_relative_name(path.with_suffix(""), directory)].append(path)
    if not files:
        pattern = f" named *{stem_suffix}" if stem_suffix else ""
        raise InputError(f"{directory} is empty: it holds no image files{pattern}, in subdirectories either.")
    return files


def _match_names(images: Collection[str], masks: Collection[str], suffixes: tuple[str, str] | None) -> dict[str, str]:
    """Return the mask's name for each image that has one."""
    if suffixes:
        candidates = {
            name: name.removesuffix(suffixes[0]) + suffixes[1] for name in images if name.endswith(suffixes[0])
        }
        return {name: mask for name, mask in candidates.items() if mask in masks}
    return {name: name for name in images if name in masks} or match_affixed_names(images, masks)


def pair_folders(
    images: Path,
    masks: Path,
    *,
    kind: str = "image",
    exclude: Collection[Path] = (),
    stem_suffixes: tuple[str, str] | None = None,
) -> tuple[Sample, ...]:
    """Return one sample for each image, whose relative path without the extension is its name and group.

    Files pair by that name or, if no two do, by one constant prefix or suffix on each side.

    Args:
        images: The directory of images. Subdirectories are included.
        masks: The directory of masks, with the same subdirectories.
        kind: What error messages call the files in `images`.
        exclude: Subdirectories to skip.
        stem_suffixes: How the stems of images and of masks end, if known. Other files in `masks` are skipped.

    Raises:
        InputError: If a directory holds no images, a file has no counterpart, or two differ only in their extension.
    """
    images, masks = make_absolute(images), make_absolute(masks)
    exclude = (*exclude, images, masks)  # one of the two may be inside the other
    image_files = _index_by_sample_name(images, exclude)
    mask_files = _index_by_sample_name(masks, exclude, stem_suffixes[1] if stem_suffixes else "")
    errors = [
        f"{format_names([path.name for path in paths])} in {paths[0].parent} have the same stem. Keep one of them."
        for paths in (*image_files.values(), *mask_files.values())
        if len(paths) > 1
    ]
    mask_names = _match_names(image_files, mask_files, stem_suffixes)
    for files, directory, paired_names, other_directory, other_kind in (
        (image_files, images, set(mask_names), masks, "mask"),
        (mask_files, masks, set(mask_names.values()), images, kind),
    ):
        unpaired = [_get_relative_name(files[name][0], directory) for name in files if name not in paired_names]
        if unpaired:
            errors.append(
                f"There is no {other_kind} in {other_directory} for {format_names(unpaired)} in {directory}. "
                "Files pair by their relative paths without the extension, apart from one prefix or suffix that all "
                "files of a side share: add, rename or remove them."
            )
    raise_input_errors(errors)
    return tuple(Sample(name, paths[0], mask_files[mask_names[name]][0], name) for name, paths in image_files.items())
