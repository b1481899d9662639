"""Seeding of each call of a method, and its random draws as inputs of a captured graph."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from tta_bench.adaptation.randomness import DRAW_HANDLER, Draw
from tta_bench.backends.devices import get_random_state, seed_everything, seed_host_generators
from tta_bench.core.hashing import derive_seed

# A hook's name, then the key of its call. Both are seed inputs, so changing either changes results.
type CallLabel = tuple[object, ...]


class Seeder:
    """Seed each call from its label alone, so that neither order nor resuming changes a draw."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    @contextmanager
    def seed_call(self, label: CallLabel) -> Generator[None]:
        """Run the block as the call with this label."""
        seed_everything(derive_seed(self.seed, *label))
        yield


@dataclass(frozen=True)
class DrawRequest:
    """One call of `draw_random`."""

    label: CallLabel
    draw: Draw
    example: Tensor


class RecordingSeeder(Seeder):
    """Seed as usual, record each `draw_random`, and detect every other use of a global generator."""

    UNRECORDED_DRAW = "it draws random numbers outside `draw_random`, which a replay would repeat"

    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__(seed)
        self.requests: list[DrawRequest] = []
        self.is_drawing = False
        self._device = device
        self._expected_state: object = None
        self._has_unrecorded_draw = False

    def detect_unrecorded_draw(self) -> bool:
        """Return whether a generator has been used outside `draw_random` so far."""
        if self._expected_state is not None and not self.is_drawing:
            self._has_unrecorded_draw |= self._read_state() != self._expected_state
        return self._has_unrecorded_draw

    @contextmanager
    def seed_call(self, label: CallLabel) -> Generator[None]:
        """See `Seeder`."""

        def record_draw(draw: Draw) -> Tensor:
            self.detect_unrecorded_draw()
            with self._mark_drawing():
                values = draw()
                self.requests.append(DrawRequest(label, draw, values))
                self._expected_state = self._read_state()
                return values.to(self._device, non_blocking=True, copy=True)

        with super().seed_call(label), _handle_draws(record_draw):
            self._expected_state = self._read_state()
            yield
            self.detect_unrecorded_draw()
            self._expected_state = None

    def _read_state(self) -> object:
        with self._mark_drawing():
            return get_random_state(self._device)

    @contextmanager
    def _mark_drawing(self) -> Generator[None]:
        was_drawing, self.is_drawing = self.is_drawing, True
        try:
            yield
        finally:
            self.is_drawing = was_drawing


class ReplaySeeder(Seeder):
    """Answer each `draw_random` under capture with a device buffer, which is refilled before each replay.

    Args:
        seed: The cell's seed.
        requests: The draws of an eager run of the same call.
        recorded_key: That run's key: an image's name, or a step's key.
        device: Where the buffers are allocated, now: inside the graph's pool a replay could overwrite them.
    """

    def __init__(self, seed: int, requests: Sequence[DrawRequest], recorded_key: object, device: torch.device) -> None:
        super().__init__(seed)
        self._requests, self._recorded_key = requests, recorded_key
        self._buffers = [torch.empty_like(request.example, device=device) for request in requests]
        self._unused_buffers = iter(self._buffers)

    @contextmanager
    def seed_call(self, label: CallLabel) -> Generator[None]:
        """See `Seeder`. Nothing is seeded, which a capture forbids."""
        with _handle_draws(lambda draw: next(self._unused_buffers)):
            yield

    def refill_buffers(self, key: object) -> None:
        """Queue the values that an eager run with this key would draw."""
        current_label = None
        for request, buffer in zip(self._requests, self._buffers, strict=True):
            if request.label is not current_label:
                hook, call_key = current_label = request.label
                seed_host_generators(derive_seed(self.seed, hook, self._replace_key(call_key, key)))
            values = request.draw()
            buffer.copy_(values.pin_memory() if buffer.is_cuda else values, non_blocking=True)

    def _replace_key(self, call_key: object, key: object) -> object:
        """An episode's calls have its key alone, or followed by their epoch."""
        return (key, *call_key[1:]) if isinstance(call_key, tuple) and call_key != self._recorded_key else key


@contextmanager
def _handle_draws(handler: Callable[[Draw], Tensor]) -> Generator[None]:
    token = DRAW_HANDLER.set(handler)
    try:
        yield
    finally:
        DRAW_HANDLER.reset(token)
