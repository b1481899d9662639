"""The digest of the code behind a method or a backbone, so that an edit is never a cache hit."""

import inspect
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import compute_digest
from tta_bench.core.source_files import SourceFile, compute_path_digest, find_source_files
from tta_bench.core.tracing import trace_accesses
from tta_bench.core.user_code import get_definition, is_project_module, loaded_plugins
from tta_bench.core.value_digest import ValueWalker

# For each imported file, its module's spec, which a reload replaces, and its digest when it was first hashed.
_first_digests: dict[Path, tuple[object, str]] = {}


@dataclass(frozen=True)
class CodeDigest:
    """The digest of an entry's code, and the path and digest of each file that a worker imports for itself."""

    digest: str
    imported: tuple[tuple[Path, str], ...]


@dataclass(frozen=True)
class EntryCode:
    """The source files of a registry entry, the user code that it reaches, and the digest of the values it reads."""

    files: list[SourceFile]
    code_objects: list[CodeType]
    value_digest: str | None


@cache
def verify_imported_file(file: Path, expected_digest: str) -> None:
    """Raise `InputError` if `file` has changed. One check per worker suffices: it keeps the code that it imported."""
    if not file.exists() or compute_path_digest(file) != expected_digest:
        raise InputError(f"{file} changed while the sweep was running.")


def get_entry_file(entry: Any) -> Path | None:
    """Return the file that defines a registry entry, or None for an entry from a notebook."""
    definition = get_definition(entry)
    file = getattr(sys.modules.get(definition.__module__), "__file__", None)
    if definition.__module__ == "__main__":  # Only its functions take the script's name along to a worker.
        members = vars(definition).values() if isinstance(definition, type) else [definition]
        functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
        file = next(filter(None, (function.__globals__.get("__file__") for function in functions)), None)
    return Path(file) if file else None


def find_entry_code(entry: Any) -> EntryCode:
    """Find the code of a method's class or a backbone's factory. This runs the `lazy` imports that it uses."""
    definition = get_definition(entry)
    owners = inspect.getmro(definition) if isinstance(definition, type) else (definition,)
    modules: list[tuple[str, Path | None]] = [(owner.__module__, None) for owner in owners]
    if definition is entry and is_project_module(definition.__module__):
        return EntryCode(find_source_files(modules), [], None)
    file = get_entry_file(entry)
    with trace_accesses():
        walker = ValueWalker(entry, file.parent if file else None)
    return EntryCode(find_source_files([*modules, *walker.modules]), walker.code_objects, walker.digest)


def _check_not_edited(file: SourceFile) -> None:
    module = sys.modules.get(file.module_name)
    spec = getattr(module, "__spec__", None)
    first_spec, first_digest = _first_digests.get(file.path, (None, ""))
    if spec is None or spec is not first_spec:
        _first_digests[file.path] = (spec, file.digest)
    elif first_digest != file.digest:
        raise InputError(f"{file.path} has changed since Python imported it. Reload that module, or restart Python.")


def compute_code_digest(entry: Any) -> CodeDigest:
    """Hash the files of `entry` and its base classes, their imports apart from libraries, and the values it reads.

    Args:
        entry: A method's class or a backbone's factory.

    Raises:
        InputError: An imported file was edited, and this process still holds its old code.
    """
    code = find_entry_code(entry)
    imported = [file for file in code.files if file.path not in loaded_plugins and file.module_name != "__main__"]
    for file in imported:
        _check_not_edited(file)
    file_digests = sorted(file.digest for file in code.files)
    return CodeDigest(
        compute_digest(get_definition(entry).__qualname__, file_digests, code.value_digest),
        tuple((file.path, file.digest) for file in imported),
    )
