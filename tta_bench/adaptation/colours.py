"""Refinement of a prediction from one image's own colours and edges."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_bench.adaptation.logits import compute_probabilities, is_binary

_SCALE = 2**16  # probabilities are summed as integers, which add up the same in any order on any device


def colour_evidence(image: Tensor, logits: Tensor, bins: int = 16) -> Tensor:
    """Return each pixel's logits of the classes among the pixels of similar colour.

    The classes' histograms are not scaled to equal mass, which would give each class some colour in every image.

    Args:
        image: (1, 3, H, W).
        logits: (1, C, H, W), which is also the shape of the result.
        bins: The number of histogram bins per colour channel.
    """
    low, high = image.amin(), image.amax()
    red, green, blue = ((image[0] - low) / (high - low + 1e-6) * bins).long().clamp(max=bins - 1).flatten(1)
    colours = (red * bins + green) * bins + blue
    if is_binary(logits):
        foreground = (logits.flatten().sigmoid() * _SCALE).round().long()
        weights = torch.stack([_SCALE - foreground, foreground])
    else:
        weights = (compute_probabilities(logits).reshape(-1, len(colours)) * _SCALE).round().long()
    histograms = colours.new_zeros(len(weights), bins**3).scatter_add_(1, colours.expand_as(weights), weights)
    histograms = histograms.view(-1, bins, bins, bins)
    for _ in range(3):  # smooth over neighbouring colours, one axis at a time
        padded = F.pad(histograms, (1, 1))
        histograms = (padded[..., :-2] + 2 * histograms + padded[..., 2:]).permute(0, 3, 1, 2)
    masses: Tensor = (histograms.flatten(1) / _SCALE + 1e-3).log()
    return (masses[1:] - masses[:1] if is_binary(logits) else masses)[:, colours].view_as(logits)


def guided_filter(image: Tensor, maps: Tensor, radius: int, eps: float = 1e-3) -> Tensor:
    """Apply He et al.'s guided filter: in each window, `maps` becomes a linear function of the image's brightness.

    Args:
        image: (N, 3, H, W), the guide.
        maps: (N, C, H, W), which is also the shape of the result.
        radius: Half the window's side, in pixels.
        eps: The regularization of each window's variance.
    """

    def build_window_matrix(length: int) -> Tensor:
        pixels = torch.arange(length, device=image.device)
        return F.normalize(((pixels[:, None] - pixels).abs() <= radius).float(), p=1)

    rows, columns = map(build_window_matrix, image.shape[2:])

    def average_windows(values: Tensor) -> Tensor:
        return rows @ values @ columns.T

    grey = image.mean(1, keepdim=True)
    mean_grey, mean_maps = average_windows(grey), average_windows(maps)
    covariance = average_windows(grey * maps) - mean_grey * mean_maps
    slope = covariance / (average_windows(grey * grey) - mean_grey**2 + eps)
    return average_windows(slope) * grey + average_windows(mean_maps - slope * mean_grey)
