"""Hashes what source files do not show: the globals, closures and attributes that user code reads."""

import dis
import hashlib
import io
import logging
import os
import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tta_bench.core.hashing import compute_digest
from tta_bench.core.user_code import (
    PLUGIN_PREFIX,
    find_large_package,
    is_lazy_import,
    is_user_module,
    iterate_code_names,
    iterate_code_objects,
    loaded_plugins,
    resolve_lazy_import,
)

# Their state changes as a process runs, and decides no prediction. Reads of `os.environ` are traced instead.
_OPAQUE_TYPES = (logging.Logger, logging.Handler, io.IOBase, type(os.environ))


def _compute_bytecode_digest(code: CodeType) -> str:
    """Hash instructions and their arguments, without the docstring and the NOPs that only mark a line."""
    bytecode: Any = dis.Bytecode(code)
    instructions = [instruction for instruction in bytecode if instruction.opname not in ("NOP", "EXTENDED_ARG")]
    get_index = partial(bisect_left, [instruction.offset for instruction in instructions])

    def describe_argument(instruction: dis.Instruction) -> object:
        value = instruction.argval
        if isinstance(value, CodeType):
            return _compute_bytecode_digest(value)
        if instruction.opcode in dis.hasjrel:
            return get_index(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    handlers = [[*map(get_index, entry[:3])] for entry in bytecode.exception_entries]
    return compute_digest(parameters, [(step.opname, describe_argument(step)) for step in instructions], handlers)


@lru_cache(maxsize=256)
def _compile_bytecode_digests(source: bytes) -> frozenset[str]:
    try:
        module_code = compile(source, "<source>", "exec", dont_inherit=True)
    except SyntaxError, ValueError:
        return frozenset()
    return frozenset(map(_compute_bytecode_digest, iterate_code_objects(module_code)))


def _describe_bytecode(code: CodeType, file: str | None) -> str | None:
    """Return the digest of `code`, or None if its module's `file` compiles to it and so already stands for it."""
    if Path(code.co_filename) in loaded_plugins:
        return None
    digest = _compute_bytecode_digest(code)
    is_in_file = file and Path(file).is_file() and digest in _compile_bytecode_digests(Path(file).read_bytes())
    return None if is_in_file else digest


class ValueWalker:
    """Hashes an object graph, entering code only where it is the user's.

    Attributes:
        digest: The SHA-256 of all that is reachable from the root.
        modules: The name and file of each user module that was reached.
        code_objects: The user code that was reached, nested functions included.
    """

    def __init__(self, root: object, directory: Path | None) -> None:
        """Walk from `root`. Paths below `directory` are hashed as relative, so that moving it keeps the digest."""
        self.modules: set[tuple[str, Path]] = set()
        self.code_objects: list[CodeType] = []
        self._directory = str(directory) if directory and directory.name else None
        self._attribute_names: set[str] = set()
        self._namespaces: list[tuple[dict[str, Any], set[str]]] = []
        # Each value is kept alive, so that its id is not reused.
        self._visited: dict[int, tuple[int, object]] = {}
        self._hash = hashlib.sha256()
        pending = [root]
        while pending:
            self._walk(pending)
            pending = list(self._iterate_module_attributes())
        self.digest = self._hash.hexdigest()

    def _walk(self, pending: list[Any]) -> None:
        while pending:
            value = resolve_lazy_import(pending.pop())
            if value is None or type(value) in (bool, int, float, complex, str, bytes) or isinstance(value, PurePath):
                text = repr(value)
                self._update(text.replace(self._directory, ".") if self._directory else text)
            elif id(value) in self._visited:
                self._update(f"reference {self._visited[id(value)][0]}")
            else:
                if not isinstance(value, tuple | frozenset):  # Whether equal constants are shared is arbitrary.
                    self._visited[id(value)] = (len(self._visited), value)
                children = self._list_children(value)
                self._update(f"{type(value).__qualname__} of {len(children)}")
                pending += children

    def _update(self, text: str) -> None:
        self._hash.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))

    def _iterate_module_attributes(self) -> Iterator[object]:
        """Yield the attributes of user modules that the code reached so far may read, each once."""
        for namespace, visited_names in self._namespaces:
            for name in sorted((self._attribute_names & namespace.keys()) - visited_names):
                visited_names.add(name)
                yield name, namespace[name]

    def _enter_module(self, name: str | None, file: str | None) -> bool:
        """Record a user module, and return whether its values are walked."""
        if not is_user_module(name, file):
            return False
        if not file:
            return True
        self.modules.add((name or "", Path(file)))
        return (name or "").startswith(PLUGIN_PREFIX) or not find_large_package(file)

    def _list_children(self, value: Any) -> list[Any]:
        if is_lazy_import(value) or isinstance(value, _OPAQUE_TYPES):
            return []
        if isinstance(value, ModuleType):
            if self._enter_module(value.__name__, vars(value).get("__file__")):
                self._namespaces.append((vars(value), set()))
            return [value.__name__]
        if isinstance(value, type):
            return self._list_class_members(value)
        if isinstance(value, FunctionType):
            return self._list_function_inputs(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, BuiltinFunctionType):
            return [value.__qualname__, value.__self__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        try:
            return self._list_object_state(value)
        except Exception:  # Objects that cannot be pickled, such as locks, have only attributes.
            return [type(value), getattr(value, "__dict__", None)]

    def _list_object_state(self, value: Any) -> list[Any]:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            dense = value.detach().to_dense().cpu().contiguous()
            data = dense.flatten().view(torch.uint8).numpy() if dense.numel() else b""
            return [str(value.dtype), tuple(value.shape), hashlib.sha256(data).hexdigest()]
        if torch and isinstance(value, torch.Generator):
            return [value.get_state()]
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, Mapping) and not isinstance(value, dict):
            return [type(value), *value.items()]
        if isinstance(value, staticmethod | classmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
            return [value.__wrapped__]
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _list_class_members(self, cls: type) -> list[Any]:
        # In a worker or a Slurm job, `__main__` is not the script that defined the class.
        module = cls.__module__
        if module != "__main__" and not self._enter_module(module, getattr(sys.modules.get(module), "__file__", None)):
            return [cls.__module__, cls.__qualname__]
        members = [
            (name, member)
            for name, member in sorted(vars(cls).items())
            if not name.startswith("__annotate") and (callable(member) or not name.endswith("__"))
        ]
        return [*cls.__bases__, *members]

    def _list_function_inputs(self, function: FunctionType) -> list[Any]:
        namespace, code = function.__globals__, function.__code__
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                closure.append(cell.cell_contents)
        if not self._enter_module(namespace.get("__name__"), namespace.get("__file__")):
            # A library's decorator holds the user's function in its closure.
            return [namespace.get("__name__"), code.co_qualname, *closure]
        self.code_objects += iterate_code_objects(code)
        names = [name for name in dict.fromkeys(iterate_code_names(code)) if not name.endswith("__")]
        self._attribute_names.update(names)
        global_values = [(name, namespace[name]) for name in names if name in namespace]
        defaults = (function.__defaults__, function.__kwdefaults__)
        bytecode_digest = _describe_bytecode(code, namespace.get("__file__"))
        return [code.co_qualname, bytecode_digest, *defaults, vars(function), *closure, *global_values]
