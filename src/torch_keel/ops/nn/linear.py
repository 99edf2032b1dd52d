"""`linear` as one op each way. PyTorch's formula wraps its products in views, and each is a call into Python."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge import registry, tensors
from torch_keel.bridge.planning import operation, planned
from torch_keel.kernels.gemm.matmul import matmul
from torch_keel.kernels.general.elementwise import reshaped
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Sum
from torch_keel.ops.matmul import precision, relaxed
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_Key = torch._C.DispatchKey
_KEYS = torch._C.DispatchKeySet(_Key.AutogradPrivateUse1).add(_Key.PrivateUse1)
# The kernel that records `linear_backward`. PyTorch uses it for devices with a `linear` of their own.
_with_gradient = torch.library.get_kernel("aten::linear", "AutogradNestedTensor").call_boxed
_formula = torch.ops.aten.linear.default.decompose


def _rows(plan: Plan, x: View) -> View:
    return reshaped(plan, x, math.prod(x.shape[:-1]), x.shape[-1])


def _product(plan: Plan, out: View, a: View, b: View, addend: View | None = None) -> None:
    matmul(plan, out, a, b, addend=addend, split=relaxed(plan, out, a))


def plan_linear(plan: Plan, x: View, weight: View, bias: View | None) -> View:
    out = plan.empty((*x.shape[:-1], weight.shape[0]), x.element)
    _product(plan, _rows(plan, out), _rows(plan, x), weight.transpose(), bias)
    return out


_linear = operation(plan_linear, "linear.usual", state=precision)


def _is_usual(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the plan can take these. If not, PyTorch's own version of the op runs, and raises for bad ones."""
    dtype, shape = x.dtype, weight.shape
    fits = len(shape) == 2 and x.shape[-1:] == shape[1:] and dtype is weight.dtype and dtype in _FLOATS
    return fits and (bias is None or (bias.dtype is dtype and bias.shape == shape[:1]))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _linear(x, weight, bias) if _is_usual(x, weight, bias) else _formula(x, weight, bias)


def linear_with_autograd(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not (tensors.are_plain(x, weight, bias) and _is_usual(x, weight, bias)):
        return _formula(x, weight, bias)
    if tensors.are_recorded(x, weight, bias):
        return _with_gradient(_KEYS, x, weight, bias)
    return _linear(x, weight, bias)


registry.register("linear", linear)
registry.AUTOGRAD_OPS["linear"] = linear_with_autograd


@planned("linear_backward", state=precision)
def linear_backward(plan: Plan, x: View, grad: View, weight: View, wanted: Sequence[bool]) -> tuple[View | None, ...]:
    shapes = (x.shape, weight.shape, weight.shape[:1])
    results = grad_x, grad_weight, grad_bias = [
        plan.empty(s, x.element) if flag else None for s, flag in zip(shapes, wanted)
    ]
    above = _rows(plan, grad)
    if grad_x:
        _product(plan, _rows(plan, grad_x), above, weight)
    if grad_weight:
        _product(plan, grad_weight, above.transpose(), _rows(plan, x))
    if grad_bias:
        reduce(plan, Sum(x.element.type), [grad_bias], [above], [0])
    return tuple(results)
