"""Traces the files and environment variables that user code reads.

An audit hook sees Python's own file access. Native readers bypass it, so `sys.monitoring` also reports each call in
user code whose first argument names a file. Reads are remembered per code object for the life of the process,
because a value that was loaded at import or memoized is used again without being read again.
"""

import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import Any

from tta_bench.core.dependencies import DependencyKey, compute_current_digest, compute_variable_digest, create_file_key
from tta_bench.core.hashing import compute_digest
from tta_bench.core.user_code import (
    find_large_package,
    is_library_file,
    is_project_file,
    is_project_module,
    is_user_module,
    iterate_code_objects,
    plugin_packages,
)
from tta_bench.core.value_digest import ValueWalker

# A plugin calls these on its own behalf, as in `load_detector(path)`. Any other tta-bench frame acts for the runner.
_TRANSPARENT_MODULES = ("tta_bench.models.", "tta_bench.adaptation.")
# These read compiler caches, or list directories to find modules.
_IGNORED_CALLERS = ("torch._dynamo", "torch._inductor", "triton", "importlib._bootstrap", "importlib.metadata")
# These read environment variables to configure themselves, which is no more part of a cell than their versions are.
_SELF_CONFIGURING_LIBRARIES = {"torch", "torchvision", "timm", "numpy", "PIL", "huggingface_hub", "tempfile", "tqdm"}
_SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/")
_EXISTENCE_TESTS = {"exists", "isfile", "is_file", "isdir", "is_dir"}
_WRITER_NAME = re.compile("write|save|dump|export")

CHANGED = "changed"


@dataclass
class CodeAccesses:
    """What was read while one code object was on the stack."""

    code: CodeType
    digests: dict[DependencyKey, str] = field(default_factory=dict)
    option_keys: set[DependencyKey] = field(default_factory=set)  # read only because an option named them


# By file name, then by the id of the code object.
access_history: dict[str, dict[int, CodeAccesses]] = {}
variable_names: set[str] = set()
_active_traces: list[Trace] = []


@dataclass(eq=False)
class Trace:
    """The accesses of user code during one `trace_accesses` block.

    Attributes:
        digests: The content of each dependency when it was first read, or `CHANGED` if a later read differed.
        opened_keys: The files that were opened for reading, and not only named in a call.
        written_keys: The files that the code wrote, each with whether it replaced their whole content.
        option_keys: The files that options name.
        on_update: Called with each key whose entry in `digests` was added, changed or removed.
    """

    digests: dict[DependencyKey, str] = field(default_factory=dict)
    opened_keys: set[DependencyKey] = field(default_factory=set)
    written_keys: dict[DependencyKey, bool] = field(default_factory=dict)
    option_keys: set[DependencyKey] = field(default_factory=set)
    on_update: Callable[[DependencyKey], None] = lambda key: None

    def compute_content_digest(self) -> str:
        """Hash the contents that were read, without paths, so that moving a file keeps the digest."""
        return compute_digest(sorted(digest for (kind, _), digest in self.digests.items() if kind != "code"))

    def record_read(self, key: DependencyKey, digest: str, callers: Iterable[CodeType], *, is_opened: bool) -> None:
        """Record that `callers` read `key`, unless it is their own output."""
        if key in self.written_keys and (self.written_keys[key] or not is_opened or key in self.digests):
            return
        if is_opened:
            self.opened_keys.add(key)
        if key not in self.written_keys:
            for code in callers:
                accesses = access_history.setdefault(code.co_filename, {}).setdefault(id(code), CodeAccesses(code))
                accesses.digests[key] = digest
                if key in self.option_keys:
                    accesses.option_keys.add(key)
        if self.digests.get(key) not in (digest, CHANGED):
            self.digests[key] = CHANGED if key in self.digests else digest
            self.on_update(key)

    def record_write(self, key: DependencyKey, *, is_replaced: bool) -> None:
        """Record that the code wrote `key`. It stays a dependency only if its earlier content was read."""
        if self.written_keys.get(key) in (True, is_replaced):
            return
        self.written_keys[key] = is_replaced
        for accesses in iterate_accesses(access_history):
            accesses.digests.pop(key, None)
        if key not in self.opened_keys:
            self.digests.pop(key, None)
        self.on_update(key)


