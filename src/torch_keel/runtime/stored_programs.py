"""Keeps traced kernels on disk, so that a later process need not trace them again."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import marshal
import pickle
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch_keel.plans.programs import Program
from torch_keel.runtime import disk_cache

_PACKAGE = __name__.partition(".")[0]
_PLAIN = (int, float, complex, bool, str, bytes, range, type(None))


class _UnnamedError(Exception):
    """A value cannot be known again in another process."""


@functools.cache
def _release() -> object:
    """Changes with Keel's version, and with any edit to a checkout."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    stamps = [(str(each), (found := each.stat()).st_size, found.st_mtime_ns) for each in files]
    return sys.modules[_PACKAGE].__version__, sys.version, hashlib.sha256(repr(stamps).encode()).digest()


@functools.lru_cache(maxsize=4096)
def _digest(code: CodeType) -> bytes:
    return hashlib.sha256(marshal.dumps(code, 2)).digest()[:16]  # later formats depend on reference counts


def _name(x: Any) -> str:
    """Of a class or a function. Those of other packages may read anything, which could differ next time."""
    module = x.__module__ or ""
    if module.partition(".")[0] not in (_PACKAGE, "builtins", "math", "_operator"):
        raise _UnnamedError
    return f"{module}.{x.__qualname__}"


def described(x: Any, within: tuple[int, ...] = ()) -> object:
    """Plain data that is equal in two processes only if a kernel would do the same with the value."""
    kind = type(x)
    if kind in _PLAIN:
        return x
    if id(x) in within:  # a function that calls itself
        return ["again", within.index(id(x))]
    if isinstance(x, type):
        if "<locals>" in x.__qualname__:
            raise _UnnamedError
        return [_name(x)]
    name, parts = _parts(x)
    within = (*within, id(x))
    found = [described(each, within) for each in parts]
    return [name, *(sorted(found, key=repr) if isinstance(x, set | frozenset) else found)]


def _parts(x: Any) -> tuple[object, Any]:
    kind = type(x)
    if kind is FunctionType:
        cells = [cell.cell_contents for cell in x.__closure__ or ()]
        return (_name(x), _digest(x.__code__)), (*cells, x.__defaults__, x.__kwdefaults__)
    if kind is functools.partial:
        return "partial", (x.func, x.args, x.keywords)
    if kind is MethodType:
        return "method", (x.__func__, x.__self__)
    if kind is BuiltinFunctionType and type(x.__self__) is ModuleType:
        return _name(x), ()
    if hasattr(x, "cache_info"):
        return "cached", (x.__wrapped__,)
    name = described(kind)
    if isinstance(x, tuple | list | set | frozenset | dict):
        return name, x.items() if isinstance(x, dict) else x
    if isinstance(x, int):
        return name, (int(x),)
    if dataclasses.is_dataclass(x):
        return name, [getattr(x, field.name) for field in dataclasses.fields(x)]
    if kind.__module__ == "builtins":
        raise _UnnamedError
    slots = [slot for each in kind.__mro__ for slot in getattr(each, "__slots__", ())]
    return name, (getattr(x, "__dict__", None), *(getattr(x, slot, None) for slot in slots))


class StoredPrograms:
    """`context` is all else that decides a kernel's code."""

    def __init__(self, *context: object) -> None:
        self._context = context

    @functools.cached_property
    def _prefix(self) -> bytes:
        return repr((_release(), described(self._context))).encode()

    def __call__(self, key: Hashable, trace: Callable[[], Program]) -> Program:
        if sys.is_finalizing():  # pickle can import nothing then
            return trace()
        try:  # a key that holds a user's function has no name, and is traced in each process
            name = f"kernel-{hashlib.sha256(self._prefix + repr(described(key)).encode()).hexdigest()[:40]}"
        except (_UnnamedError, ValueError):  # the second is from a closure with an empty cell
            return trace()
        if stored := disk_cache.read(name):
            return pickle.loads(stored)  # type: ignore[no-any-return]
        disk_cache.write(name, pickle.dumps(program := trace()))
        return program
