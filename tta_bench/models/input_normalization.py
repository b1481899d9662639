"""The input normalization that a trained third-party model expects."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tta_bench.core.errors import InputError

NORMALIZATION_HELP = "imagenet, none (images in [0, 1]), or MEAN/STD on that scale, as in 0.5/0.5 or R,G,B/R,G,B"

_NAMED_NORMALIZATIONS = {"imagenet": "0.485,0.456,0.406/0.229,0.224,0.225", "none": "0/1"}


@dataclass(frozen=True)
class Normalization:
    """Maps RGB values in [0, 1] to `(value - mean) / std`, after reversing the channels if `is_bgr`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_bgr: bool = False


def parse_normalization(text: str, option_name: str) -> Normalization:
    """Convert a value that `NORMALIZATION_HELP` describes. Raise `InputError`, naming `option_name`, for any other."""
    try:
        parts = _NAMED_NORMALIZATIONS.get(text, text).split("/")
        mean, std = (tuple(map(float, part.split(","))) for part in parts)
    except ValueError:
        mean = std = ()
    if not ({len(mean), len(std)} <= {1, 3} and all(map(math.isfinite, mean + std)) and min(std) > 0):
        raise InputError(f"{option_name} must be {NORMALIZATION_HELP}, not '{text}'.")
    return Normalization(mean, std)


class NormalizedModel(nn.Module):
    """A `model` that takes images in [0, 1]. The normalization is in the `state_dict`, and so in a cell's identity."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, normalization: Normalization) -> None:
        super().__init__()
        self.model, self.is_bgr = model, normalization.is_bgr
        self.register_buffer("mean", torch.tensor(normalization.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(normalization.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> object:
        """Return the model's output for (N, 3, H, W) RGB `images` in [0, 1]."""
        return self.model(((images.flip(1) if self.is_bgr else images) - self.mean) / self.std)
