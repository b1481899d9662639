"""Detection, in an eager run on any device, of what a CUDA graph cannot capture or would replay wrongly."""

import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tta_bench.adaptation.adapter import Adapter
from tta_bench.engine.seeding import RecordingSeeder
from tta_bench.engine.session import Session
from tta_bench.engine.state import StateSummary, hash_tensor, list_changed_names, summarize_state

aten = torch.ops.aten

WARM_UP_KEY = "warm-up"
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_HOST_READS = {Tensor.cpu, Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__, Tensor.__format__}
_HOST_WRITES = {torch.tensor, Tensor.new_tensor}


def is_synchronizing(operator: Any, arguments: tuple[Any, ...]) -> bool:
    """Return whether an ATen operator needs a tensor's values on the host."""
    if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return not _SYNCHRONIZING_TAGS.isdisjoint(operator.tags)


def warm_up_session(session: Session, images: Tensor) -> None:
    """Run a reset, one step and one prediction, which fill every cache. Their results are not used."""
    for _ in session.run_episode(images, WARM_UP_KEY, range(1, 2)):
        pass


def probe_warm_up(session: Session, images: Tensor) -> str | None:
    """Warm up, and return why the method cannot be captured, or None.

    A method whose state outlasts a reset gets no call beyond `warm_up_session`, so its results are the eager engine's.
    """
    before = _summarize_lasting_state(session)
    warm_up_session(session, images)
    if changed_names := list_changed_names(before, _summarize_lasting_state(session)):
        return describe_python_state(changed_names[0])
    with _detect_obstacles(session) as obstacles:
        warm_up_session(session, images)
    return next(iter(obstacles), None)


def find_capture_obstacle(session: Session, images: Tensor) -> str | None:
    """Return why the method cannot be captured under some protocol, with the line of its code, or None."""
    warm_up_session(session, images)

    def run_step() -> None:
        session.adapt(images, WARM_UP_KEY)
        session.predict(images, WARM_UP_KEY)

    with _detect_obstacles(session) as obstacles:
        warm_up_session(session, images)
        run_step()
    if obstacles and obstacles[0] != RecordingSeeder.UNRECORDED_DRAW:
        return obstacles[0]
    if obstacles:
        seeder = RecordingSeeder(session.seed, session.source.device)
        with session.use_seeder(seeder):
            location = _locate_change(session, lambda: warm_up_session(session, images), seeder.detect_unrecorded_draw)
        return RecordingSeeder.UNRECORDED_DRAW + location
    before, _tensors = summarize_replayed_state(session)
    run_step()
    if not (changed_names := list_changed_names(before, summarize_replayed_state(session)[0])):
        return None
    name = changed_names[0]
    return describe_python_state(name) + _locate_change(
        session, run_step, lambda: summarize_replayed_state(session)[0].get(name)
    )


def summarize_replayed_state(session: Session) -> tuple[StateSummary, list[Tensor]]:
    """Summarize what a replayed step cannot change: Python values, and the addresses of tensors.

    Returns:
        The summary, and the tensors on the session's device, whose values a replay does change. Keep them for as long
        as the summary, or a new tensor may get an old one's address.
    """
    tensors: dict[object, Tensor] = {}

    def summarize_tensor(tensor: Tensor) -> object:
        if tensor.device.type != session.source.device.type:
            return hash_tensor(tensor)
        layout = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        tensors[layout] = tensor.detach()
        return layout, tensor.requires_grad

    summary = summarize_state(session.method, {"self": session.adapter, "class": session.method}, summarize_tensor)
    return summary, list(tensors.values())


def describe_python_state(name: str) -> str:
    """Return the obstacle for a change of the state with this name."""
    return f"it changes `{name}` in Python, and a replay runs no Python"


def _summarize_lasting_state(session: Session) -> StateSummary:
    return summarize_state(session.method, {"class": session.method, "self.prepared": session.prepared})


def list_method_files(method: type[Adapter]) -> set[str]:
    """Return the source files of the method's own classes."""
    owners = (owner for owner in method.__mro__ if owner not in Adapter.__mro__)
    members = (inspect.unwrap(member) for owner in owners for member in vars(owner).values() if callable(member))
    return {member.__code__.co_filename for member in members if inspect.isfunction(member)}


def format_location(file: str, line_number: int | None) -> str:
    """Return ` (at FILE:LINE: CODE)`."""
    return f" (at {Path(file).name}:{line_number}: {linecache.getline(file, line_number or 0).strip()})"


