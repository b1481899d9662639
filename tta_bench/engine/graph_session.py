"""The graph session: a `Session`'s work as CUDA graph replays, each kind checked against eager runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Self

from torch import Tensor

from tta_bench.backends.graphs import GRAPH_STREAMS
from tta_bench.engine.cost import Measurement
from tta_bench.engine.replayed_episodes import EpisodeInput, ReplayedEpisodes
from tta_bench.engine.replayed_steps import CallResult, ReplayedCall
from tta_bench.engine.session import Prediction, Session


class GraphSession:
    """A `SessionInterface` over an eager session. Any call may raise ReplayError, after which no result is valid.

    Call `record_episode` and `capture_episodes` before `run_episodes`, and `verify_replay` after the last prediction.
    """

    def __init__(self, session: Session) -> None:
        self._session, device = session, session.source.device
        self._create_stream = partial(GRAPH_STREAMS[device.type], device)
        self._stream = self._create_stream()
        self._episodes: ReplayedEpisodes | None = None
        self._last_inputs: Sequence[EpisodeInput] = ()
        self._calls: dict[str, ReplayedCall] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stream.synchronize()
        self._calls = {}
        if self._episodes:
            self._episodes.close()

    @property
    def is_stateless(self) -> bool:
        """See `Session`."""
        return self._session.is_stateless

    @property
    def concurrency(self) -> int:
        """The number of episodes that run at once."""
        return self._episodes.concurrency if self._episodes else 1

    def record_episode(self, first_input: EpisodeInput, epochs: range) -> None:
        """Run one episode eagerly, as the pattern for `capture_episodes`."""
        self._episodes = ReplayedEpisodes(self._session, self._create_stream, epochs, first_input)

    def capture_episodes(
        self, max_concurrency: int, first_inputs: Sequence[EpisodeInput], last_input: EpisodeInput
    ) -> None:
        """Capture the recorded episode on each replica, and verify it on `first_inputs`.

        `verify_replay` repeats the verification on `last_input`.
        """
        assert self._episodes
        self._episodes.add_replicas(max_concurrency)
        self._episodes.verify_replay(first_inputs)
        self._last_inputs = [last_input]

    def run_episodes(self, inputs: Iterable[EpisodeInput], epochs: range) -> Iterator[Iterable[Prediction]]:
        """See `Session`. `epochs` are those that were recorded."""
        assert self._episodes
        return self._episodes.run_episodes(inputs)

    def reset(self) -> Measurement:
        """See `Session`. A new adapter has new state, so its calls are captured again."""
        session = self._session

        def call_adapt(images: Tensor, key: object) -> CallResult:
            return [], session.adapt(images, key)

        def call_predict(predict: Callable[..., tuple[Tensor, Measurement]], images: Tensor, key: object) -> CallResult:
            logits, measurement = predict(images, key)
            return [logits], measurement

        self._calls = {
            "adapt": ReplayedCall(session, self._stream, call_adapt),
            "predict": ReplayedCall(session, self._stream, partial(call_predict, session.predict)),
            "predict_and_adapt": ReplayedCall(session, self._stream, partial(call_predict, session.predict_and_adapt)),
        }
        with self._stream.activate():
            measurement = session.reset()
        self._stream.join()
        return measurement

    def adapt(self, images: Tensor, key: object) -> Measurement:
        """See `Session`."""
        return self._run_call("adapt", images, key)[1]

    def predict(self, images: Tensor, key: object) -> tuple[Tensor, Measurement]:
        """See `Session`."""
        (logits,), measurement = self._run_call("predict", images, key)
        return logits, measurement

    def predict_and_adapt(self, images: Tensor, key: object) -> tuple[Tensor, Measurement]:
        """See `Session`."""
        (logits,), measurement = self._run_call("predict_and_adapt", images, key)
        return logits, measurement

    def verify_replay(self) -> None:
        """Compare replay with eager runs on the last images. Raise ReplayError if they differ."""
        if self._episodes:
            self._episodes.verify_replay(self._last_inputs)
        with self._stream.activate():
            for call in self._calls.values():
                call.verify_replay()
        self._stream.join()

    def _run_call(self, hook: str, images: Tensor, key: object) -> CallResult:
        with self._stream.activate(images):
            outputs, measurement = self._calls[hook].run(images, key)
        self._stream.join(*outputs)
        return outputs, measurement
