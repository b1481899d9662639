"""Random photometric distortion, which moves no pixel."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_bench.adaptation.randomness import draw_random

BLUR_RADIUS = 4


def distort(images: Tensor) -> Tensor:
    """Apply brightness, contrast, gamma, noise and blur to (N, C, H, W) `images` in [0, 1].

    Each applies to a random subset of the images, with a random strength per channel.
    """
    count, channels = images.shape[:2]
    shape, device = images.shape, images.device

    def draw_strength(low: float, high: float, probability: float, neutral: float) -> Tensor:
        def draw_on_host() -> Tensor:
            strength = low + (high - low) * torch.rand(count, channels, 1, 1)
            return torch.where(torch.rand(count, 1, 1, 1) < probability, strength, neutral)

        return draw_random(draw_on_host, device)

    images = images * draw_strength(0.5, 1.5, 0.75, 1)
    images = images.mean((2, 3), keepdim=True).lerp(images, draw_strength(0.5, 1.5, 0.75, 1))
    images = images.clamp(0, 1) ** (2 ** draw_strength(-1, 1, 0.75, 0))
    images = images + draw_strength(0, 0.05, 0.5, 0) * draw_random(lambda: torch.randn(shape), device)
    return _blur_images(images, draw_strength(0.5, 1.5, 0.5, 1e-3)).clamp(0, 1)


def _blur_images(images: Tensor, sigma: Tensor) -> Tensor:
    offsets = torch.arange(-BLUR_RADIUS, BLUR_RADIUS + 1, device=images.device)
    kernels = (-((offsets / sigma.view(-1, 1, 1, 1)) ** 2) / 2).softmax(-1)
    planes = F.pad(images, [BLUR_RADIUS] * 4, mode="replicate").flatten(0, 1)
    for kernel in (kernels, kernels.mT):
        planes = F.conv2d(planes, kernel, groups=len(planes))
    return planes.view_as(images)
