"""Normalization layers and their statistics. Layers are configured in place: timm's may include an activation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from tta_bench.core.errors import NotApplicable

type Statistics = dict[nn.Module, tuple[Tensor, Tensor]]  # mean and variance by layer


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    """Return every BatchNorm layer of `model`."""
    return [layer for layer in model.modules() if isinstance(layer, BatchNorm)]


def norm_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the scale and shift of every BatchNorm, LayerNorm and GroupNorm layer."""
    layers = (layer for layer in model.modules() if isinstance(layer, BatchNorm | nn.LayerNorm | nn.GroupNorm))
    return [parameter for layer in layers for parameter in layer.parameters(recurse=False)]


def _has_one_value_per_channel(batch: Tensor) -> bool:
    """Such a batch, as after global pooling of one image, has no variance, so the source statistics are used."""
    return batch.numel() == batch.shape[1]


def _use_source_statistics(source: tuple[Any, Any], layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if _has_one_value_per_channel(inputs[0]):
        layer.running_mean, layer.running_var = source


def _clear_statistics(layer: Any, *unused: object) -> None:
    if layer.running_mean is not None:
        layer.running_mean = layer.running_var = None


def use_batch_statistics(model: nn.Module) -> None:
    """Make every BatchNorm layer of `model` normalize each batch by its own statistics, and keep none."""
    for layer in batch_norms(model):
        layer.track_running_stats = False
        layer.register_forward_pre_hook(partial(_use_source_statistics, (layer.running_mean, layer.running_var)))
        layer.register_forward_hook(_clear_statistics)
        _clear_statistics(layer)


@contextmanager
def drifting_statistics(model: nn.Module, momentum: float = 0.1) -> Iterator[None]:
    """Put BatchNorm alone in training mode within the block, so that its running statistics move by `momentum`."""
    layers = batch_norms(model)
    for layer in layers:
        layer.training, layer.momentum = True, momentum
    try:
        yield
    finally:
        for layer in layers:
            layer.training = False


class BlendedStatistics:
    """Make BatchNorm use a blend of the source's and the batch's mean and variance, without keeping state.

    No gradient flows through the statistics.

    Args:
        model: Its BatchNorm layers are configured in place.
        prior: The source statistics have the weight `prior / (prior + n)` for a batch of `n` images.
        source_weight: That weight, given directly. It overrides `prior`.
        unbiased: Blend the batch's unbiased variance, as BatchNorm's running statistics hold it.

    Raises:
        NotApplicable: No layer of `model` has running statistics.
    """

    def __init__(
        self, model: nn.Module, prior: float = 0, source_weight: float | None = None, *, unbiased: bool = False
    ) -> None:
        self.prior, self.source_weight, self.unbiased = prior, source_weight, unbiased
        tracking = (layer for layer in batch_norms(model) if layer.running_mean is not None)
        self.source: dict[nn.Module, Any] = {layer: (layer.running_mean, layer.running_var) for layer in tracking}
        if not self.source:
            raise NotApplicable("the model has no BatchNorm statistics to adapt")
        self._fixed: Statistics | None = None
        self._recorded: Statistics | None = None
        for layer in self.source:
            layer.register_forward_pre_hook(self._blend_statistics)
            layer.register_forward_hook(self._restore_statistics)

    @contextmanager
    def at(self, source_weight: float, statistics: Statistics | None = None) -> Iterator[None]:
        """Use `source_weight` within the block, and blend `statistics` in place of each layer's input's, if given."""
        previous = self.source_weight, self._fixed
        self.source_weight, self._fixed = source_weight, statistics
        try:
            yield
        finally:
            self.source_weight, self._fixed = previous

    def measure_statistics(self, model: Callable[[Tensor], object], images: Tensor) -> Statistics:
        """Return each layer's input mean and variance in one pass of `images` that uses batch statistics alone."""
        recorded: Statistics = {}
        self._recorded = recorded
        try:
            with self.at(source_weight=0):
                model(images)
        finally:
            self._recorded = None
        return recorded

    def _blend_statistics(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        batch = inputs[0].detach()
        weight = self.prior / (self.prior + len(batch)) if self.source_weight is None else self.source_weight
        if weight == 1 or _has_one_value_per_channel(batch):
            return
        if self._fixed is not None:
            mean, variance = self._fixed.get(layer, self.source[layer])
        else:
            # BatchNorm's own kernel equals the biased var_mean, and is several times faster on channels-last maps.
            mean, biased = torch.batch_norm_update_stats(batch.float(), None, None, 0.0)
            variance = biased * (batch.numel() / (batch.numel() - len(mean))) if self.unbiased else biased
            if self._recorded is not None:
                # As in training mode: record `variance`, and normalize by the biased one.
                self._recorded[layer], variance = (mean, variance), biased
        source_mean, source_variance = self.source[layer]
        layer.running_mean, layer.running_var = mean.lerp(source_mean, weight), variance.lerp(source_variance, weight)

    def _restore_statistics(self, layer: nn.Module, inputs: object, output: object) -> None:
        layer.running_mean, layer.running_var = self.source[layer]
