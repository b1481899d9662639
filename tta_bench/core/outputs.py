"""Checks on output paths, and the one rule by which every command replaces an existing file."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from tta_bench.core.errors import InputError
from tta_bench.core.files import convert_write_errors


def check_replaceable(path: Path, is_reproducible: Callable[[Path], bool], *, force: bool = False) -> None:
    """Refuse to replace a file that the running command cannot make again.

    Args:
        path: The file that is about to be written.
        is_reproducible: Whether an existing file is an unedited output that the same command can make again.
        force: Replace any file.

    Raises:
        InputError: `path` is a directory, or is a file that is not reproducible and `force` is false.
    """
    if path.is_dir():
        raise InputError(f"Output path {path} is a directory. Expected a file name.")
    if path.exists() and not force and not is_reproducible(path):
        raise InputError(
            f"{path} exists, and this command cannot make it again. Choose another output path, or pass --force."
        )


def create_output_directory(directory: Path) -> None:
    """Create `directory` if it is missing, and test that a file can be written in it, before any long work.

    Raises:
        InputError: `directory` cannot be created or is not writable.
    """
    if directory.is_file():
        raise InputError(f"Output directory {directory} is a file. Expected a directory.")
    with convert_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
