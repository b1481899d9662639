"""Loads plugin files, and loads them again when they or anything that they read has changed."""

import importlib.util
import sys
import traceback
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path

from tta_bench.core.dependencies import compute_current_digest
from tta_bench.core.errors import InputError
from tta_bench.core.hashing import compute_digest
from tta_bench.core.registry import BACKBONES, DATASETS, METHODS
from tta_bench.core.source_files import find_source_files
from tta_bench.core.tracing import access_history, iterate_accesses, trace_accesses
from tta_bench.core.user_code import PLUGIN_PREFIX, loaded_plugins, plugin_packages

__all__ = ["PluginFiles", "load_plugin", "load_plugins", "loaded_plugins", "unload_plugin"]

PluginFiles = str | Path | Iterable[str | Path]


def _build_module_name(path: Path) -> str:
    return PLUGIN_PREFIX + compute_digest(str(path))[:12]


def _list_code_files(files: Iterable[str]) -> set[str]:
    """List the Python files that were imported while code in `files` was being traced."""
    return {name for accesses in iterate_accesses(files) for kind, name in accesses.digests if kind == "code"}


def _unload_outdated_plugins() -> None:
    """Unload each plugin, with the helper modules that it imported, if anything that they read has changed."""
    changed_files = {
        accesses.code.co_filename
        for accesses in iterate_accesses(access_history)
        if any(digest != compute_current_digest(key) for key, digest in accesses.digests.items())
    }
    if not changed_files:
        return
    traced_files, outdated_files = _list_code_files(access_history), set()
    for path in list(loaded_plugins):
        files = {str(file.path) for file in find_source_files([(_build_module_name(path), path)])}
        files |= _list_code_files(files)
        if files & changed_files:
            outdated_files |= files & traced_files
            unload_plugin(path)
    for name, module in list(sys.modules.items()):
        if (file := getattr(module, "__dict__", {}).get("__file__")) in outdated_files:
            _unload_module(name, file)


def _unload_module(name: str, file: str) -> None:
    module = sys.modules.pop(name, None)
    parent, _, child = name.rpartition(".")
    # `from parent import child` would otherwise find the old module as an attribute.
    if module and parent in sys.modules and vars(sys.modules[parent]).get(child) is module:
        delattr(sys.modules[parent], child)
    access_history.pop(file, None)
    for registry in (METHODS, DATASETS, BACKBONES):
        registry.unregister_module(name)


def load_plugin(file: Path | str, source: bytes | None = None) -> None:
    """Execute a plugin, unless it is loaded and unchanged. Loading it again replaces what it registered.

    Args:
        file: The plugin's path.
        source: The source to execute in place of the file's, as in a worker.

    Raises:
        InputError: The file does not exist, or executing it raised an exception.
    """
    path = Path(file).resolve()
    if source is None:
        if not path.is_file():
            raise InputError(f"There is no plugin file {file}.")
        source = path.read_bytes()
        _unload_outdated_plugins()
    if loaded_plugins.get(path) == source:
        return
    unload_plugin(path)
    name = _build_module_name(path)
    plugin_packages.add(name)
    spec = ModuleSpec(name, SourceFileLoader(name, str(path)), origin=str(path))
    spec.has_location = True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with trace_accesses():
            # Compiled from source: a bytecode cache misses an edit of equal length made within a second.
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        unload_plugin(path)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f" at line {lines[-1]}" if lines else ""
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"The plugin {file} failed to load{location}. {cause}") from error
    loaded_plugins[path] = source


def load_plugins(files: PluginFiles) -> None:
    """Load one plugin file or several. See `load_plugin`."""
    for file in [files] if isinstance(files, str | Path) else files:
        load_plugin(file)


def unload_plugin(path: Path) -> None:
    """Remove the plugin at the resolved `path`, and all that it registered."""
    loaded_plugins.pop(path, None)
    _unload_module(_build_module_name(path), str(path))
