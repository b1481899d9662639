"""SBU (Vicente et al., ECCV 2016)."""

from pathlib import Path

from tta_bench.core.registry import register_dataset
from tta_bench.data.dataset import Dataset, Splits
from tta_bench.data.layouts import SBU

SOURCE = "https://www3.cs.stonybrook.edu/~cvl/projects/shadow_noisy_label/index.html"


def _create_dataset(splits: Splits) -> Dataset:
    return Dataset(
        "sbu",
        splits,
        official_counts={"train": (4085, 4089), "test": (638,)},
        size=400,
        recipe={"epochs": 20, "lr": 5e-5, "batch_size": 4},
    )


@register_dataset("sbu")
def open_sbu_dataset(root: Path | None) -> Dataset:
    """SBU: varied outdoor photographs, 4,089 to train on and 638 to test."""
    return SBU.open_dataset(root, _create_dataset, source=SOURCE)
