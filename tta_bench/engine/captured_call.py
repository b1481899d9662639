"""One call of a session as a graph, and the comparison of its replays with eager runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tta_bench.backends.graphs import GraphStream
from tta_bench.backends.timing import collect_timestamps
from tta_bench.engine.seeding import DrawRequest, RecordingSeeder, ReplaySeeder
from tta_bench.engine.session import Session

MAX_REPEATS = 4
NOISE_FACTOR = 2  # the distance between two runs is itself random where kernels add in no fixed order
REPLAY_NOISE_FACTOR = 10  # only has to separate the noise of kernels from a change of their inputs


class ReplayError(Exception):
    """A replay cannot be trusted, so the cell must run eagerly. The message says why."""


@dataclass(frozen=True)
class Recording:
    """The inputs of one eager call, from which that call is captured."""

    images: Tensor
    key: object
    draw_requests: Sequence[DrawRequest]


def record_call[Result](
    session: Session, call: Callable[[], Result], images: Tensor, key: object
) -> tuple[Result, Recording]:
    """Run `call`, which uses `session`, `images` and `key`, and record its random draws.

    Raises:
        ReplayError: It drew outside `draw_random`.
    """
    seeder = RecordingSeeder(session.seed, session.source.device)
    with session.use_seeder(seeder):
        result = call()
    if seeder.detect_unrecorded_draw():
        raise ReplayError(RecordingSeeder.UNRECORDED_DRAW)
    return result, Recording(images, key, seeder.requests)


class CapturedCall[Result]:
    """`call(images)` as a graph. Each replay overwrites the tensors of `result`."""

    def __init__(
        self, session: Session, stream: GraphStream, call: Callable[[Tensor], Result], recording: Recording
    ) -> None:
        self._images = recording.images.clone()
        self._seeder = ReplaySeeder(session.seed, recording.draw_requests, recording.key, session.source.device)
        # Each replay records the event of every captured timestamp, and the graph does not own those events.
        with session.use_seeder(self._seeder), collect_timestamps() as self._timestamps:
            self._graph, self.result = stream.capture(lambda: call(self._images))

    def accepts(self, images: Tensor) -> bool:
        """Return whether `images` have the captured shape."""
        return images.shape == self._images.shape

    def replay(self, images: Tensor, key: object) -> Result:
        """Queue the call for `images` and `key` on the current stream."""
        self._images.copy_(images)
        self._seeder.refill_buffers(key)
        self._graph.replay()
        return self.result


class EagerReference:
    """The outputs of one call in eager runs. `run_eagerly` is repeated only while a replay differs from them."""

    def __init__(self, outputs: Sequence[Tensor], run_eagerly: Callable[[], Sequence[Tensor]]) -> None:
        self._outputs, self._run_eagerly = outputs, run_eagerly
        self._eager_distances: list[float] = []

    def check_replay(self, outputs: Sequence[Tensor], repeat_replay: Callable[[], Sequence[Tensor]]) -> None:
        """Raise ReplayError if a replay's `outputs` differ from the eager ones by more than the noise of kernels.

        That noise shows both between eager runs and between replays, which `repeat_replay` gives. Variation between
        eager runs alone comes from Python, as from an unseeded generator, and the graph holds it as a constant.
        """
        distance = _compute_distance(outputs, self._outputs)
        while not distance <= NOISE_FACTOR * max(self._eager_distances, default=0):
            if len(self._eager_distances) == MAX_REPEATS:
                raise ReplayError(
                    f"a replay differs from an eager run by {distance:.3g}, "
                    f"and two eager runs by at most {max(self._eager_distances):.3g}"
                )
            self._eager_distances.append(_compute_distance(self._run_eagerly(), self._outputs))
        replay_distances = (_compute_distance(repeat_replay(), outputs) for _ in range(MAX_REPEATS))
        if distance and not any(distance <= REPLAY_NOISE_FACTOR * noise for noise in replay_distances):
            raise ReplayError(
                f"a replay differs from an eager run by {distance:.3g}, and only eager runs vary that much: "
                "it depends on Python state or on an unseeded generator"
            )


def _compute_distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """Return the sum of absolute differences over all tensors."""
    first_values, second_values = (
        torch.cat([tensor.flatten().float() for tensor in tensors]) for tensors in (first, second)
    )
    return float(torch.where(first_values == second_values, 0, first_values - second_values).abs().sum())
