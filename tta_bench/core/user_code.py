"""Tells user code, whose contents decide whether a cell is cached, from installed libraries and tta-bench itself."""

import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any

PLUGIN_PREFIX = "tta_bench_plugin_"

# A package with more modules than this is hashed as bytes, because parsing it would stall every run.
MAX_PARSED_MODULES = 200

_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())

# The source that was executed for each plugin. Workers and digests use it even if the file is edited during a sweep.
loaded_plugins: dict[Path, bytes] = {}

# Top-level packages that register a method or a backbone. They are user code even when they are installed.
plugin_packages: set[str] = set()


def is_project_module(name: str) -> bool:
    """Return whether the module `name` is part of tta-bench."""
    return name.partition(".")[0] == "tta_bench"


def is_project_file(file: str) -> bool:
    """Return whether `file` is a module of tta-bench. In a checkout, two of its packages lie beside the main one."""
    package = Path(__file__).parents[1]
    checkout = package.parent
    siblings = (checkout / "methods", checkout / "datasets") if (checkout / "methods" / "tent.py").exists() else ()
    return any(map(Path(file).is_relative_to, (package, *siblings)))


@cache
def _list_installed_names(directory: Path) -> frozenset[str]:
    """List the top-level files and directories that an installer put into `directory`."""
    records = (record.read_text(errors="replace") for record in directory.glob("*.dist-info/RECORD"))
    return frozenset(line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines())


@cache
def _find_installed_package(file: str) -> str | None:
    """Find the name of the installed top-level package that contains `file`."""
    path = Path(file)
    for directory in sorted(_LIBRARY_DIRECTORIES, key=len, reverse=True):
        if path.parent.is_relative_to(directory):
            return path.relative_to(directory).parts[0].removesuffix(".py")
    # `pip install --target` and environment modules put libraries on PYTHONPATH.
    search_path = set(map(str, sys.path))
    for child in (path, *path.parents):
        if str(child.parent) in search_path and child.name in _list_installed_names(child.parent):
            return child.name.removesuffix(".py")
    return None


def is_library_file(file: str) -> bool:
    """Return whether the absolute path `file` belongs to Python or to an installed package that is not a plugin."""
    package = _find_installed_package(file)
    return package is not None and package not in plugin_packages


def is_user_module(name: str | None, file: str | None = None) -> bool:
    """Return whether the module `name`, loaded from `file`, is user code. A notebook's module has no file."""
    package = (name or "").partition(".")[0]
    if package == "tta_bench":
        return False
    if package.startswith(PLUGIN_PREFIX):
        return True
    file = file or getattr(sys.modules.get(name or "") or sys.modules.get(package), "__file__", None)
    return not is_library_file(file) if file else package not in sys.stdlib_module_names


@cache
def _is_large_package(directory: Path) -> bool:
    return any(islice(directory.rglob("*.py"), MAX_PARSED_MODULES, None))


@cache
def find_large_package(file: str) -> Path | None:
    """Find the directory of the top-level package of `file`, if it has more than `MAX_PARSED_MODULES` modules."""
    root = None
    for directory in Path(file).parents:
        if not (directory / "__init__.py").is_file() or str(directory) in sys.path:
            break
        root = directory
    return root if root and _is_large_package(root) else None


def resolve_lazy_import(value: Any) -> Any:
    """Return what a pending `lazy` import refers to. Return any other value, or an import that fails, unchanged."""
    if not is_lazy_import(value):
        return value
    try:
        return value.resolve()
    except Exception:  # An optional module that the code never uses must not stop it.
        return value


def is_lazy_import(value: object) -> bool:
    """Return whether `value` is the placeholder of a `lazy` import that has not run."""
    return type(value) is getattr(types, "LazyImportType", None)


def iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of every function and class nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_objects(constant)


def iterate_code_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that `code` and its nested functions use."""
    return (name for nested in iterate_code_objects(code) for name in nested.co_names)


def get_definition(entry: Any) -> Any:
    """Return the class or function behind a registry entry, which may be a `functools.partial`."""
    return getattr(entry, "func", entry)
