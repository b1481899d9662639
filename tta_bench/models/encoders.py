"""timm models as feature extractors that normalize their own input."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
lazy import timm

from tta_bench.core.errors import InputError
from tta_bench.core.sizes import ImageSize
from tta_bench.ops.resampling import resize_maps
lazy from tta_bench.models.any_size import remove_size_constraints

# Names of timm's modules. The first group interpolates its position embedding when given `dynamic_img_size`.
VIT_FAMILIES = ("vision_transformer", "vision_transformer_hybrid", "deit", "eva")
STRIDE_ALIGNED_FAMILIES = (*VIT_FAMILIES, "hiera", "hieradet_sam2", "maxxvit")


def create_timm_model(name: str, pretrained: bool, weights: str, **arguments: Any) -> Any:
    """Create a timm model.

    Args:
        name: The timm name, with an optional tag.
        pretrained: Whether to load pretrained weights.
        weights: A local file that replaces the weights of the Hugging Face hub, or "".
        **arguments: Passed to `timm.create_model`.

    Raises:
        InputError: The pretrained weights cannot be read, or lack a tensor outside the classifier.
    """
    if not pretrained:
        return timm.create_model(name, **arguments)
    if weights:
        arguments["pretrained_cfg_overlay"] = {"file": str(Path(weights).expanduser())}
    builder_logger = logging.getLogger("timm.models._builder")
    missing_keys: list[str] = []

    def record_missing_keys(record: logging.LogRecord) -> bool:
        if record.getMessage().startswith("Missing keys"):
            keys = record.getMessage().partition("(")[2].partition(")")[0].split(", ")
            missing_keys.extend(key for key in keys if not key.startswith(("fc.", "head.", "classifier.")))
        return False  # the other messages list unused classifier keys

    original_level = builder_logger.level
    builder_logger.setLevel(logging.INFO)
    builder_logger.addFilter(record_missing_keys)
    try:
        model = timm.create_model(name, pretrained=True, **arguments)
        if missing_keys:
            raise RuntimeError(f"{len(missing_keys)} tensors are missing, such as {missing_keys[0]}")
    except Exception as error:
        origin = f"the file {weights}" if weights else "the Hugging Face hub"
        raise InputError(
            f"Failed to load pretrained weights for {name!r} from {origin}: {str(error)[:200].strip()}. "
            f"Download model.safetensors from huggingface.co/timm/{name} and pass --set BACKBONE.weights=FILE."
        ) from error
    finally:
        builder_logger.removeFilter(record_missing_keys)
        builder_logger.setLevel(original_level)
    return model


class Normalize(nn.Module):
    """Normalizes images with the mean and standard deviation of a timm model's pretrained weights."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(model.pretrained_cfg["mean"]).view(1, 3, 1, 1))
        self.register_buffer("deviation", torch.tensor(model.pretrained_cfg["std"]).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Normalize (N, 3, H, W) `images` in [0, 1]."""
        return (images - self.mean) / self.deviation


class TimmEncoder(nn.Module):
    """The last four feature levels of a timm model.

    Args:
        name: The timm name, with an optional tag.
        size: The training size in pixels. It fixes Swin's window sizes and shifts, for inputs of every size.
        pretrained: Whether to load pretrained weights.
        weights: A local file of pretrained weights, or "".
        **arguments: Passed to `timm.create_model`.
    """

    def __init__(self, name: str, size: ImageSize, pretrained: bool, weights: str = "", **arguments: Any) -> None:
        super().__init__()
        family = timm.models.model_entrypoint(name).__module__.rpartition(".")[2]
        if family == "hrnet":
            arguments |= {"feature_location": "", "out_indices": (1, 2, 3, 4)}
        elif family.startswith("swin_transformer"):
            arguments |= {"img_size": size, "strict_img_size": False}
        elif family in VIT_FAMILIES:
            arguments |= {"dynamic_img_size": True}
        arguments = {"features_only": True, "out_indices": (-4, -3, -2, -1)} | arguments
        self.model = create_timm_model(name, pretrained, weights, **arguments)
        self.normalise = Normalize(self.model)  # the attribute name is part of the `state_dict` keys
        self.name = name
        self.channels: list[int] = self.model.feature_info.channels()
        self.is_nhwc = getattr(self.model, "output_fmt", None) == "NHWC"
        self.size_multiple: int = self.model.feature_info.reduction()[-1] if family in STRIDE_ALIGNED_FAMILIES else 1
        self.pretrained_size: tuple[int, ...] = tuple(self.model.pretrained_cfg["input_size"][1:])
        self.may_require_pretrained_size: bool = self.model.pretrained_cfg.get("fixed_input_size", False)
        remove_size_constraints(self.model)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the (N, C, h, w) feature levels of (N, 3, H, W) `images` in [0, 1], finest first.

        Raises:
            InputError: The architecture accepts only the size of its pretrained weights.
        """
        # Resized and not padded, so that the feature maps span exactly the image.
        size = tuple(max(1, round(side / self.size_multiple)) * self.size_multiple for side in images.shape[2:])
        try:
            features = self.model(self.normalise(resize_maps(images, size)))
        except (AssertionError, RuntimeError) as error:
            is_shape_error = isinstance(error, AssertionError) or "size" in str(error) or "shape" in str(error)
            if not (is_shape_error and self.may_require_pretrained_size and size != self.pretrained_size):
                raise
            raise InputError(
                f"timm's {self.name} has a fixed input size of {self.pretrained_size}, and got {size}. "
                f"Pass --size {self.pretrained_size[0]} and use methods without scaled views, or choose another "
                f"backbone. timm reported: {error}"
            ) from error
        return [level.permute(0, 3, 1, 2) if self.is_nhwc else level for level in features]
