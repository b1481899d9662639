"""The codec between a checkpoint's stored JSON keys and `CheckpointInfo`. See docs/formats.md."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from tta_bench.core.limits import MAX_SIZE, MIN_SIZE
from tta_bench.core.sizes import ImageSize
from tta_bench.core.tasks import IGNORE_LABEL, SHADOW_TASK, TaskSpec

FORMAT = 2

# A prefix of the pixel digest, then the perceptual hash, which entries from format 1 lack.
ImageHash = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}(:[0-9a-f]{128})?$")]
Side = Annotated[int, msgspec.Meta(ge=MIN_SIZE, le=MAX_SIZE)]


@dataclass(frozen=True)
class CheckpointInfo:
    """What a checkpoint records beside its tensors.

    Attributes:
        backbone: The registered or timm name.
        size: The training size in pixels.
        options: The backbone's options.
        recipe: The fields of the training `Recipe`.
        data: The training set's "name", "images" (a count) and "digest".
        training_image_hashes: `compute_image_hashes` of the training images.
        history: The loss and other tracked values of each epoch.
        candidate_scores: Each candidate for the inference parameter (FDRNet's mu), with its held-out score.
        validation_image_hashes: `compute_image_hashes` of the validation images that gave those scores.
        selected_candidate: The candidate with the best score.
        task: The task that the model was trained for.
        has_recorded_task: False for format 1, whose models are binary with unknown classes. `task` is then the default.
        architecture_digest: The network's attribute of that name, which covers what its tensors do not.
    """

    backbone: str
    size: ImageSize
    options: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    training_image_hashes: list[str] = field(default_factory=list)
    history: list[dict[str, float]] = field(default_factory=list)
    candidate_scores: list[tuple[float, float]] = field(default_factory=list)
    validation_image_hashes: list[str] = field(default_factory=list)
    selected_candidate: float | None = None
    task: TaskSpec = SHADOW_TASK
    has_recorded_task: bool = True
    architecture_digest: str | None = None


class _StoredTask(msgspec.Struct):
    classes: Annotated[tuple[str, ...], msgspec.Meta(min_length=2, max_length=IGNORE_LABEL)]
    metric: str
    mask_values: tuple[int | str, ...] | None = None
    ignore_index: int | str | tuple[int | str, ...] | None = None


class _StoredMetadata(msgspec.Struct):
    """The current format. Its field names are the stored keys, so renaming one needs a migration."""

    backbone: str
    # Not `tuple[Side, Side]`: in a union with a constrained int, it crashes the garbage collector under msgspec 0.23.
    size: Side | Annotated[tuple[Side, ...], msgspec.Meta(min_length=2, max_length=2)]
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    recipe: dict[str, Any] = msgspec.field(default_factory=dict)
    data: dict[str, Any] = msgspec.field(default_factory=dict)
    seen: list[ImageHash] = msgspec.field(default_factory=list)
    history: list[dict[str, float]] = msgspec.field(default_factory=list)
    search: list[tuple[float, float]] = msgspec.field(default_factory=list)
    searched_on: list[ImageHash] = msgspec.field(default_factory=list)
    chosen: float | None = None
    task: _StoredTask | None = None
    architecture_digest: str | None = None


def _migrate_format_1(metadata: dict[str, Any]) -> dict[str, Any]:
    """Keep every value: what format 2 adds, the task and the perceptual hashes, is optional."""
    return metadata | {"format": 2}


# Each function converts the format of its key to the next one.
_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _migrate_format_1}


class NewerFormatError(ValueError):
    """The metadata was written by a later release."""


def encode_metadata(info: CheckpointInfo) -> dict[str, Any]:
    """Return the JSON object that stores `info` in the current format."""
    task = _StoredTask(info.task.classes, info.task.metric, info.task.mask_values, info.task.ignore_index)
    stored = _StoredMetadata(
        backbone=info.backbone,
        size=info.size,
        options=info.options,
        recipe=info.recipe,
        data=info.data,
        seen=info.training_image_hashes,
        history=info.history,
        search=info.candidate_scores,
        searched_on=info.validation_image_hashes,
        chosen=info.selected_candidate,
        task=task if info.has_recorded_task else None,
        architecture_digest=info.architecture_digest,
    )
    return {"format": FORMAT, **msgspec.to_builtins(stored)}


def decode_metadata(metadata: dict[str, Any]) -> CheckpointInfo:
    """Convert a stored JSON object of any supported format. Unknown keys are ignored.

    Raises:
        NewerFormatError: Its format is above `FORMAT`.
        msgspec.ValidationError: A key is missing, or has an invalid value.
    """
    version = msgspec.convert(metadata.get("format"), Annotated[int, msgspec.Meta(ge=1)])
    if version > FORMAT:
        raise NewerFormatError(f"checkpoint format {version}, and this release reads formats up to {FORMAT}")
    while metadata["format"] < FORMAT:
        metadata = _MIGRATIONS[metadata["format"]](metadata)
    stored = msgspec.convert(metadata, _StoredMetadata)
    task = stored.task
    return CheckpointInfo(
        backbone=stored.backbone,
        size=stored.size if isinstance(stored.size, int) else (stored.size[0], stored.size[1]),
        options=stored.options,
        recipe=stored.recipe,
        data=stored.data,
        training_image_hashes=stored.seen,
        history=stored.history,
        candidate_scores=stored.search,
        validation_image_hashes=stored.searched_on,
        selected_candidate=stored.chosen,
        task=TaskSpec(task.classes, task.mask_values, task.ignore_index, task.metric) if task else SHADOW_TASK,
        has_recorded_task=task is not None,
        architecture_digest=stored.architecture_digest,
    )
