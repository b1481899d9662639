"""Which images `predict` reads, and the paths of the PNG files that are written for them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from tta_bench.core.errors import InputError
from tta_bench.core.outputs import check_replaceable, create_output_directory
from tta_bench.core.tasks import TaskSpec
from tta_bench.data.pairing import list_images
from tta_bench.data.paths import make_absolute
lazy from tta_bench.data.png import is_unedited_png, read_png_command

log = logging.getLogger("tta_bench")


def find_input_images(paths: Iterable[str | Path], output_directory: Path) -> dict[Path, Path]:
    """Map each image among `paths` to its path relative to the directory that was given, or to its file name.

    A directory is read with its subdirectories, without earlier predictions and a nested `output_directory`.

    Raises:
        InputError: A path is neither a file nor a directory that contains an image.
    """
    images: dict[Path, Path] = {}
    for path in (make_absolute(Path(path)) for path in paths):
        if path.is_file():
            images.setdefault(path, Path(path.name))
        elif path.is_dir() and (directory_images := _list_input_images(path, output_directory)):
            for image in directory_images:
                images.setdefault(image, image.relative_to(path))
        else:
            raise InputError(f"{path} is neither an image nor a directory that contains input images.")
    return images


def _list_input_images(directory: Path, output_directory: Path) -> list[Path]:
    images = [path for path in list_images(directory) if read_png_command(path) != "predict"]
    output_directory = output_directory.resolve()
    if directory.resolve() not in output_directory.parents:
        return images
    excluded_images = {path for path in images if path.parent.resolve().is_relative_to(output_directory)}
    if excluded_images:
        log.warning(f"Skipping {len(excluded_images)} image(s) in the output directory {output_directory}.")
    return [path for path in images if path not in excluded_images]


def create_output_names(images: Sequence[Path]) -> list[str]:
    """Return each image's stem, with its extension, directory or index added where stems collide, ignoring case."""
    names = [path.stem for path in images]
    with_extension = [f"{path.stem}_{path.suffix[1:]}" for path in images]
    with_directory = [f"{path.parent.name}_{name}" for path, name in zip(images, with_extension, strict=True)]
    for longer_names in (with_extension, with_directory):
        counts = Counter(name.casefold() for name in names)
        names = [new if counts[old.casefold()] > 1 else old for old, new in zip(names, longer_names, strict=True)]
    used_names: set[str] = set()
    for index in range(len(names)):
        while names[index].casefold() in used_names:
            names[index] = f"{names[index]}_{index + 1}"
        used_names.add(names[index].casefold())
    return names


def list_probability_kinds(task: TaskSpec) -> list[str]:
    """Return the kind of output, which is also its subdirectory, of each logit channel's probability map."""
    if task.is_binary:
        return ["probabilities"]
    return [f"probabilities/class-{index}" for index in range(task.class_count)]  # a class name may be any text


def assign_output_paths(images: Mapping[Path, Path], directories: Mapping[str, Path]) -> dict[Path, dict[str, Path]]:
    """Give each image one PNG path per kind of output, in a subdirectory that mirrors the image's.

    Args:
        images: The result of `find_input_images`.
        directories: The directory of each kind of output.
    """
    groups: dict[str, list[Path]] = defaultdict(list)
    for image, relative_path in images.items():
        groups[str(relative_path.parent).casefold()].append(image)
    names = {
        image: name for group in groups.values() for image, name in zip(group, create_output_names(group), strict=True)
    }
    return {
        image: {kind: directory / path.parent / f"{names[image]}.png" for kind, directory in directories.items()}
        for image, path in images.items()
    }


def prepare_png_outputs(paths: Collection[Path], input_paths: Iterable[Path], command: str, *, force: bool) -> None:
    """Check that `command` may write `paths`, and create their directories.

    Raises:
        InputError: A path is listed twice, is one of `input_paths` (even with `force`), holds anything but an unedited
            output of `command` (without `force`), or is not writable.
    """
    resolved_inputs = {path.resolve() for path in input_paths}
    counts = Counter(str(path).casefold() for path in paths)
    for path in paths:
        if counts[str(path).casefold()] > 1:
            raise InputError(f"Two outputs would be written to {path}. Rename the input subdirectory of that name.")
        if path.resolve() in resolved_inputs:
            raise InputError(f"{path} would be overwritten, and it is an input. Choose another --out.")
        check_replaceable(path, partial(is_unedited_png, command=command), force=force)
    for directory in sorted({path.parent for path in paths}):
        create_output_directory(directory)
