"""The formulas of the methods in plain torch, written with none of the package's helpers.

Logits have one channel per class, so a binary network's logit z is (0, z).
"""

import torch
from tiny import build_tiny_detector
from torch import nn
from torch.nn import functional as F

from tta_bench.core.tasks import SHADOW_TASK


class LiteralNorm(nn.Module):
    """`test_weight` 1 is training-mode BatchNorm, through whose statistics gradients flow."""

    def __init__(self, layer, test_weight, detach, correction):
        super().__init__()
        self.weight, self.bias, self.test_weight, self.detach = layer.weight, layer.bias, test_weight, detach
        self.source_mean, self.source_variance = layer.running_mean, layer.running_var
        self.correction = correction

    def forward(self, maps):
        own = maps.detach() if self.detach else maps
        mean = self.test_weight * own.mean((0, 2, 3)) + (1 - self.test_weight) * self.source_mean
        variance = (
            self.test_weight * own.var((0, 2, 3), correction=self.correction)
            + (1 - self.test_weight) * self.source_variance
        )
        self.last = maps, mean, variance
        shape = (-1, 1, 1)
        normalised = (maps - mean.view(shape)) / (variance.view(shape) + 1e-5).sqrt()
        return normalised * self.weight.view(shape) + self.bias.view(shape)


def build_model(test_weight, detach=False, encoder_only=False, correction=0, task=SHADOW_TASK):
    """The tiny detector in float64."""
    model = build_tiny_detector(task=task).double().network
    for block in [*model.encoder] if encoder_only else [*model.encoder, model.decoder]:
        block[1] = LiteralNorm(block[1], test_weight, detach, correction)
    return model


def expand_logits(logits):
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def compute_logits(network, images):
    return expand_logits(F.interpolate(network(images.double()), size=images.shape[2:], mode="bilinear"))


def list_norm_parameters(network):
    return [p for layer in network.modules() if isinstance(layer, LiteralNorm) for p in layer.parameters()]


def compute_entropy(p):
    return -torch.xlogy(p, p).sum(-3, keepdim=True)


def add_to_parameters(parameters, steps, scale=1.0):
    with torch.no_grad():
        for parameter, step in zip(parameters, steps, strict=True):
            parameter += scale * step


def apply_first_adam_step(parameters, gradients, lr):
    add_to_parameters(parameters, [g / (g.abs() + 1e-8) for g in gradients], -lr)


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def sample_affine(maps, scale, offset):
    """`maps` read at `scale * u + offset`, and where that lies inside them. Both are (N, 2), rows first."""
    theta = torch.zeros(len(maps), 2, 3, dtype=torch.float64)
    theta[:, 0, 0], theta[:, 1, 1], theta[:, 0, 2], theta[:, 1, 2] = (
        scale[:, 1],
        scale[:, 0],
        offset[:, 1],
        offset[:, 0],
    )
    grid = F.affine_grid(theta, maps.shape, align_corners=False)
    read = F.grid_sample(maps.double(), grid, padding_mode="border", align_corners=False)
    return read, (grid.abs() <= 1).all(-1)[:, None]


def compute_aligned_logits(network, images, views):
    """The logits of each image's view at the image's pixels, and which pixels the view saw."""
    logits = compute_logits(network, sample_affine(images, views.scale, views.offset)[0])
    return sample_affine(logits, 1 / views.scale, -views.offset / views.scale)


def compute_view_logits(network, images):
    logits, size = [], images.shape[2:]
    for scale in (1, 0.75, 1.25):
        scaled = F.interpolate(images, size=[round(side * scale) for side in size], mode="bilinear")
        for one in (compute_logits(network, scaled), compute_logits(network, scaled.flip(3)).flip(3)):
            logits.append(F.interpolate(one, size=size, mode="bilinear"))
    return torch.stack(logits)


def apply_prompt(image, multiplier):
    """The centre of the shifted amplitude spectrum, multiplied."""
    spectrum = torch.fft.fftshift(torch.fft.fft2(image.double()), (-2, -1))
    side, (height, width) = multiplier.shape[-1], image.shape[-2:]
    top, left = height // 2 - side // 2, width // 2 - side // 2
    padded = F.pad(multiplier, (left, width - left - side, top, height - top - side), value=1)
    changed = torch.polar(torch.ones_like(spectrum.real), spectrum.angle()) * spectrum.abs() * padded
    low = spectrum.abs()[..., top : top + side, left : left + side]
    return torch.fft.ifft2(torch.fft.ifftshift(changed, (-2, -1))).real, low
