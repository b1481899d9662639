"""ISTD (Wang et al., CVPR 2018)."""

from dataclasses import replace
from pathlib import Path

from tta_bench.core.registry import register_dataset
from tta_bench.data.dataset import Dataset, Splits
from tta_bench.data.layouts import ISTD


def _create_dataset(splits: Splits) -> Dataset:
    grouped_splits = {  # names are SCENE-N
        split: tuple(replace(sample, group=sample.name.split("-")[0]) for sample in samples)
        for split, samples in splits.items()
    }
    return Dataset(
        "istd",
        grouped_splits,
        official_counts={"train": (1330,), "test": (540,)},
        size=400,
        recipe={"epochs": 50, "lr": 2e-4, "batch_size": 4},
    )


@register_dataset("istd")
def open_istd_dataset(root: Path | None) -> Dataset:
    """ISTD: shadows cast on the ground, 1,330 to train on and 540 of 46 scenes to test."""
    return ISTD.open_dataset(root, _create_dataset, source="https://github.com/DeepInsight-PCALab/ST-CGAN")
