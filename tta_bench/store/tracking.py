"""Records the dependencies of a running cell, and checks those of a stored result or a journal."""

import json
import os
import re
import shutil
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tta_bench.core.code_digest import CodeDigest, EntryCode, find_entry_code, get_entry_file, verify_imported_file
from tta_bench.core.dependencies import Dependency, DependencyKey, compute_current_digest, compute_option_digests
from tta_bench.core.errors import InputError
from tta_bench.core.files import convert_write_errors, write_atomically
from tta_bench.core.hashing import compute_digest
from tta_bench.core.registry import BACKBONES, METHODS
from tta_bench.core.tracing import (
    CHANGED,
    CodeAccesses,
    Trace,
    access_history,
    iterate_accesses,
    monitor_calls,
    trace_accesses,
    variable_names,
)
from tta_bench.core.user_code import get_definition, is_project_module
from tta_bench.store.cells import PROGRESS_DIRECTORY
from tta_bench.store.schema import CellSpec

_LOG_FILE = "dependencies.jsonl"
_PLUGIN_LOCATION, _WORKING_DIRECTORY = "plugins", "working directory"


def _get_user_entries(spec: CellSpec) -> dict[str, Any]:
    """Return the cell's method and backbone, by those words, unless they are built in."""
    names = {"method": (METHODS, spec.method_name), "backbone": (BACKBONES, spec.context.backbone)}
    entries = {role: registry.get(name) for role, (registry, name) in names.items() if name in registry}
    return {role: entry for role, entry in entries.items() if not is_project_module(get_definition(entry).__module__)}


def _compute_location_digest(name: str, spec: CellSpec) -> str:
    if name == _WORKING_DIRECTORY:
        return compute_digest(str(Path.cwd()))
    return compute_digest([str(file and file.parent) for file in map(get_entry_file, _get_user_entries(spec).values())])


def are_dependencies_current(dependencies: Iterable[Dependency], spec: CellSpec) -> bool:
    """Return whether a run of `spec` in this process would find every dependency with its recorded content."""
    return all(
        dependency.digest
        == (
            _compute_location_digest(dependency.name, spec)
            if dependency.kind == "location"
            else compute_current_digest(dependency.expand_key())
        )
        for dependency in dependencies
    )


def _list_earlier_accesses(entry: Any, code: EntryCode) -> list[CodeAccesses]:
    """List this process's earlier accesses whose values `entry` may still hold.

    The entry's own file may define other methods, so only its module level and the code that it reaches count there.
    """
    own_file = str(get_entry_file(entry))
    reached_ids = {id(code_object) for code_object in code.code_objects}
    packages = tuple(f"{file.path}{os.sep}" for file in code.files if file.path.is_dir())
    helper_files = {str(file.path) for file in code.files} - {own_file}
    accesses = [
        candidate
        for candidate in iterate_accesses(access_history)
        if id(candidate.code) in reached_ids
        or (file := candidate.code.co_filename) in helper_files
        or file.startswith(packages)
        or (file == own_file and candidate.code.co_name == "<module>")
    ]
    imported_files = {name for candidate in accesses for kind, name in candidate.digests if kind == "code"}
    return [*accesses, *iterate_accesses(imported_files - helper_files - {own_file})]


