"""Replaces functions of PyTorch and of other libraries, so that code which inspects them sees no difference."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

import torch

Function = Callable[..., Any]


def script_as(original: Function, replacement: Function) -> None:
    """Gives TorchScript the original, whether it would compile its source or knows it by identity as an op."""
    if inspect.isfunction(original):
        replacement.__prepare_scriptable__ = getattr(original, "__prepare_scriptable__", lambda: original)  # type: ignore[attr-defined]
    builtins = getattr(torch.jit, "_builtins", None)  # PyTorch 2.16 has no TorchScript
    if builtins and (op := builtins._find_builtin(original)):
        builtins._register_builtin(replacement, op)


def _disguised(function: Function, original: Function) -> Function:
    """A copy of the function that has the original's name, signature, documentation and other attributes."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, original)
    for name in dir(type(original)):  # such as the cache_clear of a cached function
        if not name.startswith("_"):
            setattr(copy, name, getattr(original, name))
    script_as(original, copy)
    return copy


def rebind(original: object, replacement: object, modules: Iterable[ModuleType]) -> None:
    """Gives the replacement to modules that have imported the original, under whatever name."""
    for module in modules:
        for name in [name for name, value in vars(module).copy().items() if value is original]:
            setattr(module, name, replacement)


def replace(owner: Any, name: str, function: Function, also_in: Iterable[ModuleType] = ()) -> Function:
    """Puts a Python function in the place of ``owner.name``, there and in the given modules that have imported it."""
    original = getattr(owner, name)
    replacement = _disguised(function, original)
    takes_no_self = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
    setattr(owner, name, staticmethod(replacement) if takes_no_self else replacement)
    rebind(original, replacement, also_in)
    return replacement


def around(owner: Any, name: str, also_in: Iterable[ModuleType] = ()) -> Callable[[Function], Function]:
    """Decorates ``wrapper(original, *args, **kwargs)``, which takes the place of ``owner.name``."""

    def install(wrapper: Function) -> Function:
        original = getattr(owner, name)

        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return replace(owner, name, replacement, also_in)

    return install


def loaded_modules() -> list[ModuleType]:
    """For ``also_in``, when any module may have imported a library's function before Keel could replace it."""
    return [module for module in sys.modules.copy().values() if type(module) is ModuleType]
