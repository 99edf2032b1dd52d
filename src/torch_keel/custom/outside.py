"""What a kernel reads from outside its arguments is built into its code. So a later change must not go unnoticed."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.language._state import is_ours


class _Name(NamedTuple):
    """A global or an enclosing function's variable, and what it stood for."""

    name: str
    read: Callable[[], object]
    value: object


def _globals_of(code: CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_of(each) for each in code.co_consts if isinstance(each, CodeType)))


def _names(function: FunctionType, seen: set[FunctionType]) -> Iterator[_Name]:
    """The numbers, strings and functions that it names, and those that the functions name in turn."""
    seen.add(function)
    reads = {name: functools.partial(function.__globals__.get, name) for name in _globals_of(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        reads[name] = functools.partial(getattr, cell, "cell_contents")
    for name, read in reads.items():
        try:
            value = read()
        except ValueError:  # the variable has not been assigned
            continue
        is_helper = inspect.isfunction(value) and not is_ours(value.__globals__)
        if is_helper or isinstance(value, int | float | complex | str):
            yield _Name(name, read, value)
        if is_helper and isinstance(value, FunctionType) and value not in seen:
            yield from _names(value, seen)


class Outside:
    """The names that a function reads, as they stood at its first use."""

    def __init__(self, kernel: str, function: FunctionType) -> None:
        self._kernel, self._function = kernel, function
        self._names: list[_Name] | None = None

    def require_unchanged(self) -> None:
        if self._names is None:
            self._names = list(_names(self._function, set()))
        for name, read, value in self._names:
            if (now := read()) is not value and repr(now) != repr(value):
                raise k.KernelError(
                    f"{self._kernel}: `{name}` was {value!r} at the kernel's first use, and is now {now!r}. "
                    "Pass it as an argument, or define the kernel again"
                )
