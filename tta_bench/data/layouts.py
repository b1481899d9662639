"""The image and mask directories of each known dataset layout."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tta_bench.core.errors import InputError
from tta_bench.data.dataset import SPLIT_NAMES, Dataset, Sample, Splits
from tta_bench.data.pairing import pair_folders
lazy from tta_bench.data.dataset_file import apply_directory_settings


def _join_ignoring_case(directory: Path, relative_path: str) -> Path:
    """Return `directory / relative_path`, with each part in the case that it has on disk."""
    for part in Path(relative_path).parts:
        exact_path = directory / part
        candidates = sorted(directory.iterdir()) if directory.is_dir() and not exact_path.exists() else []
        directory = next((path for path in candidates if path.name.lower() == part.lower()), exact_path)
    return directory


@dataclass(frozen=True)
class Layout:
    """A directory structure.

    Attributes:
        splits: The relative image directory and mask directory of each split. `{}` stands for a subset.
        archive: The directory that the authors' archive unpacks to.
        dataset: The registered dataset that is distributed in this layout.
        subsets: The parts that each split consists of. With several, a sample's name starts with its subset.
        stem_suffixes: The alternatives for that argument of `pair_folders`. The first that any mask has is used.
    """

    splits: Mapping[str, tuple[str, str]]
    archive: str = ""
    dataset: str = ""
    subsets: tuple[str, ...] = ("",)
    stem_suffixes: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return ", ".join(f"{Path(self.archive, name)}/" for split in self.splits for name in self._list_names(split))

    def _list_names(self, split: str) -> list[str]:
        return [name.format(subset) for subset in self.subsets for name in self.splits[split]]

    def _is_in_directory(self, directory: Path) -> bool:
        # A directory called train, val or test occurs in most layouts, so it identifies none.
        names = (name for split in self.splits for name in self._list_names(split) if name not in SPLIT_NAMES)
        return any(_join_ignoring_case(directory, name).is_dir() for name in names)

    def find_directory(self, root: Path) -> Path | None:
        """Return the directory in this layout: `root`, or one that unpacking the archive there would create."""
        names = (self.archive, self.dataset, Path(self.dataset, self.archive), Path(self.archive, self.archive), "")
        candidates = (_join_ignoring_case(root, str(name)) for name in names)
        return next(filter(self._is_in_directory, candidates), None)

    def _read_samples(self, directory: Path, split: str, stem_suffixes: tuple[str, str] | None) -> Iterator[Sample]:
        for subset in self.subsets:
            images, masks = (_join_ignoring_case(directory, name.format(subset)) for name in self.splits[split])
            for path in (images, masks):
                if not path.is_dir():
                    raise InputError(f"There is no directory {path}. The {split} split needs both images and masks.")
            for sample in pair_folders(images, masks, stem_suffixes=stem_suffixes):
                name = f"{subset}/{sample.name}" if len(self.subsets) > 1 else sample.name
                yield replace(sample, name=name, group=name)

    def read_splits(self, directory: Path) -> Splits:
        """Return the splits in `directory`. Raises `InputError` for unpaired files."""
        paths = {
            split: [_join_ignoring_case(directory, name) for name in self._list_names(split)] for split in self.splits
        }
        mask_directories = [path for split_paths in paths.values() for path in split_paths[1::2]]
        present_suffixes = (
            suffixes
            for suffixes in self.stem_suffixes
            if any(any(path.rglob(f"*{suffixes[1]}.*")) for path in mask_directories)
        )
        stem_suffixes = next(present_suffixes, self.stem_suffixes[0] if self.stem_suffixes else None)
        return {
            split: tuple(self._read_samples(directory, split, stem_suffixes))
            for split in self.splits
            if any(path.is_dir() for path in paths[split])
        }

    def open_dataset(self, root: Path | None, create_dataset: Callable[[Splits], Dataset], *, source: str) -> Dataset:
        """Return `create_dataset` of the splits under the data root, with the directory's dataset.toml applied.

        Raises:
            InputError: If files are unpaired, or the dataset is missing. The message then names `source`.
        """
        if root is not None and (directory := self.find_directory(root)):
            return apply_directory_settings(create_dataset(self.read_splits(directory)), directory)
        cause = "needs a data root" if root is None else f"is not in {root}"
        raise InputError(
            f"The dataset '{self.dataset}' {cause}. Get it from {source} and unpack it in the directory "
            f"that --data-root or TTA_BENCH_DATA names. Expected there: {self}."
        )


SPLIT_DIRECTORIES = Layout({split: (f"{split}/images", f"{split}/masks") for split in SPLIT_NAMES})
TEST_ONLY = Layout({"test": ("images", "masks")})
SBU = Layout(
    {
        "train": ("SBUTrain4KRecoveredSmall/ShadowImages", "SBUTrain4KRecoveredSmall/ShadowMasks"),
        "test": ("SBU-Test/ShadowImages", "SBU-Test/ShadowMasks"),
    },
    archive="SBU-shadow",
    dataset="sbu",
)
ISTD = Layout(
    {split: (f"{split}/{split}_A", f"{split}/{split}_B") for split in ("train", "test")},
    archive="ISTD_Dataset",
    dataset="istd",
)
UCF = Layout({"test": ("InputImages", "GroundTruth")}, archive="UCF", dataset="ucf")
CAMVID = Layout({split: (split, f"{split}annot") for split in SPLIT_NAMES}, archive="CamVid", dataset="camvid")

# The labels of these two official test splits are withheld, so the official validation split is the one to score.
_OFFICIAL_SPLITS = {"train": "train", "test": "val"}
CITYSCAPES = Layout(
    {split: (f"leftImg8bit/{name}", f"gtFine/{name}") for split, name in _OFFICIAL_SPLITS.items()},
    archive="cityscapes",
    dataset="cityscapes",
    stem_suffixes=(("_leftImg8bit", "_gtFine_labelIds"), ("_leftImg8bit", "_gtFine_labelTrainIds")),
)
ACDC = Layout(
    {split: (f"rgb_anon/{{}}/{name}", f"gt/{{}}/{name}") for split, name in _OFFICIAL_SPLITS.items()},
    archive="acdc",
    dataset="acdc",
    subsets=("fog", "night", "rain", "snow"),
    stem_suffixes=(("_rgb_anon", "_gt_labelIds"), ("_rgb_anon", "_gt_labelTrainIds")),
)

GENERIC_LAYOUTS = (SPLIT_DIRECTORIES, TEST_ONLY)
PUBLISHED_LAYOUTS = (SBU, ISTD, UCF, CAMVID, CITYSCAPES, ACDC)