def iterate_accesses(files: Iterable[str]) -> Iterator[CodeAccesses]:
    """Yield the remembered accesses of all code in `files`."""
    return (accesses for file in list(files) for accesses in list(access_history.get(file, {}).values()))


def _find_user_callers(
    frame: FrameType | None, *, is_variable: bool = False, is_import: bool = False
) -> list[CodeType]:
    """Find the user code that caused an access in `frame`. The list is empty if a library or the runner did."""
    callers: list[CodeType] = []
    while frame:
        name = frame.f_globals.get("__name__") or ""
        if is_project_module(name):
            if not name.startswith(_TRANSPARENT_MODULES):
                break
        elif is_user_module(name, frame.f_globals.get("__file__")):
            callers.append(frame.f_code)
        elif not callers and (
            frame.f_code.co_name == "<module>"
            or (name.startswith(_IGNORED_CALLERS) and not is_import)
            or (is_variable and name.partition(".")[0] in _SELF_CONFIGURING_LIBRARIES)
        ):
            break
        frame = frame.f_back
    return callers


def _is_system_or_library_path(path: str) -> bool:
    return (path.startswith(_SYSTEM_DIRECTORIES) and not path.startswith("/dev/shm/")) or is_library_file(path)


def _record_read(key: DependencyKey, callers: list[CodeType], *, is_opened: bool = True) -> None:
    if not callers:
        return
    if key[0] == "variable":
        variable_names.add(key[1])
    elif _is_system_or_library_path(str(Path(key[1]).absolute())):
        return
    digest = compute_current_digest(key)
    for trace in tuple(_active_traces):
        trace.record_read(key, digest, callers, is_opened=is_opened)


def _record_write(path: str, *, is_replaced: bool) -> None:
    for trace in tuple(_active_traces):
        trace.record_write(create_file_key(path), is_replaced=is_replaced)


def _remove_outdated_bytecode(path: str) -> None:
    """Python validates bytecode by size and whole seconds, and so misses a quick edit of equal length."""
    with suppress(OSError, ValueError):
        if (
            not is_library_file(path)
            and Path(source_from_cache(path)).stat().st_mtime_ns > Path(path).stat().st_mtime_ns
        ):
            Path(path).unlink()


def _handle_open(frame: FrameType, path: str, flags: int) -> None:
    if path.endswith(".pyc"):
        _remove_outdated_bytecode(path)
    elif callers := _find_user_callers(frame):
        is_replaced = bool(flags & (os.O_TRUNC | os.O_EXCL))
        if not is_replaced and not flags & os.O_WRONLY and not Path(path).is_dir():
            _record_read(create_file_key(path), callers)
        if flags & (os.O_WRONLY | os.O_RDWR):
            _record_write(path, is_replaced=is_replaced)


def _handle_exec(frame: FrameType, code: CodeType) -> None:
    file = code.co_filename
    if file.startswith("<") or not Path(file).is_file() or is_library_file(str(Path(file).absolute())):
        return
    if is_project_file(file) or find_large_package(file):
        return
    monitor_calls(iterate_code_objects(code))
    if not is_project_module(frame.f_globals.get("__name__", "")):  # A plugin's source is in its code digest.
        _record_read(("code", file), [code, *_find_user_callers(frame, is_import=True)])


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "exec", "os.listdir", "os.scandir", "os.rename", "os.putenv"):
        return
    target = arguments[0]
    if isinstance(target, CodeType) and target.co_name == "<module>" and not target.co_filename.startswith("<"):
        access_history.pop(target.co_filename, None)  # The module is being reloaded.
    if not _active_traces or isinstance(target, int) or not (frame := sys._getframe().f_back):
        return
    if event == "exec":
        if isinstance(target, CodeType):
            _handle_exec(frame, target)
    elif event == "open":
        _handle_open(frame, os.fsdecode(target), arguments[2])
    elif callers := _find_user_callers(frame):
        if event == "os.rename":
            _record_write(os.fsdecode(arguments[1]), is_replaced=True)
        elif event == "os.putenv":
            _record_assignment(os.fsdecode(target), os.fsdecode(arguments[1]))
        else:
            _record_read(("directory", str(PurePath(os.fsdecode(target or ".")))), callers, is_opened=False)


