"""Generated street and garden scenes, which need no download."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import tomli_w
from filelock import FileLock
from PIL import Image

from tta_bench.core.files import get_cache_directory
from tta_bench.core.hashing import derive_seed
from tta_bench.core.registry import register_dataset
from tta_bench.data.dataset import Dataset
from tta_bench.data.dataset_file import FILE_NAME
from tta_bench.data.directories import folder_dataset
from tta_bench.datasets.demo_scenes import CLASSES, EVENING, MIDDAY, render_scene

VERSION = 2  # raise it when the pixels change
SPLITS = {"train": (160, MIDDAY), "val": (24, MIDDAY), "test": (32, EVENING)}


def _get_sample_paths(directory: Path, split: str, index: int) -> list[Path]:
    return [directory / split / kind / f"{split}-{index:03}.png" for kind in ("images", "masks")]


def _is_complete(directory: Path, *, has_classes: bool) -> bool:
    if has_classes and not (directory / FILE_NAME).is_file():
        return False
    expected = {
        path
        for split, (count, _) in SPLITS.items()
        for index in range(count)
        for path in _get_sample_paths(directory, split, index)
    }
    return set(directory.glob("*/*/[!.]*.png")) == expected and all(path.stat().st_size for path in expected)


def _generate_files(directory: Path, *, has_classes: bool) -> None:
    staging_directory = directory.with_suffix(".partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    for split, (count, lighting) in SPLITS.items():
        for index in range(count):
            scene = render_scene(np.random.default_rng(derive_seed("demo", split, index)), lighting)
            layers = scene.image, scene.class_map if has_classes else scene.shadow_mask
            for path, pixels in zip(_get_sample_paths(staging_directory, split, index), layers, strict=True):
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path, compress_level=1)
    if has_classes:
        (staging_directory / FILE_NAME).write_text(tomli_w.dumps({"classes": CLASSES}), encoding="utf-8")
    shutil.rmtree(directory, ignore_errors=True)
    staging_directory.rename(directory)


def _open_generated_dataset(name: str, *, has_classes: bool) -> Dataset:
    directory = get_cache_directory("datasets") / f"{name}-v{VERSION}"
    with FileLock(directory.with_suffix(".lock")):
        if not _is_complete(directory, has_classes=has_classes):
            _generate_files(directory, has_classes=has_classes)
    return replace(folder_dataset(directory), name=name, size=128)


@register_dataset("demo")
def create_demo_dataset(root: Path | None) -> Dataset:
    """Generated scenes: trained at midday, tested in the evening. Needs no download."""
    return replace(_open_generated_dataset("demo", has_classes=False), recipe={"epochs": 6})


@register_dataset("demo-classes")
def create_demo_classes_dataset(root: Path | None) -> Dataset:
    """The generated scenes in six classes: trained at midday, tested in the evening. Needs no download."""
    return replace(_open_generated_dataset("demo-classes", has_classes=True), recipe={"epochs": 5, "lr": 1e-3})
