"""Dataset types: named splits of image and mask files."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from tta_bench.core.errors import InputError
from tta_bench.core.sizes import ImageSize
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec
from tta_bench.data.task_declaration import TASK_KEYS, create_task, get_declaration

type MaskOrientation = Literal["displayed", "stored"]
type Splits = dict[str, tuple[Sample, ...]]

SPLIT_NAMES = ("train", "val", "test")


@dataclass(frozen=True)
class Sample:
    """An image file and its mask file.

    Attributes:
        name: Unique within the split. It seeds the sample's random draws.
        image: Path of the image.
        mask: Path of the mask.
        group: The scene. Holdout splits and bootstrap intervals never divide a group.
        mask_orientation: The dataset's `mask_orientation`, which `Dataset` copies to its samples.
        group_namespace: Identifies the declaration of `group`, and is empty for the default group. Groups of
            different splits are compared only within one namespace.
        task: The dataset's task, which says how `mask` is read.
        allow_near_duplicates: The dataset's `allow_near_duplicates`.
    """

    name: str
    image: Path
    mask: Path
    group: str
    mask_orientation: MaskOrientation | None = None
    group_namespace: str = field(default="", compare=False)
    task: TaskSpec = SHADOW_TASK
    allow_near_duplicates: bool = False


@dataclass(frozen=True)
class Dataset:
    """Named splits, and the defaults of models trained on them.

    Attributes:
        name: The name shown in results.
        splits: Any of `train`, `val` and `test`, each sorted by sample name.
        official_counts: For a published dataset, the accepted sample counts of each split.
        train_on: For a dataset with no training split, the dataset that source models are trained on.
        size: The default input size in pixels: a side, or a height and a width.
        recipe: Default training options, by name.
        mask_orientation: Whether masks with no EXIF orientation match their images as `displayed`, after the
            image's EXIF orientation, or as `stored`, before it. With None, ambiguous samples are refused.
        classes: The class names. With two, the second is the foreground. None is shadow detection.
        mask_values: Each class's pixel value or "#rrggbb" colour in mask files. None is 0, 1, 2, ...
        ignore_index: The mask value, or a list of them, that is neither trained on nor scored.
        metric: The default metric. None is `ber` without `classes`, `dice` for two and `miou` for more.
        allow_near_duplicates: Whether the leak check matches these images only by identical pixels and by scene.
        task: The validated form of the four task fields.

    Raises:
        InputError: A field is invalid, or `classes` is None and the samples come from datasets of different tasks.
    """

    name: str
    splits: Mapping[str, tuple[Sample, ...]]
    official_counts: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    train_on: str | None = None
    size: ImageSize = 256
    recipe: Mapping[str, object] = field(default_factory=dict)
    mask_orientation: MaskOrientation | None = None
    classes: Sequence[str] | None = None
    mask_values: Sequence[int | str] | None = None
    ignore_index: int | str | Sequence[int | str] | None = None
    metric: str | None = None
    allow_near_duplicates: bool = False
    task: TaskSpec = field(init=False, repr=False)

    def _resolve_task(self) -> TaskSpec:
        declaration = {key: getattr(self, key) for key in TASK_KEYS if getattr(self, key) is not None}
        if self.classes is None:  # samples that were taken from another dataset keep its task
            tasks = {sample.task for samples in self.splits.values() for sample in samples}
            if len(tasks) > 1:
                raise InputError("Its samples come from datasets of different tasks. Give classes.")
            declaration = get_declaration(next(iter(tasks), SHADOW_TASK)) | declaration
        return create_task(declaration)

    def __post_init__(self) -> None:
        try:
            task = self._resolve_task()
        except InputError as error:
            raise InputError(f"Dataset {self.name!r} is invalid: {error}") from error
        # The fields are normalized, so that `dataclasses.replace` changes one and keeps the others.
        for key, value in {**get_declaration(task), "task": task}.items():
            object.__setattr__(self, key, value)
        if self.mask_orientation not in (None, "displayed", "stored"):
            raise InputError(
                f"Dataset {self.name!r} has mask_orientation={self.mask_orientation!r}. "
                "Expected 'displayed' or 'stored'."
            )
        # Samples are read and compared without their dataset, so each carries these settings.
        directories = {Path(sample.image).absolute().parent for split in self.splits.values() for sample in split}
        splits = {}
        for split, samples in self.splits.items():
            has_groups = any(sample.group != sample.name for sample in samples)
            namespace = os.path.commonpath(directories) if has_groups else ""
            splits[split] = tuple(
                replace(
                    sample,
                    mask_orientation=self.mask_orientation or sample.mask_orientation,
                    group_namespace=sample.group_namespace or namespace,
                    task=task,
                    allow_near_duplicates=self.allow_near_duplicates or sample.allow_near_duplicates,
                )
                for sample in samples
            )
        object.__setattr__(self, "splits", splits)
