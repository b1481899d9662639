"""Files and environment variables that a plugin read, each with a digest of its content."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath
from string import Template
from typing import Literal

from tta_bench.core.hashing import compute_cached_file_digest, compute_digest
from tta_bench.core.source_files import compute_source_digest

type DependencyKind = Literal["file", "code", "directory", "variable", "location"]
type DependencyKey = tuple[DependencyKind, str]

MISSING = "missing"

# A larger directory that an option names is covered by its listing, and by the files that are seen to be read.
MAX_OPTION_DIRECTORY_ENTRIES = 1000


@dataclass(frozen=True)
class Dependency:
    """One input of a result that is not in its cell's key.

    Attributes:
        kind: A data file, a Python file, a directory listing, an environment variable, or a location from which
            the plugin may have derived absolute paths.
        name: The variable's name, or the path as the plugin gave it. A path is a `string.Template` in which
            `${NAME}` stands for the value of an environment variable, because values are never stored.
        digest: The SHA-256 of the content, or `MISSING`.
    """

    kind: DependencyKind
    name: str
    digest: str

    @property
    def key(self) -> DependencyKey:
        """The kind and the name."""
        return self.kind, self.name

    def expand_key(self) -> DependencyKey:
        """Return `key` with the current values of environment variables in its path."""
        return self.key if self.kind == "variable" else (self.kind, Template(self.name).safe_substitute(os.environ))


def compute_variable_digest(name: str, value: str | None) -> str:
    """Hash the `value` of the environment variable `name`."""
    return MISSING if value is None else compute_digest(name, value)


def compute_current_digest(key: DependencyKey) -> str:
    """Hash the current content of a path or an environment variable. Return `MISSING` if it cannot be read."""
    kind, name = key
    if kind == "variable":
        return compute_variable_digest(name, os.environ.get(name))
    path = Path(name)
    try:
        if kind == "directory":
            return compute_digest(sorted(child.name for child in path.iterdir() if child.name != "__pycache__"))
        if not path.is_file():  # Reading a pipe would consume it.
            return compute_digest("exists") if path.exists() else MISSING
        return compute_source_digest(path.read_bytes()) if kind == "code" else compute_cached_file_digest(path)
    except OSError, ValueError:
        return MISSING


def create_file_key(path: str | os.PathLike[str]) -> DependencyKey:
    """Create the key of the file at `path`. Python files are hashed without comments and docstrings."""
    normalized = PurePath(path)
    return "code" if normalized.suffix == ".py" else "file", str(normalized)


def _iterate_option_keys(values: Iterable[object]) -> Iterator[DependencyKey]:
    """Yield the existing files and directories that option values name."""
    for value in values:
        if not isinstance(value, str) or not value.strip("./"):
            continue
        with suppress(OSError, RuntimeError):
            path = Path(value).expanduser()
            if path.is_file():
                yield create_file_key(path)
            elif path.is_dir():
                yield "directory", str(path)
                children = list(islice(path.rglob("*"), MAX_OPTION_DIRECTORY_ENTRIES + 1))
                if len(children) <= MAX_OPTION_DIRECTORY_ENTRIES:
                    yield from (create_file_key(child) for child in children if child.is_file())


def compute_option_digests(values: Iterable[object]) -> dict[DependencyKey, str]:
    """Hash each existing file or directory that one of the option `values` names."""
    return {key: compute_current_digest(key) for key in _iterate_option_keys(values)}


def have_conflict(first: Iterable[Dependency], second: Iterable[Dependency], *, match_file_names: bool = False) -> bool:
    """Return whether two results read different contents from one dependency.

    Args:
        first: The dependencies of one result.
        second: The dependencies of the other.
        match_file_names: Also take files of one name in different directories, as on two machines, as one.
    """

    def group_digests(dependencies: Iterable[Dependency], by_file_name: bool) -> dict[DependencyKey, set[str]]:
        digests: dict[DependencyKey, set[str]] = {}
        for dependency in dependencies:
            if dependency.kind != "location":
                name = Path(dependency.name).name if by_file_name else dependency.name
                digests.setdefault((dependency.kind, name), set()).add(dependency.digest)
        return digests

    first, second = tuple(first), tuple(second)
    for by_file_name in {False, match_file_names}:
        left, right = group_digests(first, by_file_name), group_digests(second, by_file_name)
        if any(left[key].isdisjoint(right[key]) for key in left.keys() & right.keys()):
            return True
    return False
