"""UCF (Zhu et al., CVPR 2010)."""

from pathlib import Path

from tta_bench.core.registry import register_dataset
from tta_bench.data.dataset import Dataset, Splits
from tta_bench.data.layouts import UCF

SOURCE = (
    "its authors at the University of Central Florida (Zhu, Samuel, Masood and Tappen, "
    "'Learning to Recognize Shadows in Monochromatic Natural Images', CVPR 2010)"
)


def _create_dataset(splits: Splits) -> Dataset:
    return Dataset("ucf", splits, official_counts={"test": (110,)}, train_on="sbu", size=400)


@register_dataset("ucf")
def open_ucf_dataset(root: Path | None) -> Dataset:
    """UCF: 110 test photographs, for models trained on SBU."""
    return UCF.open_dataset(root, _create_dataset, source=SOURCE)
