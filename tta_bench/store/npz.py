"""Reading of `.npz` files. For thousands of small files, `np.load` spends much of its time parsing equal headers."""

import io
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_magic
from numpy.typing import NDArray


@lru_cache(maxsize=256)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = io.BytesIO(header)
    if (version := read_magic(stream)) != (1, 0):
        raise ValueError(f"An array has .npy version {version}; expected (1, 0).")
    return read_array_header_1_0(stream)


class NpzReader:
    """The arrays of one file, each decompressed on request. Raises as `np.load` does."""

    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
        self.names = {name.removesuffix(".npy") for name in self._archive.namelist()}

    def read_array(self, name: str) -> NDArray[Any]:
        """Read the array `name`. Raises ValueError for an array of objects."""
        content = self._archive.read(f"{name}.npy")
        offset = 10 + int.from_bytes(content[8:10], "little")  # the magic string, version and header length
        shape, is_fortran_order, dtype = _parse_header(content[:offset])
        array = np.frombuffer(content, dtype, offset=offset)
        return array.reshape(shape, order="F" if is_fortran_order else "C").copy()
