"""CamVid (Brostow et al., 2009), in the 11 classes and the layout of SegNet."""

from dataclasses import replace
from pathlib import Path

from tta_bench.core.registry import register_dataset
from tta_bench.data.dataset import Dataset, Splits
from tta_bench.data.layouts import CAMVID

CLASSES = ("sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian", "bicyclist")
FRAMES_PER_GROUP = 3  # consecutive video frames are not independent, and whole videos would be too few groups


def _create_dataset(splits: Splits) -> Dataset:
    grouped_splits = {
        split: tuple(
            replace(sample, group=f"{split}-{index // FRAMES_PER_GROUP}") for index, sample in enumerate(samples)
        )
        for split, samples in splits.items()
    }
    return Dataset(
        "camvid",
        grouped_splits,
        official_counts={"train": (367,), "val": (101,), "test": (233,)},
        size=(360, 480),
        classes=CLASSES,
        ignore_index=len(CLASSES),
    )


@register_dataset("camvid")
def open_camvid_dataset(root: Path | None) -> Dataset:
    """CamVid: driving videos in 11 classes, 367 frames to train on and 233 to test."""
    return CAMVID.open_dataset(root, _create_dataset, source="https://github.com/alexgkendall/SegNet-Tutorial")
