"""A trained segmentation_models.pytorch model, from its architecture's name and a state dict."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from tta_bench.core.errors import InputError
from tta_bench.core.options import option
from tta_bench.core.registry import register_backbone
from tta_bench.core.tasks import TaskSpec
from tta_bench.models.detector import check_channel_count
from tta_bench.models.input_normalization import NORMALIZATION_HELP, NormalizedModel, parse_normalization
from tta_bench.models.libraries import import_library

HEAD_PREFIX = "segmentation_head."


@dataclass(frozen=True)
class SmpOptions:
    """The options of `smp`. All are required, because a state dict records none of them."""

    model: str = option("", "ARCHITECTURE/ENCODER, as in Unet/resnet34")
    weights: str = option("", "the file of the model's state dict: .pth or .safetensors")
    normalization: str = option("", f"of the inputs in training: {NORMALIZATION_HELP}")


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read the tensors of a segmentation_models.pytorch model, without executing code from the file.

    The state dict may be nested under a key such as "state_dict", and its names may share a prefix such as "module.".

    Raises:
        InputError: The file is missing or unreadable, or does not hold exactly one such model.
    """
    if not path.is_file():
        raise InputError(f"There is no file {path}, which smp.weights names.")
    try:
        if path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError, KeyError) as error:
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors, which could execute code when loaded. "
            "Expected the output of `torch.save(model.state_dict(), path)`."
        ) from error
    tensors = _flatten_tensors(content)
    prefixes = sorted({name.partition(HEAD_PREFIX)[0] for name in tensors if HEAD_PREFIX in name})
    if len(prefixes) != 1:
        raise InputError(
            f"{path} holds {len(prefixes)} segmentation_models.pytorch models (key prefixes {prefixes}); expected 1. "
            "Save one with `torch.save(model.state_dict(), path)`."
        )
    return {name.removeprefix(prefixes[0]): tensor for name, tensor in tensors.items() if name.startswith(prefixes[0])}


def _flatten_tensors(content: object, name: str = "") -> dict[str, Tensor]:
    if not isinstance(content, Mapping):
        return {name.removesuffix("."): content} if isinstance(content, Tensor) else {}
    children = (_flatten_tensors(value, f"{name}{key}.") for key, value in content.items())
    return {key: tensor for child in children for key, tensor in child.items()}


@register_backbone("smp", trained=True)
class SmpModel(NormalizedModel):
    """Your trained segmentation_models.pytorch model."""

    def __init__(self, options: SmpOptions, task: TaskSpec) -> None:
        architecture, _, encoder_name = options.model.partition("/")
        if not (encoder_name and options.weights and options.normalization):
            raise InputError(
                "Backbone 'smp' needs --set smp.model=ARCHITECTURE/ENCODER (as in Unet/resnet34), --set "
                f"smp.weights=FILE, and --set smp.normalization= as in training: {NORMALIZATION_HELP}."
            )
        normalization = parse_normalization(options.normalization, "smp.normalization")
        smp = import_library("segmentation_models_pytorch", "smp")
        tensors = read_state_dict(Path(options.weights).expanduser())
        *_, output_tensor = (tensors[name] for name in sorted(tensors) if name.startswith(HEAD_PREFIX))
        check_channel_count(len(output_tensor), task)
        model = smp.create_model(architecture, encoder_name, encoder_weights=None, classes=len(output_tensor))
        try:
            model.load_state_dict(tensors)
        except RuntimeError as error:
            raise InputError(
                f"The tensors in {options.weights} do not match smp.model={options.model}: {str(error)[:300]}"
            ) from error
        super().__init__(model, normalization)

    @property
    def encoder(self) -> nn.Module:
        """The model's encoder."""
        return self.model.get_submodule("encoder")

    @property
    def decoder(self) -> nn.Module:
        """The model's decoder, without the segmentation head."""
        return self.model.get_submodule("decoder")
