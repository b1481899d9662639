"""Normalize paths and file names."""

import os
import unicodedata
from pathlib import Path

from tta_bench.core.errors import InputError


def make_absolute(path: Path) -> Path:
    """Return the normalized absolute path. Unlike `resolve`, this keeps the name of a symbolic link."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC: macOS stores an accented letter as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def find_optional_file(directory: Path, name: str) -> Path | None:
    """Return the file in `directory` with the lowercase `name` in any case. Raises `InputError` for several."""
    matches = sorted(directory.glob(name, case_sensitive=False))
    if len(matches) > 1:
        raise InputError(f"{directory} holds {' and '.join(path.name for path in matches)}. Keep one of them.")
    return matches[0] if matches else None
