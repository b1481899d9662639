"""Summaries of all state that a method can keep, each under a name that its author would recognize."""

import hashlib
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dis import get_instructions
from functools import partial
from itertools import count
from types import CodeType, FunctionType, GeneratorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tta_bench.adaptation.adapter import Adapter
from tta_bench.core.user_code import is_user_module, iterate_code_objects, resolve_lazy_import

type StateSummary = dict[str, object]
type Members = Iterator[tuple[str, object]]

MAX_DEPTH = 32
_SCALAR_TYPES = (type(None), int, float, complex, str, bytes, np.generic, count)


def hash_tensor(tensor: Tensor) -> object:
    """Return a digest of the tensor's values."""
    return hashlib.sha1(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()).digest()


def summarize_state(
    method: type[Adapter], roots: Mapping[str, object], summarize_tensor: Callable[[Tensor], object] = hash_tensor
) -> StateSummary:
    """Return a comparable summary of every value that `roots` reach, keyed by an expression such as `self.count`.

    Args:
        method: Globals, closures and class attributes are followed in its modules and in other user code.
        roots: The starting values, by name.
        summarize_tensor: Gives the summary of each tensor.
    """
    walker = _StateWalker(method, summarize_tensor)
    for name, value in roots.items():
        walker.visit_value(name, value)
    return walker.summary


def list_changed_names(before: StateSummary, after: StateSummary) -> list[str]:
    """Return the names whose values differ between two summaries."""
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


class _StateWalker:
    def __init__(self, method: type[Adapter], summarize_tensor: Callable[[Tensor], object]) -> None:
        self.modules = {owner.__module__ for owner in method.__mro__ if owner not in Adapter.__mro__}
        self.packages = {name.partition(".")[0] for name in self.modules} - {"tta_bench"}
        self.summarize_tensor = summarize_tensor
        self.summary: StateSummary = {}
        self.visited: dict[int, object] = {}  # keeps each value alive, so that no id is reused

    def visit_value(self, name: str, value: Any, depth: int = 0) -> None:
        value = resolve_lazy_import(value)  # or its first use would look like a change
        if isinstance(value, Tensor):
            self.summary[name] = self.summarize_tensor(value)
            if value.is_leaf and value.grad is not None:
                self.summary[f"{name}.grad"] = self.summarize_tensor(value.grad)
        elif (summary := _summarize_leaf(value)) is not None:
            self.summary[name] = summary
        elif id(value) not in self.visited and depth < MAX_DEPTH:
            self.visited[id(value)] = value
            self.summary[name] = type(value)
            for member_name, member in self._iterate_members(name, value):
                self.visit_value(member_name, member, depth + 1)

    def _is_method_module(self, module: str | None) -> bool:
        return module is not None and (module in self.modules or module.partition(".")[0] in self.packages)

    def _is_followed_module(self, module: str | None) -> bool:
        return self._is_method_module(module) or (module in sys.modules and is_user_module(module))

    def _iterate_members(self, name: str, value: Any) -> Members:
        if isinstance(value, type):
            for owner in value.__mro__:
                if self._is_followed_module(owner.__module__):
                    yield from _iterate_attributes(owner.__name__, owner)
        elif isinstance(value, ModuleType):
            if self._is_followed_module(value.__name__):
                yield from _iterate_attributes(name, value)
        elif isinstance(value, FunctionType):
            if self._is_followed_module(value.__module__):
                yield from _iterate_function_state(name, value)
        elif isinstance(value, MethodType):
            yield from ((name, value.__func__), (f"{name}.__self__", value.__self__))
        elif isinstance(value, staticmethod | classmethod):
            yield name, value.__func__
        elif isinstance(value, partial):
            yield f"{name}.args", (value.func, value.args, value.keywords)
        elif isinstance(value, GeneratorType):
            yield name + ".frame", value.gi_frame and (value.gi_frame.f_lasti, dict(value.gi_frame.f_locals))
        elif isinstance(value, Mapping):
            for index, (key, member) in enumerate(value.items()):
                yield f"{name}[{key if isinstance(key, str) else index!r}]", member
        elif isinstance(value, list | tuple | set | deque):
            yield from ((f"{name}[{index}]", member) for index, member in enumerate(value))
        elif isinstance(value, nn.Module) and not self._is_method_module(type(value).__module__):
            yield from _iterate_layer_state(name, value)
        else:
            yield from _iterate_attributes(name, value)
            yield from _iterate_slots(name, value)


def _summarize_leaf(value: object) -> object:
    """Return None for a value that has members."""
    if isinstance(value, _SCALAR_TYPES):
        return repr(value)
    if isinstance(value, torch.Generator):
        return hash_tensor(value.get_state())
    if isinstance(value, np.ndarray):
        return hashlib.sha1(value.tobytes()).digest()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr([np.asarray(part).tobytes() for part in value.get_state()])
    if isinstance(value, Iterator) and hasattr(value, "__length_hint__"):
        return value.__length_hint__()
    return value.getstate() if type(value) is random.Random else None


def _iterate_attributes(name: str, value: object) -> Members:
    attributes = getattr(value, "__dict__", {})
    return ((f"{name}.{key}", member) for key, member in list(attributes.items()) if not key.endswith("__"))


def _iterate_slots(name: str, value: object) -> Members:
    for owner in type(value).__mro__:
        if "__slots__" in vars(owner):
            slots = (key for key, member in vars(owner).items() if isinstance(member, MemberDescriptorType))
            yield from ((f"{name}.{key}", getattr(value, key, None)) for key in slots)


def _iterate_layer_state(name: str, layer: nn.Module) -> Members:
    """Leave out a layer's lists and other containers, which may be scratch space that every forward pass writes."""
    for table in (layer._parameters, layer._buffers, layer._modules):
        yield from ((f"{name}.{key}", member) for key, member in table.items())
    for key, member in vars(layer).items():
        if isinstance(member, bool | int | float | Tensor) or (key.endswith("_hooks") and member):
            yield f"{name}.{key}", member


def _iterate_global_names(code: CodeType) -> Iterator[str]:
    for nested in iterate_code_objects(code):
        yield from (instruction.argval for instruction in get_instructions(nested) if "GLOBAL" in instruction.opname)


def _iterate_function_state(name: str, function: FunctionType) -> Members:
    for key in _iterate_global_names(function.__code__):
        if key in function.__globals__:
            yield key, function.__globals__[key]
    yield f"the defaults of {name}", (function.__defaults__, function.__kwdefaults__)
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    yield from zip(function.__code__.co_freevars, cells, strict=True)
    yield from _iterate_attributes(name, function)
