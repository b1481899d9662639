"""One generic registry, filled by the decorators that entry points, plugin files and notebooks run."""

import importlib
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from tta_bench.core.errors import InputError, create_unknown_name_error
from tta_bench.core.user_code import PLUGIN_PREFIX, get_definition, is_project_module, plugin_packages
lazy from tta_bench.core.tracing import trace_accesses


def _get_module_name(entry: object) -> str:
    name: str = get_definition(entry).__module__
    return name


def _is_redefinition(old_entry: object, new_entry: object) -> bool:
    """Return whether `new_entry` comes from running a notebook cell again, or from reloading a module."""
    old, new = get_definition(old_entry), get_definition(new_entry)
    if old.__module__ != new.__module__ or old.__module__.startswith(PLUGIN_PREFIX):
        return False
    is_interactive = not hasattr(sys.modules.get(old.__module__), "__file__")
    return is_interactive or old.__qualname__ == new.__qualname__


class Registry[T]:
    """Maps names to entries. Names are listed from package metadata, and a module is imported only on lookup."""

    def __init__(self, kind: str) -> None:
        """Create an empty registry for the entry point group `tta_bench.{kind}s`."""
        self.kind = kind
        self.entries: dict[str, Any] = {}

    @cached_property
    def _entry_point_modules(self) -> dict[str, str]:
        modules: dict[str, str] = {}
        for entry_point in entry_points(group=f"tta_bench.{self.kind}s"):
            if modules.setdefault(entry_point.name, entry_point.module) != entry_point.module:
                raise self._create_duplicate_error(entry_point.name, modules[entry_point.name])
        return modules

    def _create_duplicate_error(self, name: str, module: str) -> InputError:
        owner = getattr(sys.modules.get(module), "__file__", module) if module.startswith(PLUGIN_PREFIX) else module
        return InputError(f"The {self.kind} name '{name}' is already registered by {owner}. Choose another name.")

    def register[Entry](self, name: str) -> Callable[[Entry], Entry]:
        """Return a decorator that registers a class or function as `name`. A redefinition replaces the old entry.

        Raises:
            InputError: `name` is empty, contains a comma, or belongs to another definition.
        """
        if not isinstance(name, str) or not name or name != name.strip() or "," in name:
            raise InputError(f'Give the {self.kind} a name without commas, as in @register_{self.kind}("mine").')

        def add_entry(entry: Entry) -> Entry:
            module = _get_module_name(entry)
            if name in self.entries and not _is_redefinition(self.entries[name], entry):
                raise self._create_duplicate_error(name, _get_module_name(self.entries[name]))
            owner = self._entry_point_modules.get(name, module)
            if not f"{module}.".startswith(f"{owner}."):
                raise self._create_duplicate_error(name, owner)
            plugin_packages.add(module.partition(".")[0])
            self.entries[name] = entry
            return entry

        return add_entry

    def unregister_module(self, module: str) -> None:
        """Remove the entries that the module named `module` defines."""
        self.entries = {name: entry for name, entry in self.entries.items() if _get_module_name(entry) != module}

    def list_names(self) -> list[str]:
        """List all names in sorted order, without importing anything."""
        return sorted({*self._entry_point_modules, *self.entries})

    def __contains__(self, name: str) -> bool:
        return name in self.entries or name in self._entry_point_modules

    def check_name(self, name: str) -> None:
        """Raise `InputError` if `name` is unknown, without importing anything."""
        if name not in self:
            raise InputError(
                f"{create_unknown_name_error(self.kind, name, self.list_names())} --plugin FILE adds your own."
            )

    def get(self, name: str) -> T:
        """Return the entry `name`, importing its module if necessary.

        Raises:
            InputError: `name` is unknown, or its module fails to import or does not register it.
        """
        self.check_name(name)
        if name not in self.entries:
            module = self._entry_point_modules[name]
            plugin_packages.add(module.partition(".")[0])
            try:
                with nullcontext() if is_project_module(module) else trace_accesses():
                    importlib.import_module(module)
            except ImportError as error:
                raise InputError(f"The {self.kind} '{name}' cannot be imported from {module}: {error}") from error
            if name not in self.entries:
                raise InputError(f"{module} has an entry point '{name}' but registers no {self.kind} of that name.")
        entry: T = self.entries[name]
        return entry


METHODS = Registry[type[Any]]("method")
DATASETS = Registry[Callable[[Path | None], Any]]("dataset")
BACKBONES = Registry[Callable[..., Any]]("backbone")

register_method = METHODS.register
register_dataset = DATASETS.register


def register_backbone[Factory](
    name: str, *, trained: bool = False, recipe: Callable[[Any], Mapping[str, object]] | None = None
) -> Callable[[Factory], Factory]:
    """Return a decorator that registers a function or class that builds a module with one logit per pixel.

    Args:
        name: The value for `--backbones`.
        trained: The module's own weights are the source model. Otherwise training starts from them.
        recipe: Maps a dataset to the training options that suit the module.

    Raises:
        InputError: `name` is invalid or belongs to another definition.
    """
    register: Callable[[Any], Any] = BACKBONES.register(name)

    def add_factory(factory: Factory) -> Factory:
        entry = register(factory)
        entry.backbone_is_trained, entry.backbone_recipe = trained, recipe
        return factory

    return add_factory
