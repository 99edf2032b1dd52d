"""The tables of kernels that the frontend registers, and the way out to the CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

from torch_keel.lang import UnsupportedError

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

OPS: dict[str, Callable[..., Any]] = {}  # by ATen name, such as "add.Tensor"
AUTOGRAD_OPS: dict[str, Callable[..., Any]] = {}
LIBRARY_OPS: dict[str, Callable[..., Any]] = {}  # by full name, for libraries that may load later


def _no_fallback(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str) -> Any:
    raise UnsupportedError(f"{op.name()}: {reason}")


fallback: Callable[..., Any] = _no_fallback


def set_fallback(function: Callable[..., Any]) -> None:
    global fallback
    fallback = function


def find(name: str) -> OpOverload | None:
    """The overload with a name such as "add.Tensor" or "torchvision::nms", if this PyTorch has it."""
    space, _, rest = name.rpartition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space or "aten"), packet, None), overload or "default", None)


def register(name: str, kernel: Callable[..., Any]) -> None:
    table = LIBRARY_OPS if "::" in name else OPS
    assert name not in table, f"{name} is defined twice"
    table[name] = kernel


def direct(*names: str) -> Callable[[Kernel], Kernel]:
    """Registers a function of real tensors. It may call other ops, and may raise UnsupportedError to fall back."""

    def decorate(function: Kernel) -> Kernel:
        for name in names:
            register(name, _or_fallback(name, function))
        return function

    return decorate


def _or_fallback(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except UnsupportedError as error:
            reason = str(error)
        return fallback(find(name), args, kwargs, reason)

    return kernel
