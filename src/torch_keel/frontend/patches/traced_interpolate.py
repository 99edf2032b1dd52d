"""While it traces, PyTorch turns ``interpolate`` into indexing, for a compiler that fuses such loads. Here each would
be a tensor of its own, and the gradient a scatter: many times the memory that eager mode takes. So the op stays whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload

from torch_keel.bridge import registry, tensors

_Key = torch._C.DispatchKey


def _by_sizes(op: OpOverload, original: Callable[..., Any], x: Tensor, sizes: Any, *options: Any) -> Any:
    """The form that takes sizes or factors."""
    if x.device.type != tensors.NAME:
        return original(x, sizes, *options)
    *corners, factors = options
    return op(x, upsample_compute_output_size(x.shape, sizes, factors), *corners, *(factors or ()))


def _gradient_like(grad: Tensor, _sizes: Any, shape: Any, *_: Any, **__: Any) -> Tensor:
    return grad.new_empty(shape).contiguous(memory_format=torch._prims_common.suggest_memory_format(grad))


@functools.cache
def install() -> None:
    """At the first compilation, once the ops are loaded."""
    for name in registry.OPS:
        if not name.lstrip("_").startswith("upsample_") or name.endswith("_backward"):
            continue
        op, general, backward = (registry.find(name + each) for each in ("", ".vec", "_backward"))
        if not (op and general and backward):
            continue
        op.py_kernels[_Key.AutogradPrivateUse1] = _Key.Autograd  # type: ignore[assignment]  # as it is in C++
        for key in {_Key.Autograd, _Key.CompositeImplicitAutograd} & general.py_kernels.keys():
            general.py_kernels[key] = functools.partial(_by_sizes, op, general.py_kernels[key])
        backward.py_kernels.setdefault(_Key.Meta, _gradient_like)  # the one in C++ takes no dynamic shapes
        for each in (op, general, backward):
            each._dispatch_cache.clear()
