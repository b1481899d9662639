"""Serializes a call, with the plugins and registry entries that it needs, for a worker or a Slurm job."""

import io
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn

import cloudpickle

from tta_bench.core.plugins import load_plugin, loaded_plugins
from tta_bench.core.registry import BACKBONES, METHODS
from tta_bench.core.tracing import trace_accesses
from tta_bench.core.user_code import (
    is_lazy_import,
    is_user_module,
    iterate_code_names,
    plugin_packages,
    resolve_lazy_import,
)


class _FailedImport:
    """Stands for a `lazy` import that fails, which is an error only if the code uses it."""

    def __init__(self, description: str) -> None:
        self.description = description

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ImportError(f"Failed to run {self.description}.")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if is_lazy_import(value):
            return _FailedImport, (repr(value),)
        if isinstance(value, FunctionType) and is_user_module(value.__globals__.get("__name__")):
            # cloudpickle copies the globals of a notebook's function, and cannot copy a pending import.
            namespace = value.__globals__
            for name in namespace.keys() & set(iterate_code_names(value.__code__)):
                namespace[name] = resolve_lazy_import(namespace[name])
        return super().reducer_override(value)


def serialize_value(value: object) -> bytes:
    """Pickle `value`, including classes and functions that were defined in a notebook or a script."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def serialize_call(function: Callable[..., object], *args: object, **kwargs: object) -> bytes:
    """Serialize `function(*args, **kwargs)` with the sources of the loaded plugins and all registered entries."""
    # Pickled twice, because the inner pickle names modules that exist only once the plugins are loaded.
    call = serialize_value((METHODS.entries, BACKBONES.entries, function, args, kwargs))
    return pickle.dumps((loaded_plugins, plugin_packages, call))


def run_serialized_call(payload: bytes, *leading_args: object) -> Any:
    """Load the plugins of a `serialize_call` payload, and run its call with `leading_args` before its arguments."""
    plugins, packages, call = pickle.loads(payload)
    plugin_packages.update(packages)
    for path, source in plugins.items():
        load_plugin(path, source)
    with trace_accesses():  # Unpickling imports the modules of installed plugins.
        methods, backbones, function, args, kwargs = pickle.loads(call)
    METHODS.entries |= methods
    BACKBONES.entries |= backbones
    return function(*leading_args, *args, **kwargs)
