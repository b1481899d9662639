"""What a method's calls cost: time, and passes through the model."""

from collections.abc import Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tta_bench.backends.timing import Timestamp
from tta_bench.models.detector import Detector


@dataclass(frozen=True)
class Cost:
    """Seconds, and passes of one image through the model."""

    seconds: float = 0
    forward_passes: float = 0
    backward_passes: float = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.seconds + other.seconds,
            self.forward_passes + other.forward_passes,
            self.backward_passes + other.backward_passes,
        )

    def __truediv__(self, divisor: float) -> Cost:
        return Cost(self.seconds / divisor, self.forward_passes / divisor, self.backward_passes / divisor)


@dataclass
class Measurement:
    """The cost of one call, whose device work may still be queued."""

    start: Timestamp
    end: Timestamp
    forward_passes: int = 0
    backward_passes: int = 0


def read_cost(measurements: Iterable[Measurement]) -> Cost:
    """Return the total cost. On a GPU this waits for the measured work."""
    costs = (
        Cost(call.end.get_seconds_since(call.start), call.forward_passes, call.backward_passes) for call in measurements
    )
    return sum(costs, Cost())


class PassCounter:
    """Count the images that pass through a model or a copy of it, called whole or by its encoder and decoder."""

    def __init__(self, model: Detector) -> None:
        self.forward_passes = self.backward_passes = 0
        self._depth = 0
        self._image_count = 0  # of the latest forward pass
        self._backward_ids: set[int] = set()  # the backward calls that have reached it

        # Functions, not bound methods, so that a deep copy of the model counts here too.
        def start_pass(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            if not self._depth:
                images = next((value for value in inputs if isinstance(value, Tensor)), None)
                self._image_count, self._backward_ids = 1 if images is None else len(images), set()
                self.forward_passes += self._image_count
                # A loss on inner statistics reaches a learned input without passing through any output.
                self._watch_gradients(images)
            self._depth += 1

        def end_pass(module: nn.Module, inputs: object, outputs: object) -> None:
            self._depth = max(0, self._depth - 1)
            self._watch_gradients(outputs)

        def watch_decoder(module: nn.Module, inputs: object, outputs: object) -> None:
            self._watch_gradients(outputs)

        for module in filter(_accepts_hooks, (model, model.encoder)):
            module.register_forward_pre_hook(start_pass)
            module.register_forward_hook(end_pass, always_call=True)
        decoder: Any = getattr(model.network, "decoder", None)
        if _accepts_hooks(decoder):
            decoder.register_forward_hook(watch_decoder)

    @contextmanager
    def measure_cost(self, device: torch.device) -> Generator[Measurement]:
        """Yield a measurement of the block, which is complete when the block ends."""
        start, forward_passes, backward_passes = Timestamp(device), self.forward_passes, self.backward_passes
        measurement = Measurement(start, start)
        yield measurement
        measurement.end = Timestamp(device)
        measurement.forward_passes = self.forward_passes - forward_passes
        measurement.backward_passes = self.backward_passes - backward_passes

    def _watch_gradients(self, values: object) -> None:
        image_count, backward_ids = self._image_count, self._backward_ids

        def count_backward(gradient: Tensor) -> None:
            if (backward_id := torch._C._current_graph_task_id()) not in backward_ids:
                backward_ids.add(backward_id)
                self.backward_passes += image_count

        for value in tree_leaves(values):
            if isinstance(value, Tensor) and value.grad_fn is not None:
                value.register_hook(count_backward)


def _accepts_hooks(module: object) -> bool:
    return isinstance(module, nn.Module) and not isinstance(module, torch.jit.ScriptModule)
