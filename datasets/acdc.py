"""ACDC, the Adverse Conditions Dataset with Correspondences (Sakaridis et al., ICCV 2021)."""

from dataclasses import replace
from pathlib import Path

from tta_bench.core.registry import register_dataset
from tta_bench.data.dataset import Dataset, Splits
from tta_bench.data.layouts import ACDC
from tta_bench.datasets.cityscapes import declare_cityscapes_task

TRAIN_COUNT = 400  # of each condition
TEST_COUNTS = {"fog": 100, "night": 106, "rain": 100, "snow": 100}


def _open_conditions(root: Path | None, name: str, conditions: tuple[str, ...], train_on: str | None) -> Dataset:
    def create_dataset(splits: Splits) -> Dataset:
        counts = {"train": (TRAIN_COUNT * len(conditions),), "test": (sum(TEST_COUNTS[key] for key in conditions),)}
        return declare_cityscapes_task(Dataset(name, splits, counts, train_on, size=(540, 960)))

    return replace(ACDC, subsets=conditions).open_dataset(root, create_dataset, source="https://acdc.vision.ee.ethz.ch")


@register_dataset("acdc")
def open_acdc_dataset(root: Path | None) -> Dataset:
    """ACDC: Cityscapes' classes in fog, night, rain and snow, 1,600 to train on and 406 validation images to test."""
    return _open_conditions(root, "acdc", ACDC.subsets, train_on=None)


@register_dataset("acdc-fog")
def open_acdc_fog_dataset(root: Path | None) -> Dataset:
    """ACDC's 100 validation images in fog, for models trained on Cityscapes."""
    return _open_conditions(root, "acdc-fog", ("fog",), train_on="cityscapes")


@register_dataset("acdc-night")
def open_acdc_night_dataset(root: Path | None) -> Dataset:
    """ACDC's 106 validation images at night, for models trained on Cityscapes."""
    return _open_conditions(root, "acdc-night", ("night",), train_on="cityscapes")


@register_dataset("acdc-rain")
def open_acdc_rain_dataset(root: Path | None) -> Dataset:
    """ACDC's 100 validation images in rain, for models trained on Cityscapes."""
    return _open_conditions(root, "acdc-rain", ("rain",), train_on="cityscapes")


@register_dataset("acdc-snow")
def open_acdc_snow_dataset(root: Path | None) -> Dataset:
    """ACDC's 100 validation images in snow, for models trained on Cityscapes."""
    return _open_conditions(root, "acdc-snow", ("snow",), train_on="cityscapes")
