"""Checkpoints: one safetensors file with a network's tensors and JSON metadata. See docs/formats.md."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
from torch import Tensor

from tta_bench.core.errors import InputError
from tta_bench.core.files import write_atomically
from tta_bench.core.sizes import ImageSize, format_size
from tta_bench.core.tasks import TaskSpec
from tta_bench.models.checkpoint_metadata import CheckpointInfo as CheckpointInfo
from tta_bench.models.checkpoint_metadata import NewerFormatError, decode_metadata, encode_metadata
from tta_bench.models.detector import Backbone, Detector

METADATA_KEY = "tta_bench"
READ_ERRORS = (
    safetensors.SafetensorError,
    msgspec.ValidationError,
    OSError,
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
)


def serialize_tensors(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> bytes:
    """Return the content of a safetensors file with `tensors`, which may be on any device, and JSON `metadata`."""
    # Copied, since safetensors refuses tied weights and channels-last strides.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies, {METADATA_KEY: json.dumps(metadata)})


def read_metadata(path: Path) -> dict[str, Any]:
    """Read the metadata that `serialize_tensors` stored. Raises one of `READ_ERRORS` for any other file."""
    with safetensors.safe_open(path, "np") as file:
        # Not msgspec.json, which rejects NaN: the BER of a validation split with one class.
        metadata: dict[str, Any] = json.loads(file.metadata()[METADATA_KEY])
    return metadata


def save_checkpoint(path: Path, model: Detector, info: CheckpointInfo) -> None:
    """Write `model` and `info` to `path` atomically, in the current format."""
    write_atomically(path, serialize_tensors(model.network.state_dict(), encode_metadata(info)))


def read_checkpoint_info(path: Path) -> CheckpointInfo:
    """Read a checkpoint's metadata without its tensors.

    Raises:
        InputError: The file is missing, damaged, not a checkpoint, or of a later format.
    """
    if not path.is_file():
        raise InputError(f"There is no checkpoint file {path}. `tta-bench train` writes one.")
    try:
        return decode_metadata(read_metadata(path))
    except NewerFormatError as error:
        raise InputError(f"{path} has {error}. Upgrade tta-bench.") from error
    except READ_ERRORS as error:
        raise InputError(
            f"{path} is damaged, or is not a checkpoint that `tta-bench train` wrote ({error}). "
            "For weights of your own, use --backbones smp, --backbones huggingface or a plugin: see docs/models.md."
        ) from error


def check_checkpoint_task(info: CheckpointInfo, task: TaskSpec, path: Path | str) -> None:
    """Raise `InputError` unless the checkpoint at `path` has the classes of `task`. Format 1 fits any binary task."""
    if info.task.classes == task.classes or (task.is_binary and not info.has_recorded_task):
        return
    trained_for = f"the classes {list(info.task.classes)}" if info.has_recorded_task else "a binary task"
    raise InputError(
        f"{path} was trained for {trained_for}, but the dataset has the classes {list(task.classes)}. "
        "Use a checkpoint with those classes in that order, or declare the dataset's classes in its dataset.toml."
    )


def load_detector(path: Path | str, size: ImageSize | None = None, task: TaskSpec | None = None) -> Detector:
    """Load a checkpoint's model on the CPU, in evaluation mode.

    Args:
        path: The checkpoint. A plugin's backbone must be registered first.
        size: The input size in pixels; by default the training size. A plugin's factory is called with it. A built-in
            backbone is always built as it was trained, and then takes any size.
        task: The task that the model will be used for, which becomes its `task`; by default the checkpoint's.

    Raises:
        InputError: The file is not a readable checkpoint, its classes are not those of `task`, its tensors do not
            match the backbone, or the model does not return logits at `size`.
    """
    info = read_checkpoint_info(Path(path))
    task = task or info.task
    check_checkpoint_task(info, task, path)
    backbone, size = Backbone.from_name(info.backbone), size or info.size
    # Swin derives its window sizes and shifts from the size at construction, and the weights depend on both.
    construction_size = info.size if backbone.is_built_in else size
    model = backbone.build(construction_size, info.options, pretrained=False, task=task)
    if model.architecture_digest != info.architecture_digest:
        raise InputError(f"The configuration of backbone {info.backbone!r} has changed since {path} was written.")
    try:
        model.network.load_state_dict(safetensors.torch.load_file(path))
    except RuntimeError as error:
        raise InputError(
            f"The tensors in {path} do not match backbone {info.backbone!r} at {format_size(construction_size)} px: "
            f"{str(error)[:300]}"
        ) from error
    backbone.check_output(model, size)
    return model.eval()


def check_checkpoint_output(path: Path, size: ImageSize | None = None) -> None:
    """Raise the errors of `load_detector`, unless the backbone is known to return logits at every size."""
    if not Backbone.from_name(read_checkpoint_info(path).backbone).is_known_valid:
        load_detector(path, size)
