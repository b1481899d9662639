"""Timestamps that do not synchronize the device when they are taken."""

import time
from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar

import torch


class Timestamp:
    """The time at which `device` finishes the work that is queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._host_seconds = time.perf_counter()
        self._event: torch.cuda.Event | None = None
        if device.type == "cuda":
            # An external event becomes a node of the graph under capture, and each replay records it again.
            self._event = torch.cuda.Event(enable_timing=True, external=torch.cuda.is_current_stream_capturing())
            self._event.record(torch.cuda.current_stream(device))
        if (timestamps := _COLLECTED_TIMESTAMPS.get()) is not None:
            timestamps.append(self)

    def get_seconds_since(self, start: Timestamp) -> float:
        """Return the interval from `start`. On a GPU this waits until the device has reached this timestamp."""
        if self._event is None or start._event is None:
            return self._host_seconds - start._host_seconds
        self._event.synchronize()
        return float(start._event.elapsed_time(self._event)) / 1000


_COLLECTED_TIMESTAMPS: ContextVar[list[Timestamp] | None] = ContextVar("COLLECTED_TIMESTAMPS", default=None)


@contextmanager
def collect_timestamps() -> Generator[list[Timestamp]]:
    """Yield a list that receives every timestamp taken within the block."""
    timestamps: list[Timestamp] = []
    token = _COLLECTED_TIMESTAMPS.set(timestamps)
    try:
        yield timestamps
    finally:
        _COLLECTED_TIMESTAMPS.reset(token)
