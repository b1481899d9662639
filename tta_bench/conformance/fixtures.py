"""A small network and generated scenes for `check`, so that it needs no download and no dataset."""

import copy
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_bench.adaptation.logits import compute_cross_entropy
from tta_bench.core.sizes import ImageSize, get_shape
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec
from tta_bench.engine.source_model import SourceModel
from tta_bench.models.detector import Detector
from tta_bench.ops.resampling import resize_maps

IMAGE_SIZE = 48
MULTICLASS_IMAGE_SIZE = (48, 64)
MULTICLASS_TASK = TaskSpec(("bright", "dark", "bright yellow", "dark yellow"), metric="miou")
TRAINING_STEPS = 20
LEVEL_CHANNELS = (8, 8, 16, 16)
DECODER_CHANNELS = 16


def generate_scenes(count: int, size: ImageSize, seed: int, *, is_multiclass: bool = False) -> tuple[Tensor, Tensor]:
    """Generate textured backgrounds under soft shadows, and with yellow regions too if `is_multiclass`.

    Returns:
        (count, 3, H, W) images, and (count, 1, H, W) class indices.
    """
    generator = torch.Generator().manual_seed(seed)

    def generate_noise(channel_count: int, resolution: int) -> Tensor:
        coarse = torch.rand(count, channel_count, resolution, resolution, generator=generator)
        smooth: Tensor = F.interpolate(coarse, size=get_shape(size), mode="bilinear")
        return smooth

    shadow = (20 * (generate_noise(1, 4) - 0.55)).sigmoid()
    background = 0.35 + 0.5 * generate_noise(3, 3) + 0.15 * generate_noise(3, 24)
    images, classes = background * (1 - 0.5 * shadow), (shadow > 0.5).long()
    if is_multiclass:
        is_yellow = generate_noise(1, 3) > 0.5
        images[:, 2:] *= 1 - 0.8 * is_yellow
        classes += 2 * is_yellow
    return images, classes


class SmallEncoder(nn.Module):
    """Four stages with the layers that methods look for: two kinds of normalization, and dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.channels = first, second, third, fourth = list(LEVEL_CHANNELS)
        self.stages = nn.ModuleList(
            [
                nn.Sequential(nn.Conv2d(3, first, 3, 2, 1), nn.BatchNorm2d(first), nn.ReLU()),
                nn.Sequential(nn.Conv2d(first, second, 3, 2, 1), nn.GroupNorm(2, second), nn.ReLU(), nn.Dropout(0.1)),
                nn.Sequential(nn.Conv2d(second, third, 3, 2, 1), nn.BatchNorm2d(third), nn.ReLU()),
                nn.Sequential(nn.Conv2d(third, fourth, 3, 2, 1), nn.BatchNorm2d(fourth), nn.ReLU()),
            ]
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map (N, 3, H, W) images in [0, 1] to four (N, C, h, w) feature levels, finest first."""
        features, levels = 2 * images - 1, []
        for stage in self.stages:
            features = stage(features)
            levels.append(features)
        return levels


class SmallDecoder(nn.Module):
    """Sums the projected feature levels at the finest one's size."""

    def __init__(self, logit_count: int) -> None:
        super().__init__()
        self.project = nn.ModuleList(nn.Conv2d(count, DECODER_CHANNELS, 1) for count in LEVEL_CHANNELS)
        self.norm = nn.BatchNorm2d(DECODER_CHANNELS)
        self.classify = nn.Conv2d(DECODER_CHANNELS, logit_count, 1)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """Map the encoder's four levels to (N, logit_count, h, w) logits."""
        size = levels[0].shape[2:]
        fused = sum(resize_maps(project(level), size) for project, level in zip(self.project, levels, strict=True))
        logits: Tensor = self.classify(self.norm(fused).relu())
        return logits


class SmallNetwork(nn.Module):
    """A network whose `encoder` and `decoder` have the interfaces of the built-in backbones'."""

    def __init__(self, logit_count: int) -> None:
        super().__init__()
        self.encoder, self.decoder = SmallEncoder(), SmallDecoder(logit_count)

    def forward(self, images: Tensor) -> Tensor:
        """Map (N, 3, H, W) images in [0, 1] to (N, logit_count, H / 2, W / 2) logits."""
        logits: Tensor = self.decoder(self.encoder(images))
        return logits


@cache
def _train_detector(task: TaskSpec) -> Detector:
    """Train just long enough that some pixels are confident and others are not."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        model = Detector(SmallNetwork(task.logit_count), task)
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for step in range(TRAINING_STEPS):
            images, masks = generate_scenes(4, IMAGE_SIZE, seed=1000 + step, is_multiclass=not task.is_binary)
            torch.autograd.backward(compute_cross_entropy(model(images), masks).mean())
            optimizer.step()
            optimizer.zero_grad()
    return model


def create_source_model(device: str, *, is_multiclass: bool = False) -> SourceModel:
    """Create a trained `SmallNetwork` on `device`, for `MULTICLASS_TASK` or a binary task."""
    torch_device = torch.device(device)
    model = copy.deepcopy(_train_detector(MULTICLASS_TASK if is_multiclass else SHADOW_TASK))
    return SourceModel(model.move_to_device(torch_device, IMAGE_SIZE), torch_device)
