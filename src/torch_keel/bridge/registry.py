"""The tables of kernels that the frontend registers, and the way out to the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._ops import OpOverload

from torch_keel.lang import UnsupportedError

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

OPS: dict[str, Callable[..., Any]] = {}  # by ATen name, such as "add.Tensor"
AUTOGRAD_OPS: dict[str, Callable[..., Any]] = {}
LIBRARY_OPS: dict[str, Callable[..., Any]] = {}  # by full name, for libraries that may load later
# For tensors that are not dense, by PyTorch's name for their kind and then by ATen name.
LAYOUT_OPS: dict[str, dict[str, Callable[..., Any]]] = {
    "Sparse": {},
    "SparseCsr": {},
    "NestedTensor": {},
    "Quantized": {},
}


def _no_fallback(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str) -> Any:
    raise UnsupportedError(f"{op.name()}: {reason}")


fallback: Callable[..., Any] = _no_fallback


def set_fallback(function: Callable[..., Any]) -> None:
    global fallback
    fallback = function


def untraced(kernel: Kernel) -> Kernel:
    """At a graph break, Dynamo would try to compile a kernel's own Python, and all that it calls."""
    if hasattr(kernel, "__code__"):
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel


def find(name: str) -> OpOverload | None:
    """The overload with a name such as "add.Tensor" or "torchvision::nms", if this PyTorch has it."""
    space, _, rest = name.rpartition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space or "aten"), packet, None), overload or "default", None)


def register(name: str, kernel: Callable[..., Any]) -> None:
    table = LIBRARY_OPS if "::" in name else OPS
    assert name not in table, f"{name} is defined twice"
    table[name] = kernel


def register_for(layout: str, name: str, kernel: Callable[..., Any]) -> None:
    assert name not in LAYOUT_OPS[layout], f"{name} is defined twice for {layout}"
    LAYOUT_OPS[layout][name] = _or_fallback(name, kernel)


def borrowed(layout: str, name: str) -> Callable[..., Any]:
    """The CPU's kernel for a kind of tensor. It serves any device if it never reads a tensor's memory."""
    key = getattr(torch._C.DispatchKey, f"{layout}CPU")
    return functools.partial(torch.library.get_kernel(f"aten::{name}", key).call_boxed, torch._C.DispatchKeySet(key))


def borrow(layout: str, names: Iterable[str]) -> None:
    """Registers the CPU's kernels for those of the ops that have one in this PyTorch."""
    for name in names:
        if (op := find(name)) and op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, f"{layout}CPU")):
            LAYOUT_OPS[layout][name] = borrowed(layout, name)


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
