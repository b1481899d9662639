"""Random draws that are equal on every device, and that a CUDA graph takes as inputs."""

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

type Draw = Callable[[], Tensor]

# The engine sets this while it records or captures a call.
DRAW_HANDLER: ContextVar[Callable[[Draw], Tensor] | None] = ContextVar("DRAW_HANDLER", default=None)


def draw_random(draw: Draw, device: torch.device | None = None) -> Tensor:
    """Return the result of `draw` on `device`, in a way that keeps a method capturable.

    Args:
        draw: Makes a CPU tensor of a fixed shape from the global generators, as `lambda: torch.rand(4)` does.
            A replay calls it again, so it must depend on nothing else that changes.
        device: If None, the result may be on the CPU or on the model's device.
    """
    handler = DRAW_HANDLER.get()
    values = handler(draw) if handler else draw()
    return values if device is None else values.to(device, non_blocking=True)
