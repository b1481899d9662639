"""The eager session: resets, seeds, shared passes and cost of one method over one model."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, SupportsInt

import torch
from torch import Tensor

from tta_bench.adaptation.adapter import (
    Adapter,
    defines_loss,
    descend_on_logits,
    get_notes,
    overrides_hook,
    takes_steps,
)
from tta_bench.adaptation.logits import use_logit_count
from tta_bench.core.errors import NotApplicable
from tta_bench.engine.cost import Cost, Measurement, read_cost
from tta_bench.engine.seeding import Seeder
from tta_bench.engine.source_model import SourceModel


@dataclass(frozen=True)
class Prediction:
    """The logits of one batch.

    Attributes:
        epochs: The epochs that the logits stand for.
        logits: (N, C, H, W), which may still be queued on the device.
        read_cost: Returns the cost per image of reaching these logits alone. On a GPU it waits for them.
    """

    epochs: range
    logits: Tensor
    read_cost: Callable[[], Cost]


class SessionInterface(Protocol):
    """What a protocol drives. `Session` documents each member."""

    @property
    def is_stateless(self) -> bool: ...
    def reset(self) -> Measurement: ...
    def adapt(self, images: Tensor, key: object) -> Measurement: ...
    def predict(self, images: Tensor, key: object) -> tuple[Tensor, Measurement]: ...
    def predict_and_adapt(self, images: Tensor, key: object) -> tuple[Tensor, Measurement]: ...
    def run_episodes(self, inputs: Iterable[tuple[str, Tensor]], epochs: range) -> Iterator[Iterable[Prediction]]: ...


class Session:
    """Run one method over one model, without synchronizing the device.

    A `key` names a call, and decides its random draws together with `seed`. Images are (N, 3, H, W) in [0, 1].
    Logits are (N, C, H, W), where C is the `logit_count` of the model's task.

    Raises:
        NotApplicable: The task has more than two classes, and the method does not declare that it supports them.
    """

    adapter: Adapter

    def __init__(self, source: SourceModel, method: type[Adapter], options: Any, seed: int) -> None:
        self.logit_count = source.model.task.logit_count
        if self.logit_count > 1 and not method.supports_multiclass and method is not Adapter:
            raise NotApplicable(
                f"the task has {self.logit_count} classes, and the method does not declare `supports_multiclass = True`"
            )
        self.source, self.method, self.options, self.seed = source, method, options, seed
        self.seeder = Seeder(seed)
        self.prepared: Any = None
        self._earlier_notes: tuple[str, ...] = ()
        # Both follow from the hooks that the class defines, so no method can claim either wrongly.
        self.is_stateless = not takes_steps(method)
        self.shares_passes = defines_loss(method) and not any(
            overrides_hook(method, hook) for hook in ("adapt", "predict")
        )

    @property
    def notes(self) -> tuple[str, ...]:
        """The distinct notes of every episode so far."""
        current_notes = get_notes(self.adapter) if hasattr(self, "adapter") else ()
        return tuple(dict.fromkeys((*self._earlier_notes, *current_notes)))

    def prepare(self, source_images: Iterable[Tensor]) -> None:
        """Run the method's `prepare` on the source model, and keep its result for every later adapter."""
        self.source.snapshot.restore()
        with self.seeder.seed_call(("prepare",)), use_logit_count(self.logit_count):
            self.prepared = self.method(self.source.model, self.options).prepare(source_images)

    def release_adapter(self) -> None:
        """Restore the source model, and drop the adapter with all its state but its notes."""
        self._earlier_notes = self.notes
        vars(self).pop("adapter", None)
        self.source.snapshot.restore()

    def reset(self, key: object = None) -> Measurement:
        """Restore the source model and set up a new adapter. Raise `NotApplicable` where the method does."""
        self.release_adapter()
        with self._run_hook("setup", key) as measurement:
            self.adapter = self.method(self.source.model, self.options, self.prepared)
            self.adapter.setup()
        return measurement

    def adapt(self, images: Tensor, key: object, logits: Tensor | None = None) -> Measurement:
        """Take one step. `logits` is its forward pass, where a prediction has already made that."""
        with self._run_hook("adapt", key) as measurement:
            if logits is None:
                self.adapter.adapt(images.clone())
            else:
                descend_on_logits(self.adapter, logits)
        return measurement

    def predict(self, images: Tensor, key: object, *, keep_graph: bool = False) -> tuple[Tensor, Measurement]:
        """Return (N, C, H, W) float32 logits, with their autograd graph if `keep_graph`.

        Raises:
            TypeError: The method returned something else.
        """
        with self._run_hook("predict", key, enable_grad=keep_graph) as measurement:
            logits = self.adapter.predict(images.clone())
        leading_shape = len(images), self.logit_count
        if not isinstance(logits, Tensor) or logits.shape[:-2] != leading_shape or not logits.is_floating_point():
            actual = f"{logits.dtype} {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
            raise TypeError(f"predict must return logits of shape (N, {self.logit_count}, H, W), not {actual}")
        return logits.float(), measurement

    def predict_and_adapt(self, images: Tensor, key: object) -> tuple[Tensor, Measurement]:
        """Predict, then take one step, which descends on that same forward pass if `shares_passes`."""
        logits, prediction = self.predict(images, key, keep_graph=self.shares_passes)
        predicted_logits = logits.detach().clone()  # a loss may write to its argument
        step = self.adapt(images, key, logits if self.shares_passes else None)
        forward_passes = prediction.forward_passes + step.forward_passes
        backward_passes = prediction.backward_passes + step.backward_passes
        return predicted_logits, Measurement(prediction.start, step.end, forward_passes, backward_passes)

    def run_episode(self, images: Tensor, name: str, epochs: range) -> Iterator[Prediction]:
        """Reset, adapt to `images` alone, and yield the prediction at each of `epochs`."""
        measurements = [self.reset(name)]
        if self.is_stateless:
            logits, measurement = self.predict(images, name)
            yield Prediction(epochs, logits, partial(read_cost, (*measurements, measurement)))
            return
        shared_logits = None
        for epoch in range(1, epochs[-1] + 1):
            measurements.append(self.adapt(images, (name, epoch), shared_logits))
            shared_logits = None
            if epoch in epochs:
                keep_graph = self.shares_passes and epoch < epochs[-1]
                logits, measurement = self.predict(images, (name, epoch), keep_graph=keep_graph)
                read_total = partial(read_cost, (*measurements, measurement))
                yield Prediction(range(epoch, epoch + 1), logits.detach(), read_total)
                if keep_graph:
                    shared_logits = logits
                    measurements.append(measurement)

    def run_episodes(self, inputs: Iterable[tuple[str, Tensor]], epochs: range) -> Iterator[Iterable[Prediction]]:
        """Yield the predictions of one episode for each name and images of `inputs`, in order."""
        return (self.run_episode(images, name, epochs) for name, images in inputs)

    @contextmanager
    def use_seeder(self, seeder: Seeder) -> Generator[None]:
        """Seed the block's calls through `seeder`."""
        previous, self.seeder = self.seeder, seeder
        try:
            yield
        finally:
            self.seeder = previous

    @contextmanager
    def _run_hook(self, hook: str, key: object, *, enable_grad: bool = True) -> Generator[Measurement]:
        with (
            self.seeder.seed_call((hook, key)),
            torch.set_grad_enabled(enable_grad),
            use_logit_count(self.logit_count),
            self.source.pass_counter.measure_cost(self.source.device) as measurement,
        ):
            yield measurement


def run_stream_batch(
    session: SessionInterface, images: Tensor, name: str, step_count: int, *, predicts_before: bool
) -> tuple[Tensor, list[Measurement]]:
    """Take `step_count` steps on one batch of a stream, and return its logits and the measurement of each call.

    The prediction is made after the steps, or before the last one if `predicts_before`.
    """
    step_keys = [] if session.is_stateless else [(name, step) for step in range(1, step_count + 1)]
    if predicts_before and step_keys:
        measurements = [session.adapt(images, key) for key in step_keys[:-1]]
        logits, measurement = session.predict_and_adapt(images, step_keys[-1])
    else:
        measurements = [session.adapt(images, key) for key in step_keys]
        logits, measurement = session.predict(images, name)
    return logits, [*measurements, measurement]


def check_finite(is_finite: SupportsInt) -> None:
    """Raise FloatingPointError unless `is_finite`, the value of `logits.isfinite().all()`, is true."""
    if not is_finite:
        raise FloatingPointError("the method gave non-finite logits")
