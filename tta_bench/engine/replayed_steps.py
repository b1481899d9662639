"""Single steps and predictions as graph replays, for the protocols that carry state between batches."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tta_bench.backends.graphs import GraphStream
from tta_bench.engine.capture_check import describe_python_state, detect_untracked_writes, summarize_replayed_state
from tta_bench.engine.captured_call import CapturedCall, EagerReference, ReplayError, record_call
from tta_bench.engine.cost import Measurement
from tta_bench.engine.session import Session
from tta_bench.engine.state import StateSummary, list_changed_names

type CallResult = tuple[list[Tensor], Measurement]
type Call = Callable[[Tensor, object], CallResult]


class ReplayedCall:
    """One hook of a session, run by replay for the first batch shape and eagerly for any other.

    The first call runs eagerly, and creates state such as the optimizer's. The next of that shape is captured.
    From then on the method may change its state only by writing to tensors in place, which verification checks.

    Args:
        session: The eager session. Its own model is captured.
        stream: The stream that is active during every call.
        call: Runs the hook eagerly on images and a key, and returns its output tensors and its measurement.
    """

    VERIFIED_REPLAYS = 2

    def __init__(self, session: Session, stream: GraphStream, call: Call) -> None:
        self._session, self._stream, self._call = session, stream, call
        self._first_shape: torch.Size | None = None
        self._replay_count = 0
        self._captured: CapturedCall[CallResult] | None = None
        self._captured_state: StateSummary = {}
        self._state_tensors: list[Tensor] = []
        self._last_input: tuple[Tensor, object] | None = None

    def run(self, images: Tensor, key: object) -> CallResult:
        """Run the call. Raise ReplayError if a replay would not equal an eager run."""
        if self._captured is None and images.shape == self._first_shape:
            self._capture_call(images, key)
        self._first_shape = self._first_shape or images.shape
        if self._captured is None or not self._captured.accepts(images):
            return self._call(images, key)
        self._last_input = images, key
        self._replay_count += 1
        if self._replay_count <= self.VERIFIED_REPLAYS:
            self.verify_replay()
        return self._replay_call(images, key)

    def check_python_state(self) -> None:
        """Raise ReplayError if anything that the graph holds as a constant has changed since its capture."""
        if self._captured_state:
            changed_names = list_changed_names(self._captured_state, summarize_replayed_state(self._session)[0])
            if changed_names:
                raise ReplayError(describe_python_state(changed_names[0]))

    def verify_replay(self) -> None:
        """Run the latest input both ways from the present state, compare outputs and state, and restore the state."""
        if self._last_input is None:
            return
        run_eagerly = partial(self._run_and_restore, partial(self._call, *self._last_input))
        run_replay = partial(self._run_and_restore, partial(self._replay_call, *self._last_input))
        replayed = run_replay()
        EagerReference(run_eagerly(), run_eagerly).check_replay(replayed, run_replay)

    def _capture_call(self, images: Tensor, key: object) -> None:
        self._captured_state, tensors = summarize_replayed_state(self._session)
        # An expanded tensor cannot be written to, so it is not state.
        self._state_tensors = [tensor for tensor in tensors if torch._debug_has_internal_overlap(tensor) != 1]
        run_eagerly = partial(self._run_and_restore, partial(self._call, images, key))
        # Verification makes extra calls, which would advance any state that is not restored.
        with detect_untracked_writes(self._session, self._state_tensors) as obstacles:
            _, recording = record_call(self._session, run_eagerly, images, key)
        if obstacles:
            raise ReplayError(obstacles[0])

        def capture_call() -> CallResult:
            self._captured = CapturedCall(self._session, self._stream, lambda batch: self._call(batch, key), recording)
            return self._captured.result

        self._run_and_restore(capture_call)

    def _replay_call(self, images: Tensor, key: object) -> CallResult:
        assert self._captured
        source = self._session.source
        with source.pass_counter.measure_cost(source.device) as timing:
            outputs, captured_measurement = self._captured.replay(images, key)
        # Hooks do not run in a replay, so the passes are those counted at capture.
        return [output.clone() for output in outputs], replace(captured_measurement, start=timing.start, end=timing.end)

    def _run_and_restore(self, call: Callable[[], CallResult]) -> list[Tensor]:
        """Return the call's outputs, followed by the state that it leaves."""
        saved_values = [tensor.clone() for tensor in self._state_tensors]
        outputs, _ = call()
        self.check_python_state()
        values = [*outputs, *(tensor.clone() for tensor in self._state_tensors)]
        for tensor, saved_value in zip(self._state_tensors, saved_values, strict=True):
            tensor.data.copy_(saved_value)
        return values
