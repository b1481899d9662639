"""Grad-CAM of FDRNet's decomposed features."""

import torch
from torch import Tensor

from tta_bench.models.fdrnet import Fdrnet, Features


def compute_grad_cam(network: Fdrnet, images: Tensor) -> Features:
    """Compute each kind of feature's evidence for the pixels that are predicted as foreground.

    Args:
        network: An FDRNet with branches, for a binary task.
        images: (N, 3, H, W) in [0, 1].

    Returns:
        One non-negative (N, h, w) map per kind of feature.
    """
    with torch.enable_grad():
        features = network.decoder.compute_features(network.encoder(images.clone().requires_grad_()))
        gradients = torch.autograd.grad(network.decoder.classify(features.reweighted).relu().sum(), features)
    weighted_maps = (
        maps.detach() * gradient.mean((2, 3), keepdim=True) for maps, gradient in zip(features, gradients, strict=True)
    )
    return Features(*(maps.sum(1).relu() for maps in weighted_maps))
