"""Digests of Python source that ignore comments, docstrings and formatting, and the files that a module imports."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from tta_bench.core.hashing import compute_cached_file_digest, compute_digest
from tta_bench.core.user_code import find_large_package, is_project_module, is_user_module, loaded_plugins

# The rest of tta-bench is covered by revision numbers.
_METHOD_PACKAGES = ("tta_bench.adaptation", "tta_bench.methods")


@dataclass(frozen=True)
class SourceFile:
    """A module's file, or the directory of a large package."""

    path: Path
    module_name: str
    digest: str


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_Pass(self, node: ast.Pass) -> None:
        return None


@lru_cache(maxsize=1024)
def _parse_source(source: bytes) -> ast.Module | None:
    try:
        tree: ast.Module = _DocstringRemover().visit(ast.parse(source))
    except SyntaxError, ValueError:
        return None
    return tree


@lru_cache(maxsize=1024)
def compute_source_digest(source: bytes) -> str:
    """Hash the syntax tree of `source` without its docstrings, or its bytes if it does not parse."""
    tree = _parse_source(source)
    return hashlib.sha256(ast.dump(tree).encode() if tree else source).hexdigest()


def compute_path_digest(path: Path) -> str:
    """Hash a source file, or the bytes of all modules below a large package's directory."""
    if not path.is_dir():
        return compute_source_digest(path.read_bytes())
    files = sorted(filter(Path.is_file, path.rglob("*.py")))
    return compute_digest([(file.relative_to(path).as_posix(), compute_cached_file_digest(file)) for file in files])


@cache
def _get_public_modules() -> dict[str, str]:
    """Map `tta_bench.NAME` to the module that defines NAME, without running the package's lazy imports."""
    tree = ast.parse((Path(__file__).parents[1] / "__init__.py").read_bytes())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    return {f"tta_bench.{alias.name}": node.module for node in imports for alias in node.names if node.module}


def _iterate_imports(source: bytes, package: str) -> Iterator[str]:
    """Yield every name that `source` may import, whether at module level, lazily or in a function."""
    nodes = list(ast.walk(tree)) if (tree := _parse_source(source)) else []
    aliases = [alias for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    yield from (alias.name for alias in aliases)
    project_names = {alias.asname or "tta_bench" for alias in aliases if is_project_module(alias.name)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
                if base == "tta_bench" and node.names[0].name == "*":
                    yield from _get_public_modules()
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in project_names:
            yield f"tta_bench.{node.attr}"


def _find_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    """Find a module's spec without importing its parent packages."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, child = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name)
    directories = (spec := _find_spec(parent)) and spec.submodule_search_locations
    return importlib.machinery.PathFinder.find_spec(child, list(directories)) if directories else None


def _is_hashed_module(name: str, file: str | None = None) -> bool:
    return name.startswith(_METHOD_PACKAGES) or is_user_module(name, file)


def _find_module_file(name: str) -> Path | None:
    if is_project_module(name) and not name.startswith(_METHOD_PACKAGES):
        return None
    file = getattr(sys.modules.get(name), "__file__", None) or getattr(_find_spec(name), "origin", None)
    return Path(file) if file and _is_hashed_module(name, file) else None


def find_source_files(modules: Iterable[tuple[str, Path | None]]) -> list[SourceFile]:
    """Find the source files of `modules` and of all user modules and method helpers that they import.

    Args:
        modules: Each module's name, and its file where that is known.
    """
    pending, visited = list(modules), set()
    files: dict[Path, SourceFile] = {}
    while pending:
        if (module := pending.pop()) in visited:
            continue
        visited.add(module)
        name = _get_public_modules().get(module[0], module[0])
        path = module[1] or _find_module_file(name)
        if not path or path in files or not (path in loaded_plugins or (path.suffix == ".py" and path.is_file())):
            continue
        if path not in loaded_plugins and not is_project_module(name) and (root := find_large_package(str(path))):
            if root not in files:
                files[root] = SourceFile(root, name.partition(".")[0], compute_path_digest(root))
            continue
        source = loaded_plugins[path] if path in loaded_plugins else path.read_bytes()
        files[path] = SourceFile(path, name, compute_source_digest(source))
        parent = name.rpartition(".")[0]
        imports = (*_iterate_imports(source, name if path.stem == "__init__" else parent), parent)
        pending += [(imported, None) for imported in imports if imported]
    return list(files.values())
