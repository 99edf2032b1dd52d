"""Tensors of one value."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.bridge import overlap, tangles, tensors
from torch_keel.bridge.dtypes import DTYPES, element_of
from torch_keel.bridge.layouts import broadcast, preserved_strides, wrap_axis
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general import elementwise as kernels
from torch_keel.ops.creating.storages import check_options
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


@functools.cache
def _range_check(dtype: torch.dtype, count: int) -> Any:
    info = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)

    def check(value: Any) -> Any:
        if type(value) is not complex and info.min <= value <= info.max:
            return value
        return torch.empty(count, dtype=dtype, device="cpu").fill_(value)[0].item()  # raises where the CPU does

    return check


def fitting(value: k.Late, element: k.Element, lone: bool = False) -> k.Late:
    """A late number that raises, as on the CPU, if an element cannot hold it.

    In a `lone` float16, the only element of its tensor, the CPU lets the number become infinite instead.
    """
    return value if element is k.bool8 else value.map(_range_check(DTYPES[element], 1 if lone else 2))


@planned("zero_")
def zero_(plan: Plan, target: View) -> View:
    kernels.fill(plan, kernels.as_bits(target), 0)
    return target


@planned("fill_.Scalar", "fill_.Tensor", late=("value",), in_step=True)
def fill_(plan: Plan, target: View, value: Any) -> View:
    if isinstance(value, View) or isinstance(value.kind, torch.dtype):  # the CPU fills from a tensor by copying it
        overlap.refuse_self_overlap(target)
    if not isinstance(value, View):
        return kernels.fill(plan, target, fitting(value, target.element, lone=target.numel == 1))
    if value.ndim:
        raise RuntimeError(f"fill_ only supports 0-dimension value tensor but got tensor with {value.ndim} dimensions.")
    return kernels.copy(plan, target, value)


tangles.let_source_overlap("fill_.Tensor")


def _new(plan: Plan, shape: Any, dtype: Any = None, layout: Any = None, pin_memory: Any = None, **_: Any) -> View:
    check_options(layout, pin_memory)
    tensors.span(shape, [0] * len(shape))  # refuses a negative size
    return plan.empty(shape, element_of(dtype or torch.get_default_dtype()))


@planned("zeros")
def zeros(plan: Plan, shape: Any, **options: Any) -> View:
    return zero_(plan, _new(plan, shape, **options))


@planned("ones")
def ones(plan: Plan, shape: Any, **options: Any) -> View:
    return kernels.fill(plan, _new(plan, shape, **options), 1)


@planned("full", late=("value",))
def full(plan: Plan, shape: Any, value: k.Late, *, dtype: Any = None, **options: Any) -> View:
    dtype = dtype or torch.tensor(value.kind(), device="cpu").dtype
    return fill_(plan, _new(plan, shape, dtype, **options), value)


def empty_like(plan: Plan, view: View, element: k.Element | None = None) -> View:
    return plan.empty(view.shape, element or view.element, preserved_strides(view))


@planned("select_backward")
def select_backward(plan: Plan, grad: View, shape: Any, dim: int, index: int) -> View:
    """One op in place of three: `x[i]` is common enough in models for its gradient's host time to show."""
    out, axis = zeros(plan, shape, dtype=DTYPES[grad.element]), wrap_axis(dim, len(shape))
    if not shape or not -shape[axis] <= index < shape[axis]:
        raise IndexError(f"select_backward: index {index} out of range for size {list(shape)} at dimension {dim}")
    part = out.select(axis, index % shape[axis])
    if broadcast(grad.shape, part.shape) != part.shape:
        raise RuntimeError(f"select_backward: a gradient of {list(grad.shape)} does not fit {list(part.shape)}")
    kernels.copy(plan, part, grad)
    return out
