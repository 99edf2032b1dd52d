"""Runs on Keel the kernels that a library has registered for CUDA, if they are written in Python.

Most such kernels only call other ops. One that goes on to Triton, a CUDA extension or a raw pointer raises, and then
the op goes to the CPU fallback if it has a CPU kernel, as it would without the emulation.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from torch_keel.bridge import registry
from torch_keel.bridge.arguments import tensors_in
from torch_keel.frontend import NAME, fallback, names
from torch_keel.frontend.cuda import refusals
from torch_keel.frontend.loading import load_ops

_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)  # type: ignore[attr-defined]


class NoPointers(TorchFunctionMode):
    """Refuses a library's ``data_ptr()``. Keel's pointers are not addresses, and C code that read one would crash."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.data_ptr and args[0].device.type == NAME:
            if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in ("torch", "torch_keel"):
                refusals.refuse("A kernel that takes a tensor's data_ptr()")
        return function(*args, **kwargs or {})


def _has_python_kernel_for_cuda(op: OpOverload) -> bool:
    return op.namespace != "aten" and f"{op.name().replace('::', '/')}/CUDA" in torch.library._impls


def _run(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with NoPointers():
        return op.redispatch(_CUDA, *args, **kwargs)


def _run_or_fall_back(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    values = dict(zip((argument.name for argument in op._schema.arguments), args)) | dict(kwargs)
    written = tensors_in([values.get(argument.name) for argument in op._schema.arguments if argument.is_write])
    before = [tensor.clone() for tensor in written]  # the kernel may fail halfway
    try:
        return _run(op, args, kwargs)
    except Exception as error:
        reason = f"its CUDA kernel raised {error!r}"
    for tensor, saved in zip(written, before):
        tensor.copy_(saved)
    return fallback.run_on_cpu(op, args, kwargs, reason)


def catch_all(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an op that has no kernel registered for Keel. Keel's own version of a library's op comes first."""
    if "cuda" in names.TYPES and _has_python_kernel_for_cuda(op):
        load_ops()
        if op.name() not in registry.LIBRARY_OPS:
            on_cpu_too = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
            return (_run_or_fall_back if on_cpu_too else _run)(op, args, kwargs)
    return fallback.catch_all(op, *args, **kwargs)
