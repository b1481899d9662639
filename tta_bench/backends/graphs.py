"""CUDA streams that capture and replay graphs."""

import gc
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Protocol

import torch
from torch import Tensor


class Graph(Protocol):
    """Recorded device work."""

    def replay(self) -> None:
        """Queue the work again, on the same memory."""


class GraphStream(Protocol):
    """A queue of device work that runs beside other queues."""

    def activate(self, *inputs: Tensor) -> AbstractContextManager[None]:
        """Queue the block's work here, after the caller's work so far, which produces `inputs`."""

    def join(self, *outputs: Tensor) -> None:
        """Queue the caller's later work after this stream's work so far, which produces `outputs`."""

    def synchronize(self) -> None:
        """Wait for this stream's work."""

    def capture[Result](self, function: Callable[[], Result]) -> tuple[Graph, Result]:
        """Record the device work of `function`. Its result's tensors hold values only after a replay."""

    def has_memory_for_another_graph(self) -> bool:
        """Return whether the device has room for another graph like the last one captured here."""


# Reused, because cuBLAS keeps its workspaces (32 MiB each on an H100) for every stream that it has run on.
_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class CudaGraphStream:
    """A `GraphStream` on a GPU. Graphs that run at once each need their own: cuBLAS keeps a workspace per stream."""

    MEMORY_MARGIN = 2.5  # free memory over one graph's: the graph, a model replica, and an eager run beside them

    def __init__(self, device: torch.device) -> None:
        self._device = torch.cuda.current_stream(device).device  # with its index
        idle_streams = _idle_streams[self._device]
        self._stream = idle_streams.pop() if idle_streams else torch.cuda.Stream(self._device)
        weakref.finalize(self, idle_streams.append, self._stream)
        self._graph_bytes = 0

    @contextmanager
    def activate(self, *inputs: Tensor) -> Generator[None]:
        """See `GraphStream`."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        for tensor in inputs:
            tensor.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            yield

    def join(self, *outputs: Tensor) -> None:
        """See `GraphStream`."""
        caller_stream = torch.cuda.current_stream(self._device)
        caller_stream.wait_stream(self._stream)
        for tensor in outputs:
            tensor.record_stream(caller_stream)

    def synchronize(self) -> None:
        """See `GraphStream`."""
        self._stream.synchronize()

    def capture[Result](self, function: Callable[[], Result]) -> tuple[Graph, Result]:
        """See `GraphStream`."""
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # the allocator cannot release cached blocks during a capture
        graph, reserved_bytes = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self._device)
        with torch.cuda.stream(self._stream), _protect_capture():
            # In the default mode, a prefetch thread that pins memory fails the capture.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                result = function()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        self._graph_bytes = torch.cuda.memory_reserved(self._device) - reserved_bytes
        return graph, result

    def has_memory_for_another_graph(self) -> bool:
        """See `GraphStream`."""
        return torch.cuda.mem_get_info(self._device)[0] > self.MEMORY_MARGIN * self._graph_bytes


@contextmanager
def _protect_capture() -> Generator[None]:
    """Prevent two things that would invalidate a capture: a synchronization, and collection of an older graph."""
    was_collecting, previous_mode = gc.isenabled(), torch.cuda.get_sync_debug_mode()
    gc.disable()
    with warnings.catch_warnings(action="ignore"):  # it warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
        if was_collecting:
            gc.enable()


# By device type.
GRAPH_STREAMS: dict[str, Callable[[torch.device], GraphStream]] = {"cuda": CudaGraphStream}
