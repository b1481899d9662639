"""Open a directory in any known layout as a dataset."""

from dataclasses import replace
from functools import reduce
from pathlib import Path

from tta_bench.core.errors import InputError
from tta_bench.core.registry import DATASETS
from tta_bench.data.dataset import Dataset
from tta_bench.data.groups import assign_groups
from tta_bench.data.layouts import GENERIC_LAYOUTS, PUBLISHED_LAYOUTS, TEST_ONLY, Layout
from tta_bench.data.paths import find_optional_file, make_absolute
lazy from tta_bench.data.dataset_file import apply_dataset_file, apply_directory_settings, find_split_settings

_NON_TEST_SPLIT_NAMES = ("train", "training", "val", "valid", "validation")


def _detect_layout(path: Path) -> Layout:
    layouts = [layout for layout in GENERIC_LAYOUTS if layout.find_directory(path)]
    layouts = layouts or [layout for layout in PUBLISHED_LAYOUTS if layout.find_directory(path)]
    if not layouts:
        published_names = ", ".join(layout.dataset for layout in PUBLISHED_LAYOUTS)
        raise InputError(
            f"{path} is not in a known layout. Expected images/ and masks/, either directly in it or in any of "
            f"train/, val/ and test/, or the layout of {published_names} as distributed."
        )
    if len(layouts) > 1:
        descriptions = " and ".join(f"({layout})" for layout in layouts)
        raise InputError(f"{path} holds several layouts: {descriptions}. Give a directory that holds just one.")
    return layouts[0]


def _check_no_nested_splits(dataset: Dataset, path: Path) -> None:
    """Refuse images/train/ and the like, which would be scored as part of the test split."""
    for sample in dataset.splits["test"]:
        subdirectory, separator, _ = sample.name.partition("/")
        if separator and subdirectory.lower() in _NON_TEST_SPLIT_NAMES:
            raise InputError(
                f"{path} holds images/{subdirectory}/, but everything under images/ is scored as the test split. "
                "Expected train/images/, val/images/ and test/images/, each beside its masks/."
            )


def _check_no_split_settings(dataset: Dataset, path: Path) -> None:
    """Refuse a dataset.toml inside a split that contradicts the dataset's settings, since it would be ignored."""
    for directory in (path / split for split in dataset.splits):
        if apply_directory_settings(dataset, directory) != dataset:
            raise InputError(f"The dataset.toml in {directory} would apply to one split only. Move it to {path}.")


def folder_dataset(path: Path) -> Dataset:
    """Return the dataset in the directory `path`, named after it, with its groups.csv and dataset.toml applied.

    A directory in a published layout gets that dataset's defaults, and a split gets its parent's dataset.toml.

    Raises:
        InputError: If the layout is unknown, files are unpaired, or one of the two optional files is invalid.
    """
    path = make_absolute(path)
    if not path.is_dir():
        raise InputError(
            f"There is no directory {path}. A dataset is a directory of images and masks; unpack an archive."
        )
    layout = _detect_layout(path)
    dataset = DATASETS.get(layout.dataset)(path) if layout.dataset else Dataset(path.name, layout.read_splits(path))
    if layout is TEST_ONLY:
        _check_no_nested_splits(dataset, path)
        dataset = reduce(apply_dataset_file, find_split_settings(path), dataset)
    else:
        dataset = apply_directory_settings(dataset, path)
        _check_no_split_settings(dataset, path)
    splits = dataset.splits
    if groups_path := find_optional_file(path, "groups.csv"):
        splits = assign_groups(splits, groups_path)
    return replace(dataset, name=path.name, splits=splits)
