"""Decoded images and masks, kept in a temporary file so that a worker decodes each once and its memory stays flat."""

import tempfile
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.files import get_cache_directory

MAX_CACHE_BYTES = 4 * 2**30


class DecodeCache:
    """A thread-safe mapping to arrays. Past `MAX_CACHE_BYTES`, or on a full disk, further arrays are not kept."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(dir=get_cache_directory())  # noqa: SIM115  # closed with this object
        self._lock = threading.Lock()
        self._offsets: dict[Hashable, int] = {}
        self._size = 0

    def __del__(self) -> None:
        with suppress(OSError, AttributeError):
            self._file.close()

    def load_array[Array: NDArray[Any]](self, key: Hashable, decode: Callable[[], Array]) -> Array:
        """Return a new copy of the array that `decode` gave for `key`, calling it only the first time."""
        with self._lock:
            if key in self._offsets:
                self._file.seek(self._offsets[key])
                cached: Array = np.load(self._file)
                return cached
        array = decode()
        with self._lock, suppress(OSError):
            if self._size + array.nbytes <= MAX_CACHE_BYTES:
                self._file.seek(self._size)
                np.save(self._file, array)
                self._file.flush()
                self._offsets[key], self._size = self._size, self._file.tell()
        return array
