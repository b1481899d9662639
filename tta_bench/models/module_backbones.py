"""Trained modules as backbones for the duration of one call."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import nn

from tta_bench.core.errors import InputError
from tta_bench.core.registry import BACKBONES, register_backbone


def copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy of `module`."""
    return copy.deepcopy(module)


def _create_snapshot(name: str, module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise InputError(f"backbones[{name!r}] must be a torch.nn.Module, not a {type(module).__name__}.")
    try:
        snapshot = copy_module(module)
    except Exception as error:
        raise InputError(f"backbones[{name!r}] cannot be copied. {type(error).__name__}: {error}") from error
    # The device, the mode and frozen parameters change no result, so they must not enter a cell's identity.
    snapshot.zero_grad()
    return snapshot.cpu().eval().requires_grad_(True)


@contextmanager
def register_modules(modules: Mapping[str, object]) -> Iterator[list[str]]:
    """Register a copy of each module as a trained backbone within the block, and yield their names.

    A module's tensors, attributes and user code enter the identity of its cells. The modules are not modified.

    Args:
        modules: By backbone name. Each maps (N, 3, H, W) images in [0, 1] to logits.

    Raises:
        InputError: A name is invalid or already registered, or a value is not a module that can be copied.
    """
    names: list[str] = []
    try:
        for name, module in modules.items():
            if name in BACKBONES or name == "train":
                raise InputError(f"The backbone name {name!r} is already in use. Choose another key in `backbones`.")
            # A partial, because code digests and the workers' pickles both include its arguments.
            register_backbone(name, trained=True)(partial(copy_module, _create_snapshot(name, module)))
            names.append(name)
        yield list(names)
    finally:
        for name in names:
            BACKBONES.entries.pop(name, None)