class DependencyTracker:
    """Collects the dependencies of one running cell, and logs them beside its journal as they are found.

    Attributes:
        backbone_key: Changes whenever a model that this process built earlier must be built again.
    """

    def __init__(self, directory: Path, spec: CellSpec, code: CodeDigest, trace: Trace) -> None:
        """Start tracking. See `track_dependencies`."""
        self._spec, self._trace = spec, trace
        self._log_path = directory / PROGRESS_DIRECTORY / _LOG_FILE
        self._planned_digests = {str(path): digest for path, digest in code.imported}
        self._hashed_files: set[str] = set()  # already part of the cell's key
        self._earlier_digests: dict[DependencyKey, str] = {}
        self._option_digests = compute_option_digests(spec.options.values())
        trace.option_keys = set(self._option_digests)
        self.backbone_key: Hashable = None
        for role, entry in _get_user_entries(spec).items():
            digests = self._inherit_accesses(entry)
            if role == "backbone":
                data_keys = sorted(key for key in digests if key[0] != "code")
                self.backbone_key = (entry, compute_digest([*map(compute_current_digest, data_keys)]))
        self._resumed = self._resume_journal()
        write_atomically(self._log_path, self._format_log(self._resumed), durable=False)
        for key in self._get_digests():
            self._log_key(key)
        trace.on_update = self._log_key

    def _inherit_accesses(self, entry: Any) -> dict[DependencyKey, str]:
        code = find_entry_code(entry)
        monitor_calls(code.code_objects)
        self._hashed_files |= {str(file.path) for file in code.files}
        digests = {
            key: digest
            for accesses in _list_earlier_accesses(entry, code)
            for key, digest in accesses.digests.items()
            if key not in accesses.option_keys or key in self._option_digests
        }
        self._earlier_digests |= digests
        return digests

    def _resume_journal(self) -> list[Dependency]:
        """Return the dependencies of an interrupted run, or discard its progress if any of them has changed."""
        with suppress(OSError, ValueError, TypeError):
            logged = {
                (kind, name): digest for kind, name, digest in map(json.loads, self._log_path.read_bytes().splitlines())
            }
            dependencies = [Dependency(kind, name, digest) for (kind, name), digest in logged.items() if digest]
            if are_dependencies_current(dependencies, self._spec):
                return dependencies
        if self._log_path.parent.exists():
            with convert_write_errors(self._log_path.parent):
                shutil.rmtree(self._log_path.parent)
        return []

    def _get_digests(self) -> dict[DependencyKey, str]:
        assumed = self._option_digests | self._earlier_digests
        unwritten = {key: digest for key, digest in assumed.items() if key not in self._trace.written_keys}
        return unwritten | self._trace.digests

    def _create_dependencies(self, key: DependencyKey, digest: str) -> list[Dependency]:
        """Create the stored form of `key`, followed by whatever its path may have been derived from."""
        kind, name = key
        if kind == "variable":
            return [Dependency(kind, name, digest)]
        if kind == "code" and name in self._hashed_files:
            return []
        variables = {os.environ.get(variable, ""): variable for variable in sorted(variable_names)}
        values = [value for value in variables if value and value in name and variables[value].isidentifier()]
        pattern = "|".join([*map(re.escape, sorted(values, key=len, reverse=True)), r"\$"])
        template = re.sub(pattern, lambda match: f"${{{variables[match[0]]}}}" if match[0] in values else "$$", name)
        origins = [
            Dependency("variable", variables[value], compute_current_digest(("variable", variables[value])))
            for value in values
        ]
        # A copy of the plugin elsewhere would derive another path from `__file__`, and read another file.
        if Path(template).is_absolute() and key not in self._option_digests:
            locations = [_PLUGIN_LOCATION, *([_WORKING_DIRECTORY] if Path(name).is_relative_to(Path.cwd()) else [])]
            origins += [Dependency("location", item, _compute_location_digest(item, self._spec)) for item in locations]
        return [Dependency(kind, template, digest), *origins]

    @staticmethod
    def _format_log(dependencies: Iterable[Dependency]) -> str:
        return "".join(json.dumps([*dependency.key, dependency.digest]) + "\n" for dependency in dependencies)

    def _log_key(self, key: DependencyKey) -> None:
        """Append the state of `key` to the log before the plugin uses it. An empty digest withdraws a dependency."""
        digest = self._get_digests().get(key, "")
        dependencies = self._create_dependencies(key, digest)
        with convert_write_errors(self._log_path), self._log_path.open("a") as log:
            log.write(self._format_log(dependencies if digest else dependencies[:1]))

    def _check_unchanged(self, key: DependencyKey, digest: str) -> None:
        is_inherited = key in self._earlier_digests and key not in self._trace.digests
        if (
            key in self._trace.written_keys
            or key[0] == "directory"
            or not (is_inherited or key in self._trace.opened_keys)
        ):
            return
        planned_digest = self._planned_digests.get(key[1]) if key[0] == "code" else None
        if digest != CHANGED and digest == (planned_digest or compute_current_digest(key)):
            return
        shutil.rmtree(self._log_path.parent, ignore_errors=True)
        self._trace.on_update = lambda key: None
        name = next((dependency.name for dependency in self._create_dependencies(key, digest)), key[1])
        if is_inherited:
            raise InputError(f"{name} has changed since this process read it. Restart Python, and run the sweep again.")
        raise InputError(f"{name} changed while the sweep was running.")

    def collect_dependencies(self) -> tuple[Dependency, ...]:
        """Return all dependencies of the cell, for its `Outcome`.

        Raises:
            InputError: A dependency changed after it was read, so the result would match neither content.
        """
        self._trace.on_update = lambda key: None
        dependencies = {dependency.key: dependency for dependency in self._resumed}
        for key, digest in self._get_digests().items():
            self._check_unchanged(key, digest)
            dependencies |= {dependency.key: dependency for dependency in self._create_dependencies(key, digest)}
        return tuple(dependencies[key] for key in sorted(dependencies))


@contextmanager
def track_dependencies(directory: Path, spec: CellSpec, code: CodeDigest) -> Iterator[DependencyTracker]:
    """Track what a cell's method and backbone read. Enter this before building the model or opening the journal.

    Progress that an interrupted run made under other dependencies is discarded.

    Args:
        directory: The cell's directory.
        spec: The cell.
        code: The method's code digest at planning time.

    Raises:
        InputError: A source file has changed since planning.
        WriteError: The cell's directory is not writable.
    """
    for file, digest in code.imported:
        verify_imported_file(file, digest)
    with trace_accesses() as trace:
        yield DependencyTracker(directory, spec, code, trace)
