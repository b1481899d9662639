"""A running cell's records, one checksummed slot per image and epoch. It keeps memory flat and survives a kill."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.tasks import TaskSpec
from tta_bench.metrics.binary import BINS
from tta_bench.metrics.calibration import CALIBRATION_BINS

TILE_SIZE = 128
_CHECKSUM_SIZE = 4


def create_record_type(task: TaskSpec, *, has_distances: bool) -> np.dtype[np.void]:
    """Return the structured type of one image's record at one epoch."""
    return np.dtype(
        [
            ("counts", "<u4", (task.class_count, BINS if task.is_binary else task.class_count)),
            ("calibration", "<f8", (CALIBRATION_BINS, 3)),
            ("hd95", "<f8", (task.class_count - 1 if has_distances else 0,)),
            ("cost", "<f4", (3,)),  # seconds, forward passes, backward passes
            ("tile", "u1", (TILE_SIZE**2 // 8 if task.is_binary else TILE_SIZE**2,)),  # see `pack_tile`
        ]
    )


def pack_tile(classes: NDArray[np.uint8], task: TaskSpec) -> NDArray[np.uint8]:
    """Flatten a (TILE_SIZE, TILE_SIZE) predicted class map, at one bit per pixel for a binary task."""
    return np.packbits(classes) if task.is_binary else classes.ravel()


def unpack_tile(packed: NDArray[np.uint8], task: TaskSpec) -> NDArray[np.uint8]:
    """Invert `pack_tile`."""
    return (np.unpackbits(packed) if task.is_binary else packed).reshape(TILE_SIZE, TILE_SIZE)


class RecordJournal:
    """A file of records, which is created if it does not exist.

    Args:
        path: The file.
        record_type: A result of `create_record_type`.
        epoch_count: The number of records per row.
        producer: Enters each checksum, with `record_type`, so that records written under other values read as missing.
    """

    def __init__(self, path: Path, record_type: np.dtype[np.void], epoch_count: int, producer: str = "") -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self.epoch_count, self._record_type = epoch_count, record_type
        self._slot_size = record_type.itemsize + _CHECKSUM_SIZE
        self._file, self._producer = path.open("r+b"), f"{producer}{record_type}".encode()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def write_record(self, row: int, epoch_index: int, record: tuple[object, ...]) -> None:
        """Write the fields of one record."""
        content = np.array([record], self._record_type).tobytes()
        self._file.seek((row * self.epoch_count + epoch_index) * self._slot_size)
        self._file.write(content + self._compute_checksum(content))
        self._file.flush()

    def find_records(self, row: int) -> NDArray[Any] | None:
        """Return the row's (epoch_count,) records, or None unless every one is intact."""
        self._file.seek(row * self.epoch_count * self._slot_size)
        slots = [self._file.read(self._slot_size) for _ in range(self.epoch_count)]
        contents = [slot[: self._record_type.itemsize] for slot in slots]
        if all(
            slot == content + self._compute_checksum(content) for slot, content in zip(slots, contents, strict=True)
        ):
            return np.frombuffer(b"".join(contents), self._record_type)
        return None

    def read_records(self, row: int) -> NDArray[Any]:
        """Return the row's (epoch_count,) records. Raise OSError unless every one is intact."""
        if (records := self.find_records(row)) is None:
            raise OSError(f"{self._file.name} lost row {row} while its cell was running")
        return records

    def read_fields(self, row_count: int, names: Sequence[str]) -> list[NDArray[Any]]:
        """Return each named field of all rows, as (epoch_count, row_count, ...). Raise OSError if one is lost."""
        fields = [self._record_type[name] for name in names]
        arrays = [np.empty((self.epoch_count, row_count, *field.shape), field.base) for field in fields]
        for row in range(row_count):
            records = self.read_records(row)
            for name, array in zip(names, arrays, strict=True):
                array[:, row] = records[name]
        return arrays

    def _compute_checksum(self, content: bytes) -> bytes:
        return zlib.crc32(self._producer + content).to_bytes(_CHECKSUM_SIZE, "little")
