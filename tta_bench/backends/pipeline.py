"""Background threads that load inputs and write outputs while a GPU computes.

On a CPU both run inline, since a thread would only take cores from the model.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import torch
from torch import Tensor

PREFETCH_DEPTH = 8
MAX_PENDING_WRITES = 16


def prefetch_tensors[Item](
    load: Callable[[Item], Tensor], items: Iterable[Item], device: torch.device
) -> Generator[tuple[Item, Tensor]]:
    """Yield each item with the host tensor `load(item)` copied to `device`, in order and without synchronizing."""
    if device.type != "cuda":
        yield from ((item, load(item)) for item in items)
        return

    def load_pinned(item: Item) -> tuple[Item, Tensor]:
        with torch.cuda.device(device):
            return item, load(item).pin_memory()

    def upload_oldest() -> tuple[Item, Tensor]:
        item, tensor = pending.popleft().result()
        return item, tensor.to(device, non_blocking=True)

    pending: deque[Future[tuple[Item, Tensor]]] = deque()
    threads = ThreadPoolExecutor(min(4, os.process_cpu_count() or 1))
    try:
        for item in items:
            pending.append(threads.submit(load_pinned, item))
            if len(pending) > PREFETCH_DEPTH:
                yield upload_oldest()
        while pending:
            yield upload_oldest()
    finally:
        threads.shutdown(cancel_futures=True)


class BackgroundWriter:
    """Run write functions, each once the device has produced its tensors. With one thread they run in order.

    An error in a write is raised by a later `submit`, or on leaving the `with` block.
    """

    def __init__(self, device: torch.device, thread_count: int = 1) -> None:
        self._device = device
        self._threads = ThreadPoolExecutor(thread_count)
        self._pending: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        try:
            while self._pending and error_type is None:
                self._pending.popleft().result()
        finally:
            self._threads.shutdown(cancel_futures=True)

    def submit(self, write: Callable[..., None], *tensors: Tensor) -> None:
        """Queue a call of `write` with each of `tensors` as a numpy array."""
        if self._device.type != "cuda":
            return write(*(tensor.numpy() for tensor in tensors))
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        copied = torch.cuda.Event(blocking=True)
        copied.record(torch.cuda.current_stream(self._device))

        def write_when_copied() -> None:
            with torch.cuda.device(self._device):  # or waiting for an event may create a context on GPU 0
                copied.synchronize()
                write(*(copy.numpy() for copy in copies))

        self._pending.append(self._threads.submit(write_when_copied))
        while self._pending and (self._pending[0].done() or len(self._pending) > MAX_PENDING_WRITES):
            self._pending.popleft().result()
