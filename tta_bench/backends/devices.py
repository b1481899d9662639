"""Device selection and description, seeding, and conversion of images to tensors."""

import platform
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tta_bench.core.errors import InputError


def resolve_device(name: str) -> str:
    """Return the device that `name` (auto, cpu, cuda or cuda:N) selects. Raise InputError if it does not exist."""
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name != "cpu" and int(name.partition(":")[2] or 0) >= device_count:
        visible = f"only {device_count} CUDA device(s), numbered from 0" if device_count else "no CUDA GPU"
        raise InputError(f"--device {name} is not available: PyTorch sees {visible}. Use --device cpu or auto.")
    return name


def use_device(device: torch.device | str) -> AbstractContextManager[object]:
    """Make a CUDA device the current one within the block, so that a plugin's `.cuda()` selects it."""
    return torch.cuda.device(device) if torch.device(device).type == "cuda" else nullcontext()


def describe_hardware(device: torch.device) -> str:
    """Return the GPU's name, or the processor's name with its instruction set and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} thread(s)"


def describe_arithmetic(device: torch.device, precision: str) -> str:
    """Return what `precision` means on `device` under PyTorch's current flags, as in `fp32 with TF32 convolutions`."""
    if precision != "fp32" or device.type != "cuda" or not torch.cuda.is_tf32_supported():
        return precision
    backends = {"convolutions": torch.backends.cudnn.conv, "matrix products": torch.backends.cuda.matmul}  # type: ignore[attr-defined]
    operations = [name for name, backend in backends.items() if backend.fp32_precision == "tf32"]
    return f"fp32 with TF32 {' and '.join(operations)}" if operations else precision


def to_float_images(pixels: Tensor) -> Tensor:
    """Convert (N, H, W, C) bytes to (N, C, H, W) in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).contiguous() / 255


def to_batch(images: Sequence[NDArray[np.uint8]], device: torch.device) -> Tensor:
    """Convert N arrays of (H, W, C) bytes to (N, C, H, W) in [0, 1] on `device`."""
    return to_float_images(torch.from_numpy(np.stack(images)).to(device))


def seed_host_generators(seed: int) -> None:
    """Seed the global generators of `random`, numpy and torch's CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_everything(seed: int) -> None:
    """Seed the host's global generators and those of every CUDA device in use."""
    seed_host_generators(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def get_random_state(device: torch.device) -> tuple[object, ...]:
    """Return a comparable value that changes with any draw from a global generator of the host or of `device`."""
    numpy_state = [np.asarray(part).tobytes() for part in np.random.get_state()]
    device_state = torch.cuda.get_rng_state(device).numpy().tobytes() if device.type == "cuda" else None
    return random.getstate(), numpy_state, torch.get_rng_state().numpy().tobytes(), device_state
