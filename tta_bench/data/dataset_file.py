"""Read the optional dataset.toml of a dataset directory."""

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from tta_bench.core.errors import InputError
from tta_bench.data.dataset import SPLIT_NAMES, Dataset, MaskOrientation
from tta_bench.data.paths import find_optional_file
from tta_bench.data.task_declaration import TASK_KEYS

FILE_NAME = "dataset.toml"


class _DatasetFile(msgspec.Struct, forbid_unknown_fields=True):
    # `Dataset` validates the task.
    classes: object = None
    mask_values: object = None
    ignore_index: object = None
    metric: object = None
    mask_orientation: MaskOrientation | None = None
    allow_near_duplicates: bool = False


def _read_fields(path: Path) -> dict[str, Any]:
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        msgspec.convert(fields, _DatasetFile)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise InputError(
            f"{path} is invalid: {error}. Expected UTF-8 TOML with any of {', '.join(TASK_KEYS)}, "
            'mask_orientation ("displayed" or "stored") and allow_near_duplicates (true or false).'
        ) from error
    return fields


def apply_dataset_file(dataset: Dataset, path: Path) -> Dataset:
    """Return `dataset` with the fields that the file `path` sets. Setting `classes` replaces the whole task.

    Raises:
        InputError: If the file is not valid TOML, or has an unknown key or an invalid value.
    """
    fields = _read_fields(path)
    if "classes" in fields:  # a user's own data in a published layout is not that dataset
        fields = dict.fromkeys(TASK_KEYS) | {"official_counts": {}, "train_on": None} | fields
    try:
        return replace(dataset, **fields)
    except InputError as error:
        raise InputError(f"{path} is invalid: {error.__cause__ or error}") from error


def apply_directory_settings(dataset: Dataset, directory: Path) -> Dataset:
    """Return `dataset` with the dataset.toml in `directory` applied, if there is one. Raises `InputError`."""
    path = find_optional_file(directory, FILE_NAME)
    return apply_dataset_file(dataset, path) if path else dataset


def find_split_settings(directory: Path) -> list[Path]:
    """Return the dataset.toml files that apply to a directory of images/ and masks/, the most specific last.

    A directory named train, val or test is a split of its parent, whose file applies too.

    Raises:
        InputError: If it has another name and no file of its own, and its parent declares a task.
    """
    own_path = find_optional_file(directory, FILE_NAME)
    own_paths = [own_path] if own_path else []
    for candidate in (directory.resolve(), directory):
        if (parent_path := find_optional_file(candidate.parent, FILE_NAME)) is None:
            continue
        if candidate.name.lower() in SPLIT_NAMES:
            return [parent_path, *own_paths]
        if not own_path and _read_fields(parent_path).keys() & TASK_KEYS:
            raise InputError(
                f"{parent_path} declares a task, but {directory} is not its train, val or test split. Copy the file "
                f"into {directory}, or put an empty {FILE_NAME} there for the default task."
            )
    return own_paths
