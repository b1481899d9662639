"""FDRNet: Zhu et al., "Mitigating Intensity Bias in Shadow Detection via Feature Decomposition and Reweighting"."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_bench.core.options import option
from tta_bench.core.registry import register_backbone
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec
from tta_bench.data.dataset import Dataset
from tta_bench.models.detector import CustomLossModel
from tta_bench.models.encoders import Normalize, create_timm_model
from tta_bench.ops.losses import compute_task_loss
from tta_bench.ops.resampling import add_upsampled, resize_maps

TAP_WIDTH, WIDTH = 16, 32

MU_SCHEDULES: dict[str, Callable[[float], float]] = {
    "parabolic-decay": lambda progress: 1 - progress**2,
    "linear-decay": lambda progress: 1 - progress,
    "parabolic-increment": lambda progress: progress**2,
    "linear-increment": lambda progress: progress,
    "constant": lambda progress: 0.5,
}
Strategy = Literal[
    "parabolic-decay", "linear-decay", "parabolic-increment", "linear-increment", "constant", "backward", "forward"
]


@dataclass(frozen=True)
class FdrnetOptions:
    """The options of `fdrnet`, which cover the paper's ablations."""

    branches: bool = option(True, "false is the paper's basic model: no decomposition and neither of its losses")
    invariance_weight: float = option(1.0, "the weight of the invariance loss", at_least=0)
    shift_weight: float = option(0.1, "the weight of the loss on the predicted shift", at_least=0)
    well_posed: bool = option(False, "predict the shift from the difference to the original's features")
    max_shift: float = option(0.3, "the largest brightness shift of the two losses", at_least=0, at_most=1)
    strategy: Strategy = option("parabolic-decay", "the schedule of mu in training; backward and forward learn it")
    mu: float | None = option(None, "mu for inference, instead of the search", at_least=0, at_most=1)
    augment: float = option(0.0, "the largest brightness shift used as plain augmentation", at_least=0, at_most=1)
    weights: str = option("", "a local file of the encoder's pretrained weights")

    def __post_init__(self) -> None:
        if self.mu is not None and (not self.branches or self.strategy not in MU_SCHEDULES):
            raise ValueError("mu can be set only with branches and a strategy that does not learn it.")


class Features(NamedTuple):
    """The decoder's four (N, 32, H/2, W/2) feature maps."""

    integrated: Tensor
    invariant: Tensor
    variant: Tensor
    reweighted: Tensor


class TapEncoder(nn.Module):
    """EfficientNet-B3 up to block 24, with a tap after every second block."""

    def __init__(self, pretrained: bool, weights: str) -> None:
        super().__init__()
        model = create_timm_model("efficientnet_b3.ra2_in1k", pretrained, weights)
        self.normalise = Normalize(model)  # the attribute name is part of the `state_dict` keys
        self.stem = nn.Sequential(model.conv_stem, model.bn1)
        blocks = [block for stage in model.blocks for block in stage][:25]
        self.blocks = nn.ModuleList(blocks)
        self.channels = [getattr(block, "conv_pwl", block.conv_pw).out_channels for block in blocks[::2]]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the 13 (N, C, h, w) taps of (N, 3, H, W) `images` in [0, 1]."""
        maps, taps = self.stem(self.normalise(images)), []
        for index, block in enumerate(self.blocks):
            maps = block(maps)
            if index % 2 == 0:
                taps.append(maps)
        return taps


def _build_conv_norm(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels)]


class Branch(nn.Module):
    """A residual block followed by L2 normalization over the channels."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_build_conv_norm(WIDTH, WIDTH, 3), nn.ReLU(inplace=True), *_build_conv_norm(WIDTH, WIDTH, 3)
        )

    def forward(self, maps: Tensor) -> Tensor:
        """Map (N, 32, h, w) `maps` to unit vectors of the same shape."""
        maps = torch.relu_(maps + self.body(maps))
        return maps * maps.square().sum(1, keepdim=True).clamp(min=1e-12).rsqrt()


