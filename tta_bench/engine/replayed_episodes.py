"""Whole episodes as graph replays, on several replicas of the model at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor

from tta_bench.backends.graphs import GraphStream
from tta_bench.engine.capture_check import warm_up_session
from tta_bench.engine.captured_call import CapturedCall, EagerReference, Recording, record_call
from tta_bench.engine.cost import Cost
from tta_bench.engine.session import Prediction, Session

type EpisodeInput = tuple[str, Tensor]  # the name and the images


class _Replica:
    """A copy of the model with its own stream, memory pool and captured episode."""

    def __init__(self, session: Session, stream: GraphStream, recording: Recording, epochs: range) -> None:
        self.stream, self._session = stream, session
        with stream.activate(recording.images):
            warm_up_session(session, recording.images)  # cuBLAS allocates its workspace for this stream
            # Setup and the optimizer's first step are captured too, so each replay starts from a fresh optimizer.
            self._episode = CapturedCall(
                session, stream, lambda images: list(session.run_episode(images, str(recording.key), epochs)), recording
            )
        self._logits: list[Tensor] = []

    def submit_episode(self, name: str, images: Tensor) -> None:
        with self.stream.activate(images):
            self._logits = [prediction.logits.clone() for prediction in self._episode.replay(images, name)]

    def collect_episode(self) -> list[Prediction]:
        """Wait for the submitted episode. Its cost is read now, since the next replay records its events again."""
        self.stream.synchronize()
        self.stream.join(*self._logits)
        return [
            Prediction(captured.epochs, logits, partial(_get_cost, captured.read_cost()))
            for captured, logits in zip(self._episode.result, self._logits, strict=True)
        ]

    def release_graph(self) -> None:
        """Drop every reference into the graph's memory pool."""
        self.stream.synchronize()
        self._session.source.snapshot.restore()
        del self._episode, self._session


def _get_cost(cost: Cost) -> Cost:
    return cost


class ReplayedEpisodes:
    """Run the episodes of `session`'s method by replay, from one Python thread.

    Args:
        session: The eager session, which is the reference.
        create_stream: Returns a new stream for each replica.
        epochs: The epochs that each episode predicts.
        first_input: The episode that is run eagerly now, and captured by `add_replicas`.
    """

    def __init__(
        self, session: Session, create_stream: Callable[[], GraphStream], epochs: range, first_input: EpisodeInput
    ) -> None:
        self._session, self._create_stream, self._epochs = session, create_stream, epochs
        self._replicas: list[_Replica] = []
        name, images = first_input
        run_eagerly = partial(self._run_eagerly, first_input)
        logits, self._recording = record_call(session, run_eagerly, images, name)
        self._references = {name: EagerReference(logits, run_eagerly)}

    @property
    def concurrency(self) -> int:
        """The number of replicas."""
        return len(self._replicas)

    def add_replicas(self, max_count: int) -> None:
        """Capture up to `max_count` replicas, as memory allows. Raise OutOfMemoryError if it allows none."""
        while self.concurrency < max_count:
            try:
                self._replicas.append(self._create_replica())
            except torch.OutOfMemoryError:
                if not self._replicas:
                    raise
                return
            if not self._replicas[-1].stream.has_memory_for_another_graph():
                return

    def run_episodes(self, inputs: Iterable[EpisodeInput]) -> Iterator[list[Prediction]]:
        """Yield each input's predictions in order, keeping every replica busy."""
        running: deque[_Replica] = deque()
        for replica, (name, images) in zip(cycle(self._replicas), inputs):
            finished = [running.popleft().collect_episode()] if len(running) == self.concurrency else []
            replica.submit_episode(name, images)
            running.append(replica)
            yield from finished
        while running:
            yield running.popleft().collect_episode()

    def verify_replay(self, inputs: Sequence[EpisodeInput]) -> None:
        """Replay `inputs` at full concurrency, each on every replica. Raise ReplayError unless eager runs agree."""
        for episode_input in inputs:
            if episode_input[0] not in self._references:
                run_eagerly = partial(self._run_eagerly, episode_input)
                self._references[episode_input[0]] = EagerReference(run_eagerly(), run_eagerly)
        # Neighbouring replicas get different images, so that memory shared between them shows.
        schedule = [
            episode_input
            for offset in range(len(inputs))
            for episode_input in islice(cycle(inputs), offset, offset + self.concurrency)
        ]
        for episode_input, predictions in zip(schedule, list(self.run_episodes(schedule)), strict=True):
            logits = [prediction.logits for prediction in predictions]
            self._references[episode_input[0]].check_replay(logits, partial(self._replay_episode, episode_input))

    def close(self) -> None:
        """Release the graphs and their memory."""
        while self._replicas:
            self._replicas.pop().release_graph()

    def _create_replica(self) -> _Replica:
        eager, stream = self._session, self._create_stream()
        try:
            session = Session(eager.source.get_replica(self.concurrency), eager.method, eager.options, eager.seed)
            session.prepared = eager.prepared
            return _Replica(session, stream, self._recording, self._epochs)
        except BaseException:
            stream.synchronize()  # its warm-up may still write to the model copy, whose memory other streams reuse
            del eager.source.replicas[self.concurrency :]  # the copy may hold tensors of the failed graph's pool
            raise

    def _replay_episode(self, episode_input: EpisodeInput) -> list[Tensor]:
        (predictions,) = self.run_episodes([episode_input])
        return [prediction.logits for prediction in predictions]

    def _run_eagerly(self, episode_input: EpisodeInput) -> list[Tensor]:
        name, images = episode_input
        return [prediction.logits for prediction in self._session.run_episode(images, name, self._epochs)]
