"""The figures of the FDRNet paper: Grad-CAM, the task's metric against mu, and mu over training."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from tta_bench.core.sizes import ImageSize
from tta_bench.data.dataset import Sample
from tta_bench.metrics.definitions import get_metric
from tta_bench.models.checkpoint import CheckpointInfo
from tta_bench.models.detector import Detector
from tta_bench.models.fdrnet import Fdrnet
from tta_bench.models.grad_cam import compute_grad_cam
from tta_bench.training.validation import compute_validation_score

BRIGHTNESS_SHIFTS = (0.0, 0.2, -0.2)
DPI = 200

type Curve = Sequence[Sequence[float]]
type Pixels = NDArray[np.uint8]


def draw_grad_cam(network: Fdrnet, image: Tensor) -> Pixels:
    """Draw a (1, 3, H, W) image and its Grad-CAM maps at three brightnesses, as (height, width, 3) pixels."""
    images = torch.cat([(image + shift).clamp(0, 1) for shift in BRIGHTNESS_SHIFTS])
    figure = Figure(figsize=(10, 6.2), dpi=DPI, layout="constrained")
    panels = figure.subplots(len(images), 5, subplot_kw={"xticks": [], "yticks": []})
    for row, shift in enumerate(BRIGHTNESS_SHIFTS):
        panels[row, 0].imshow(images[row].permute(1, 2, 0).cpu().numpy())
        panels[row, 0].set_ylabel(f"brightness {shift:+g}")
    for column, (name, maps) in enumerate(compute_grad_cam(network, images)._asdict().items(), start=1):
        panels[0, column].set_title(name)
        # The gradient grows with the predicted area, so each map has its own scale.
        for row, evidence in enumerate(maps.cpu().numpy()):
            panels[row, column].imshow(evidence, cmap="viridis", vmin=0)
    return _rasterize_figure(figure)


def draw_score_against_mu(model: Detector, info: CheckpointInfo, test_samples: Sequence[Sample]) -> Pixels:
    """Draw the checkpoint's held-out search and, if `test_samples` is not empty, their score marked as an oracle."""
    curves: dict[str, Curve] = {}
    if info.candidate_scores:
        curves[f"held-out data, which chose {info.selected_candidate}"] = info.candidate_scores
    if test_samples:
        curves["test data (oracle: uses test labels)"] = _compute_oracle_curve(model, test_samples, info.size)
    metric = get_metric(None, info.task)
    return _draw_curves(curves, "mu", f"{metric.title} ({metric.unit})")


def draw_mu_over_training(info: CheckpointInfo, strategy: str) -> Pixels:
    """Draw the mu that each training epoch recorded, labelled with `strategy`."""
    curve = [(epoch, entry["mu"]) for epoch, entry in enumerate(info.history, start=1) if "mu" in entry]
    return _draw_curves({strategy: curve}, "epoch", "mu")


def _compute_oracle_curve(model: Detector, samples: Sequence[Sample], size: ImageSize) -> Curve:
    """Score mu from 0 to 1 in steps of 0.1, on a copy, so that test labels never change `model`."""
    model, curve = copy.deepcopy(model), []
    assert isinstance(model.network, Fdrnet)
    for step in range(11):
        model.network.select_candidate(step / 10)
        curve.append((step / 10, compute_validation_score(model, samples, size, next(model.parameters()).device)))
    return curve


def _draw_curves(curves: Mapping[str, Curve], x_label: str, y_label: str) -> Pixels:
    figure = Figure(figsize=(5.5, 3.6), dpi=DPI, layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    for label, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    axes.legend(frameon=False)
    return _rasterize_figure(figure)


def _rasterize_figure(figure: Figure) -> Pixels:
    buffer, (width, height) = FigureCanvasAgg(figure).print_to_buffer()  # type: ignore[no-untyped-call]
    return np.frombuffer(buffer, np.uint8).reshape(height, width, 4)[..., :3]