class FdrDecoder(nn.Module):
    """Fuses the taps, decomposes the result into two branches, and mixes them by `mu`."""

    mu: Tensor

    def __init__(self, channels: Sequence[int], options: FdrnetOptions, logit_count: int = 1) -> None:
        super().__init__()
        self.strategy = options.strategy if options.branches else None
        self.reduce = nn.ModuleList(
            nn.Sequential(*_build_conv_norm(count, TAP_WIDTH, 1), nn.ReLU(inplace=True)) for count in channels
        )
        self.fuse = nn.Conv2d(TAP_WIDTH * len(channels), WIDTH, 1, bias=False)
        self.norm = nn.BatchNorm2d(WIDTH)
        self.classify = nn.Conv2d(WIDTH, logit_count, 1)
        # Under a learned strategy this holds the last training batch's mean, which the history records.
        self.register_buffer("mu", torch.tensor(0.5))
        if options.branches:
            self.invariant, self.variant = Branch(), Branch()
            self.shift_head = nn.Linear(WIDTH, 1)
        if self.strategy == "backward":
            self.mu_logit = nn.Parameter(torch.zeros(()))
        if self.strategy == "forward":
            self.mu_head = nn.Linear(WIDTH, 1)

    def integrate_taps(self, taps: Sequence[Tensor]) -> Tensor:
        """Upsample, concatenate and fuse, with each tap's slice of the fusing weight applied before upsampling."""
        levels: dict[torch.Size, Tensor] = {}
        for tap, reduce, weight in zip(taps, self.reduce, self.fuse.weight.split(TAP_WIDTH, 1), strict=True):
            fused = F.conv2d(reduce(tap), weight)
            levels[fused.shape] = levels[fused.shape] + fused if fused.shape in levels else fused
        finest, *coarser = levels.values()
        integrated: Tensor = self.norm(add_upsampled(finest, coarser)).relu_()
        return integrated

    def compute_features(self, taps: Sequence[Tensor]) -> Features:
        """Compute the feature maps from the encoder's `taps`. Without branches all four are the integrated one."""
        integrated = self.integrate_taps(taps)
        if self.strategy is None:
            return Features(integrated, integrated, integrated, integrated)
        mu = self.mu
        if self.strategy == "backward":
            mu = self.mu_logit.sigmoid()
        elif self.strategy == "forward":
            mu = self.mu_head(integrated.mean((2, 3))).sigmoid()[:, :, None, None]
        if self.training and self.strategy not in MU_SCHEDULES:
            self.mu.copy_(mu.detach().mean())
        invariant, variant = self.invariant(integrated), self.variant(integrated)
        return Features(integrated, invariant, variant, mu * variant + (1 - mu) * invariant)

    def forward(self, taps: Sequence[Tensor]) -> Tensor:
        """Map the encoder's `taps` to (N, logit_count, H/2, W/2) logits."""
        logits: Tensor = self.classify(self.compute_features(taps).reweighted)
        return logits


def shift_brightness(images: Tensor, max_shift: float) -> tuple[Tensor, float]:
    """Add one random shift in [-max_shift, max_shift] to all `images`, and return them clamped, with the shift."""
    shift = (2 * torch.rand(()).item() - 1) * max_shift
    return (images + shift).clamp(0, 1), shift


def get_default_recipe(dataset: Dataset) -> Mapping[str, object]:
    """Return the paper's recipe for its datasets. On a few hundred images its learning rate decays too early."""
    if dataset.official_counts and dataset.task.is_shadow_detection:
        return {
            "optimizer": "adam",
            "schedule": "exponential",
            "lr": 5e-4,
            "epochs": 10,
            "batch_size": 6,
            "crop": False,
        }
    return {"optimizer": "adam", "lr": 1e-3, "batch_size": 6}


@register_backbone("fdrnet", recipe=get_default_recipe)
class Fdrnet(CustomLossModel):
    """FDRNet: EfficientNet-B3 with intensity-invariant and intensity-variant features."""

    def __init__(self, pretrained: bool, options: FdrnetOptions, task: TaskSpec = SHADOW_TASK) -> None:
        super().__init__()
        self.options, self.task = options, task
        self.encoder = TapEncoder(pretrained, options.weights)
        self.decoder = FdrDecoder(self.encoder.channels, options, task.logit_count)

    def forward(self, images: Tensor) -> Tensor:
        """Map (N, 3, H, W) `images` in [0, 1] to (N, logit_count, H/2, W/2) logits."""
        logits: Tensor = self.decoder(self.encoder(images))
        return logits

    def compute_training_loss(self, images: Tensor, masks: Tensor, progress: float) -> Tensor:
        """Return the weighted sum of the task, invariance and shift losses, with `mu` set from `progress`."""
        options, decoder = self.options, self.decoder
        if decoder.strategy in MU_SCHEDULES:
            self.select_candidate(MU_SCHEDULES[decoder.strategy](progress))
        if options.augment:
            images, _ = shift_brightness(images, options.augment)
        original = decoder.compute_features(self.encoder(images))
        loss = compute_task_loss(resize_maps(decoder.classify(original.reweighted), masks.shape[2:]), masks, self.task)
        if not (options.branches and (options.invariance_weight or options.shift_weight)):
            return loss
        images, shift = shift_brightness(images, options.max_shift)
        shifted = decoder.compute_features(self.encoder(images))
        shift_features = shifted.variant - original.variant if options.well_posed else shifted.variant
        invariance_loss = F.l1_loss(shifted.invariant, original.invariant.detach())
        shift_loss: Tensor = (decoder.shift_head(shift_features.mean((2, 3))) - shift).abs().mean()
        return loss + options.invariance_weight * invariance_loss + options.shift_weight * shift_loss

    def list_candidates(self) -> Sequence[float]:
        """Return the values of `mu` to select from: none if it is constant or learned."""
        if self.options.mu is not None:
            return [self.options.mu]
        is_searched = self.decoder.strategy in MU_SCHEDULES and self.decoder.strategy != "constant"
        return [step / 10 for step in range(11)] if is_searched else []

    def select_candidate(self, candidate: float) -> None:
        """Set `mu` to `candidate`."""
        self.decoder.mu.fill_(candidate)

    def get_tracked_values(self) -> dict[str, float]:
        """Return the current `mu`."""
        return {"mu": self.decoder.mu.item()} if self.options.branches else {}
