"""A process-wide cache of tensors that depend only on shapes, safe for CUDA streams and graphs."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

MAX_CACHED_BYTES = 128 * 2**20

# Never evicted: a captured graph reads these addresses and holds no reference to the tensors.
_constants: dict[tuple[Hashable, torch.device], Tensor] = {}


def get_constant(key: Hashable, device: torch.device, build: Callable[[], Tensor]) -> Tensor:
    """Return the cached result of `build()`, which the caller must not modify.

    A result is not cached during CUDA graph capture, when it has no values yet, nor beyond `MAX_CACHED_BYTES`.

    Args:
        key: Everything except the device that determines the result, including its dtype.
        device: The device of the result.
        build: Computes the result on `device` without a host-to-device copy.
    """
    if torch.compiler.is_compiling():
        return build()
    if (constant := _constants.get((key, device))) is not None:
        return constant
    with torch.inference_mode(False):  # an inference tensor cannot be saved for a later backward pass
        constant = build()
    if constant.nbytes + sum(tensor.nbytes for tensor in list(_constants.values())) > MAX_CACHED_BYTES:
        return constant
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return constant
            torch.cuda.current_stream().synchronize()  # other streams read the tensor without waiting for this one
    return _constants.setdefault((key, device), constant)
