"""Cityscapes (Cordts et al., CVPR 2016), in the 19 classes of its benchmark."""

from dataclasses import replace
from pathlib import Path

from tta_bench.core.registry import register_dataset
from tta_bench.data.dataset import Dataset, Splits
from tta_bench.data.layouts import CITYSCAPES

# From helpers/labels.py of cityscapesScripts, in the order of the train ids.
LABEL_IDS = {
    "road": 7,
    "sidewalk": 8,
    "building": 11,
    "wall": 12,
    "fence": 13,
    "pole": 17,
    "traffic light": 19,
    "traffic sign": 20,
    "vegetation": 21,
    "terrain": 22,
    "sky": 23,
    "person": 24,
    "rider": 25,
    "car": 26,
    "truck": 27,
    "bus": 28,
    "train": 31,
    "motorcycle": 32,
    "bicycle": 33,
}
IGNORED_LABEL_IDS = tuple(label_id for label_id in range(34) if label_id not in LABEL_IDS.values())
IGNORED_TRAIN_ID = 255


def declare_cityscapes_task(dataset: Dataset) -> Dataset:
    """Return `dataset` with the 19 classes, as train ids or label ids according to the names of its masks."""
    masks = (sample.mask for samples in dataset.splits.values() for sample in samples)
    if all(mask.stem.endswith("_labelTrainIds") for mask in masks):
        return replace(dataset, classes=list(LABEL_IDS), ignore_index=IGNORED_TRAIN_ID)
    return replace(dataset, classes=list(LABEL_IDS), mask_values=[*LABEL_IDS.values()], ignore_index=IGNORED_LABEL_IDS)


def _create_dataset(splits: Splits) -> Dataset:
    official_counts = {"train": (2975,), "test": (500,)}
    return declare_cityscapes_task(Dataset("cityscapes", splits, official_counts, size=(512, 1024)))


@register_dataset("cityscapes")
def open_cityscapes_dataset(root: Path | None) -> Dataset:
    """Cityscapes: street scenes in 19 classes, 2,975 to train on and its 500 validation images to test."""
    return CITYSCAPES.open_dataset(root, _create_dataset, source="https://www.cityscapes-dataset.net")