@contextmanager
def detect_untracked_writes(session: Session, state_tensors: Iterable[Tensor]) -> Generator[list[str]]:
    """Yield a list that receives an obstacle for each write to a tensor older than the block, but `state_tensors`."""
    obstacles: list[str] = []

    def report_write() -> None:
        cause = "it writes to a tensor that verification cannot restore; keep it in an attribute of the adapter"
        obstacles.append(cause + _locate_caller(list_method_files(session.method)))

    with _WriteDetector(_get_storage_addresses(list(state_tensors)), report_write):
        yield obstacles


def _locate_caller(method_files: set[str]) -> str:
    frames = [frame for frame in traceback.extract_stack() if frame.filename in method_files]
    return format_location(frames[-1].filename, frames[-1].lineno) if frames else ""


@contextmanager
def _detect_obstacles(session: Session) -> Generator[list[str]]:
    """Yield a list that receives the block's first obstacle."""
    obstacles: list[str] = []
    seeder, method_files = RecordingSeeder(session.seed, session.source.device), list_method_files(session.method)

    def report_obstacle(cause: str) -> None:
        if not (obstacles or seeder.is_drawing):
            obstacles.append(cause + _locate_caller(method_files))

    with session.use_seeder(seeder), _HostTransferDetector(report_obstacle), _SynchronizationDetector(report_obstacle):
        yield obstacles
    if seeder.detect_unrecorded_draw():
        obstacles.append(RecordingSeeder.UNRECORDED_DRAW)


class _HostTransferDetector(TorchFunctionMode):
    """Find transfers by the function that is called, since on a CPU they dispatch no operator."""

    def __init__(self, report_obstacle: Callable[[str], None]) -> None:
        self._report_obstacle = report_obstacle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _HOST_READS:
            self._report_obstacle(f"`{func.__name__}` copies a tensor to the host")
        elif func in _HOST_WRITES or (func in _device_constructors() and not _has_device(args, kwargs)):
            self._report_obstacle(f"`{func.__name__}` creates a tensor on the host")
        return func(*args, **kwargs)


def _has_device(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    return keywords.get("device") is not None or any(isinstance(argument, Tensor) for argument in arguments)


class _SynchronizationDetector(TorchDispatchMode):
    def __init__(self, report_obstacle: Callable[[str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._report_obstacle = report_obstacle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if is_synchronizing(func, args):
            self._report_obstacle(f"`{func.overloadpacket.__name__}` needs a tensor's values on the host")
        elif func.overloadpacket in (aten._to_copy, aten.copy_) and _spans_devices((args, result)):
            self._report_obstacle("it copies a tensor between the host and the device")
        return result


def _spans_devices(values: object) -> bool:
    return len({value.device for value in tree_leaves(values) if isinstance(value, Tensor) and value.dim()}) > 1


class _WriteDetector(TorchDispatchMode):
    def __init__(self, writable_addresses: set[int], report_write: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._writable_addresses, self._report_write = writable_addresses, report_write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, func._schema.arguments
        values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        written = [values.get(parameter.name) for parameter in parameters if parameter.is_write]
        if torch.Tag.inplace_view not in func.tags and _get_storage_addresses(written) - self._writable_addresses:
            self._report_write()
        # `torch.tensor` allocates without dispatching, and passes the new tensor through `lift_fresh`.
        input_addresses = set() if func is aten.lift_fresh.default else _get_storage_addresses((args, kwargs))
        result = func(*args, **kwargs)
        self._writable_addresses |= _get_storage_addresses(result) - input_addresses
        return result


def _get_storage_addresses(values: object) -> set[int]:
    return {value.untyped_storage().data_ptr() for value in tree_leaves(values) if isinstance(value, Tensor)} - {0}


def _locate_change(session: Session, run: Callable[[], None], read_value: Callable[[], object]) -> str:
    """Return the first line of the method's files during which `read_value()` changes in `run`, or no text."""
    method_files, initial_value = list_method_files(session.method), read_value()
    lines: list[tuple[str, int]] = []
    locations: list[str] = []

    def trace_line(frame: FrameType, event: str, argument: object) -> Any:
        if locations or frame.f_code.co_filename not in method_files:
            return None
        if lines and read_value() != initial_value:
            locations.append(format_location(*lines[-1]))
        lines.append((frame.f_code.co_filename, frame.f_lineno))
        return trace_line

    previous_trace = sys.gettrace()
    sys.settrace(trace_line)
    try:
        run()
    finally:
        sys.settrace(previous_trace)
    return "".join(locations)
