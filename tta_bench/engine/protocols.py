"""Evaluation protocols: batch order, adaptation steps and reset points. They receive images only, never masks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tta_bench.backends.devices import to_float_images
from tta_bench.backends.pipeline import prefetch_tensors
from tta_bench.core.protocols import ProtocolSpec
from tta_bench.engine.cost import Cost, Measurement, read_cost
from tta_bench.engine.session import Prediction, SessionInterface, run_stream_batch

type Predictions = Iterator[tuple[Batch, Prediction]]


@dataclass(frozen=True)
class Batch:
    """Images that a method receives together.

    Attributes:
        rows: Their indices in the cell's records.
        name: A seed input of the batch's random draws.
        load_pixels: Returns them as (N, H, W, 3) bytes on the host. It may run on any thread.
        is_adapted: False for the last stage of a continual run, which is only predicted.
    """

    rows: Sequence[int]
    name: str
    load_pixels: Callable[[], Tensor]
    is_adapted: bool = True

    def load_images(self, device: torch.device) -> Tensor:
        """Return the (N, 3, H, W) images in [0, 1] on `device`."""
        return to_float_images(self.load_pixels().to(device))


def run_protocol(
    protocol: ProtocolSpec,
    session: SessionInterface,
    batches: Sequence[Batch],
    epochs: range,
    device: torch.device,
    *,
    predicts_before: bool = False,
) -> Predictions:
    """Yield each batch with its prediction for each of `epochs`. Batches come in order, once per pass.

    With `predicts_before`, a streaming protocol predicts each batch before its last step instead of after it.
    """
    if protocol.is_streaming:
        return _run_stream(session, batches, epochs, device, predicts_before)
    return (_run_episodic if protocol.is_episodic else _run_offline)(session, batches, epochs, device)


def _load_batches(batches: Sequence[Batch], device: torch.device) -> Iterator[tuple[Batch, Tensor]]:
    for batch, pixels in prefetch_tensors(lambda batch: batch.load_pixels(), batches, device):
        yield batch, to_float_images(pixels)


def _read_cost_per_image(measurements: Sequence[Measurement], image_count: int, earlier_cost: Cost) -> Cost:
    return earlier_cost + read_cost(measurements) / image_count


def _run_episodic(
    session: SessionInterface, batches: Sequence[Batch], epochs: range, device: torch.device
) -> Predictions:
    """Adapt to each image alone, from the source model, and predict after each step."""
    inputs = ((batch.name, images) for batch, images in _load_batches(batches, device))
    for batch, predictions in zip(batches, session.run_episodes(inputs, epochs), strict=True):
        yield from ((batch, prediction) for prediction in predictions)


def _run_offline(
    session: SessionInterface, batches: Sequence[Batch], epochs: range, device: torch.device
) -> Predictions:
    """Adapt in passes over the whole set, and predict the whole set after each."""
    image_count = sum(len(batch.rows) for batch in batches)
    adaptation_cost = read_cost([session.reset()]) / image_count
    for reached in [epochs] if session.is_stateless else [range(epoch, epoch + 1) for epoch in epochs]:
        if not session.is_stateless:
            steps = (
                session.adapt(images, (batch.name, reached[0])) for batch, images in _load_batches(batches, device)
            )
            adaptation_cost += read_cost(list(steps)) / image_count
        for batch, images in _load_batches(batches, device):
            logits, measurement = session.predict(images, (batch.name, reached[0]))
            read_total = partial(_read_cost_per_image, [measurement], len(batch.rows), adaptation_cost)
            yield batch, Prediction(reached, logits, read_total)


def _run_stream(
    session: SessionInterface, batches: Sequence[Batch], epochs: range, device: torch.device, predicts_before: bool
) -> Predictions:
    """Take each batch once, for its steps and its prediction."""
    measurements = [session.reset()]
    for batch, images in _load_batches(batches, device):
        step_count = epochs[-1] if batch.is_adapted else 0
        logits, calls = run_stream_batch(session, images, batch.name, step_count, predicts_before=predicts_before)
        read_total = partial(_read_cost_per_image, [*measurements, *calls], len(batch.rows), Cost())
        yield batch, Prediction(epochs, logits, read_total)
        measurements = []