def _record_assignment(name: str, value: str) -> None:
    """After `os.environ.setdefault`, the value that a plugin assigned is the one that later runs see."""
    key: DependencyKey = ("variable", name)
    holders: list[Trace | CodeAccesses] = [*_active_traces, *iterate_accesses(access_history)]
    for holder in holders:
        if key in holder.digests:
            holder.digests[key] = compute_variable_digest(name, value)


def _record_imported_module(file: str, callers: list[CodeType]) -> None:
    """Record the module in `file`, and what it read earlier, with the contents that they had then."""
    digests = {key: digest for accesses in iterate_accesses([file]) for key, digest in accesses.digests.items()}
    if ("code", file) not in digests:
        _record_read(("code", file), callers)
    for trace in tuple(_active_traces):
        for key, digest in digests.items():
            trace.record_read(key, digest, callers, is_opened=True)


def _handle_call(code: CodeType, offset: int, function: object, argument: object) -> None:
    if not _active_traces or not isinstance(argument, str | PurePath):
        return
    name, path = getattr(function, "__name__", ""), str(argument)
    if function is importlib.import_module:  # A module that is already imported raises no audit event.
        file = getattr(sys.modules.get(path), "__file__", None) or ""
        if file.endswith(".py") and is_user_module(path, file) and not find_large_package(file):
            _record_imported_module(file, _find_user_callers(sys._getframe(1)))
    elif not path.endswith(".py") and (name in _EXISTENCE_TESTS or os.path.isfile(path)):  # noqa: PTH113
        if _WRITER_NAME.search(name):
            _record_write(path, is_replaced=False)
        else:
            _record_read(create_file_key(path), _find_user_callers(sys._getframe(1)), is_opened=False)


@cache
def _install_hooks() -> int:
    """Install the hooks, which stay for the life of the process, and return the `sys.monitoring` tool id."""
    sys.addaudithook(_handle_audit_event)
    environ_type: Any = type(os.environ)
    get_variable = environ_type.__getitem__

    def get_traced_variable(environ: object, name: str | bytes) -> Any:
        if _active_traces and isinstance(name, str | bytes):
            _record_read(("variable", os.fsdecode(name)), _find_user_callers(sys._getframe(1), is_variable=True))
        return get_variable(environ, name)

    environ_type.__getitem__ = get_traced_variable
    # Ids 0 to 2 and 5 are reserved for debuggers, coverage tools, profilers and optimizers.
    tool_id = 3 if sys.monitoring.get_tool(4) else 4
    sys.monitoring.use_tool_id(tool_id, "tta-bench")
    sys.monitoring.register_callback(tool_id, sys.monitoring.events.CALL, _handle_call)
    return tool_id


def monitor_calls(code_objects: Iterable[CodeType]) -> None:
    """Report the calls that `code_objects` make with a file's path as the first argument."""
    for code in code_objects:
        sys.monitoring.set_local_events(_install_hooks(), code, sys.monitoring.events.CALL)


@contextmanager
def trace_accesses(*entries: object) -> Iterator[Trace]:
    """Trace what user code reads during the block, on any thread.

    Args:
        entries: Methods or backbone factories that will run. Code that is imported in the block needs no mention.
    """
    if not all(map(is_project_module, plugin_packages)):  # Built-in code needs no hooks, and they cannot be removed.
        _install_hooks()
    for entry in entries:
        with trace_accesses():  # The walk runs `lazy` imports.
            monitor_calls(ValueWalker(entry, None).code_objects)
    _active_traces.append(trace := Trace())
    try:
        yield trace
    finally:
        _active_traces.remove(trace)
