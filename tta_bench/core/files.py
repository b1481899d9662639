"""Atomic writes, file locks and the cache directory."""

import errno
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
lazy import filelock

from tta_bench.core.errors import InputError


class WriteError(InputError, OSError):
    """The file system refused a write or a lock. The message is one line that names the path and the cause."""


def create_write_error(path: Path | str, error: OSError) -> WriteError:
    """Create the error for a write to `path` that failed with `error`."""
    advice = (
        "Use a directory on a file system that supports flock."
        if error.errno == errno.ENOLCK
        else "Check the permissions and the free space, or use another path."
    )
    return WriteError(f"Cannot write to {path}: {error.strerror or error}. {advice}")


@contextmanager
def convert_write_errors(path: Path | str) -> Iterator[None]:
    """Raise `WriteError`, naming `path`, in place of an `OSError` from the block."""
    try:
        yield
    except WriteError, filelock.Timeout:
        raise
    except OSError as error:
        raise create_write_error(path, error) from error


@contextmanager
def hold_lock(path: Path, *, timeout: float = -1) -> Iterator[None]:
    """Hold an exclusive inter-process lock, which the kernel releases if the process dies.

    Args:
        path: The lock file. It is created if it is missing.
        timeout: Seconds to wait for another holder: 0 for one attempt, -1 without limit.

    Raises:
        filelock.Timeout: The lock was still held elsewhere after `timeout`.
        WriteError: The directory is not writable, or its file system has no locks.
    """
    with convert_write_errors(path):
        lock = filelock.FileLock(path, thread_local=False).acquire(timeout=timeout)
    with lock:
        yield


def get_cache_directory(*parts: str) -> Path:
    """Return the subdirectory `parts` of the cache directory, creating it. Raises `WriteError` on failure."""
    directory = Path(os.environ.get("TTA_BENCH_CACHE") or platformdirs.user_cache_dir("tta-bench"), *parts).expanduser()
    with convert_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def write_files_atomically(contents: Mapping[Path, bytes | str], *, durable: bool = True) -> None:
    """Write all files under temporary names, then rename them in order, so that a failed write replaces none.

    Args:
        contents: The content of each path. A symbolic link at a path is replaced, not followed.
        durable: Flush each file to the disk before renaming it.

    Raises:
        WriteError: A file could not be written.
    """
    temporary_paths = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in contents}
    try:
        for path, content in contents.items():
            with convert_write_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with temporary_paths[path].open("xb") as file:
                    file.write(content.encode() if isinstance(content, str) else content)
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
        for path, temporary_path in temporary_paths.items():
            with convert_write_errors(path):
                temporary_path.replace(path)
    finally:
        for temporary_path in temporary_paths.values():
            with suppress(OSError):
                temporary_path.unlink()


def write_atomically(path: Path, content: bytes | str, *, durable: bool = True) -> None:
    """Write one file so that readers see the old content or the new. See `write_files_atomically`."""
    write_files_atomically({path: content}, durable=durable)


def slugify(text: str, max_length: int = 32) -> str:
    """Convert `text` to a safe file name component of at most `max_length` characters."""
    return re.sub(r"[^A-Za-z0-9.+-]+", "-", text).strip(".-")[:max_length] or "x"
