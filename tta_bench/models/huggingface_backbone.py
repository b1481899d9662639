"""A trained Hugging Face semantic segmentation model, from the directory that `save_pretrained` wrote."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import compute_digest
from tta_bench.core.options import option
from tta_bench.core.registry import register_backbone
from tta_bench.core.tasks import TaskSpec
from tta_bench.models.detector import check_channel_count
from tta_bench.models.input_normalization import NORMALIZATION_HELP, Normalization, NormalizedModel, parse_normalization
from tta_bench.models.libraries import import_library

PROBE_SIZE = 64


@dataclass(frozen=True)
class HuggingFaceOptions:
    """The options of `huggingface`."""

    directory: str = option("", "the directory that holds config.json, the weights and preprocessor_config.json")
    normalization: str = option("", f"instead of the image processor's: {NORMALIZATION_HELP}")


def measure_normalization(processor: Any) -> Normalization:
    """Return the normalization that an image processor applies to black, white and red images.

    Measuring covers the defaults of every processor class, its rescaling and its channel order.
    """
    images = [Image.new("RGB", (PROBE_SIZE, PROBE_SIZE), colour) for colour in ("black", "white", "red")]
    values = processor(images=images, return_tensors="pt")["pixel_values"].double()
    black, white, red = values[:, :, values.shape[2] // 2, values.shape[3] // 2]
    std = 1 / (white - black)
    is_bgr = bool((red - black).abs().argmax() == 2)
    return Normalization(tuple((-black * std).tolist()), tuple(std.tolist()), is_bgr)


def check_label_order(labels: Mapping[int, str], task: TaskSpec) -> None:
    """Raise `InputError` if the model's `labels` give a class of `task` another index than the task does."""
    model_names, task_names = (
        [name.casefold() for name in names] for names in ([labels[index] for index in sorted(labels)], task.classes)
    )
    for index, name in enumerate(task_names):
        if len(model_names) > 1 and name in model_names and model_names[index] != name:
            raise InputError(
                f"Class {task.classes[index]!r} has index {index} in the dataset, but {model_names.index(name)} in the "
                "model's id2label. List `classes` and `mask_values` in the model's order in dataset.toml."
            )


@register_backbone("huggingface", trained=True)
class HuggingFaceModel(NormalizedModel):
    """Your trained Hugging Face semantic segmentation model, such as SegFormer."""

    def __init__(self, options: HuggingFaceOptions, task: TaskSpec) -> None:
        directory = Path(options.directory).expanduser()
        if not (options.directory and (directory / "config.json").is_file()):
            raise InputError(
                "Backbone 'huggingface' needs --set huggingface.directory=DIRECTORY, which holds the config.json that "
                f"`save_pretrained` or `hf download --local-dir` wrote. Got '{options.directory}'."
            )
        transformers = import_library("transformers", "huggingface")
        arguments = {"local_files_only": True, "trust_remote_code": False}
        if options.normalization:
            normalization = parse_normalization(options.normalization, "huggingface.normalization")
        elif (directory / "preprocessor_config.json").is_file():
            processor = transformers.AutoImageProcessor.from_pretrained(directory, **arguments)
            normalization = measure_normalization(processor)
        else:
            raise InputError(
                f"{directory} has no preprocessor_config.json, so the model's input normalization is unknown. Save "
                f"the image processor there, or give --set huggingface.normalization= as {NORMALIZATION_HELP}."
            )
        model, loading_info = transformers.AutoModelForSemanticSegmentation.from_pretrained(
            directory, dtype=torch.float32, output_loading_info=True, **arguments
        )
        if missing_keys := sorted(loading_info["missing_keys"]):  # transformers initializes them randomly
            raise InputError(
                f"{directory} lacks {len(missing_keys)} of the model's tensors, such as {missing_keys[0]}. "
                "Expected a model that was trained for semantic segmentation."
            )
        check_channel_count(model.config.num_labels, task)
        check_label_order(model.config.id2label, task)
        super().__init__(model, normalization)
        config = json.loads((directory / "config.json").read_text("utf-8"))
        self.architecture_digest = compute_digest(config, normalization.is_bgr)

    @property
    def encoder(self) -> nn.Module:
        """The model without its head."""
        encoder: nn.Module = getattr(self.model, "backbone", self.model.get_submodule("base_model"))
        return encoder
