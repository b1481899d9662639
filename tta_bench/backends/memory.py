"""Peak memory above a baseline: allocated memory on a GPU, and resident memory on a CPU under Linux."""

import ctypes
from contextlib import suppress
from pathlib import Path

import torch


class PeakMemoryMeter:
    """Measure the most memory that is in use from now on, beyond what is in use now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._baseline_bytes: int | None = None
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self._baseline_bytes = self._read_peak_bytes()
            return
        with suppress(OSError, AttributeError, TypeError):
            ctypes.CDLL(None).malloc_trim(0)  # or reuse of a heap that earlier work grew would not count
            Path("/proc/self/clear_refs").write_text("5")
            self._baseline_bytes = self._read_peak_bytes()

    def read_megabytes(self) -> float | None:
        """Return the peak so far, or None on a system that cannot reset its peak."""
        return None if self._baseline_bytes is None else (self._read_peak_bytes() - self._baseline_bytes) / 2**20

    def _read_peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
