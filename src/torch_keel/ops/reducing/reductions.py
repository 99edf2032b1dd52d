"""Sums, products, extremes and truth, over some axes or all."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import ask_cpu
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.layouts import wrap_axis
from torch_keel.bridge.planning import operation, planned
from torch_keel.bridge.registry import direct, find
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import ArgExtreme, Bounds, Extreme, Parity, Product, Sum, average
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

aten = torch.ops.aten


def axes_of(x: View, dim: int | Sequence[int] | None) -> list[int]:
    """No axis means every axis, as PyTorch has it."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [wrap_axis(axis, x.ndim) for axis in dims] if x.ndim else []


def length_of(x: View, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def reduced_shape(x: View, axes: Sequence[int], keepdim: bool) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]


def results_for(plan: Plan, stand_ins: Any, x: View, axes: Sequence[int], keepdim: bool) -> list[View]:
    """New memory for a reduction's results, in the dtypes that the CPU gave for stand-ins."""
    stand_ins = stand_ins if isinstance(stand_ins, tuple) else (stand_ins,)
    return [plan.empty(reduced_shape(x, axes, keepdim), element_of(each.dtype)) for each in stand_ins]


def _prepare(plan: Plan, op: Any, x: View, dim: Any, keepdim: bool, **options: Any) -> tuple[View, list[int]]:
    stand_in = ask_cpu.on_stand_ins(op, x, dim, keepdim, **options)
    axes = axes_of(x, dim)
    return results_for(plan, stand_in, x, axes, keepdim)[0], axes


@dataclass(frozen=True)
class Rounded:
    """Converts each item to the element of `dtype=` before it is combined, as the CPU does."""

    element: k.Element

    def __call__(self, x: Any) -> Any:
        return k.rounded(x, self.element)


def rounding(x: View, element: k.Element) -> Rounded | None:
    return None if x.element is element else Rounded(element)


@planned("sum", "sum.dim_IntList")
def sum_(plan: Plan, x: View, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> View:
    out, axes = _prepare(plan, aten.sum.dim_IntList, x, dim, keepdim, dtype=dtype)
    reduce(plan, Sum(out.element.type), [out], [x], axes, rounding(x, out.element))
    return out


def _without_nan(x: Any, element: k.Element) -> Any:
    return k.rounded(k.where(k.isnan(x), k.const(0, x.type), x), element)


@planned("nansum")
def nansum(plan: Plan, x: View, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> View:
    out, axes = _prepare(plan, aten.nansum.default, x, dim, keepdim, dtype=dtype)
    reduce(plan, Sum(out.element.type), [out], [x, out.element], axes, _without_nan)
    return out


@planned("mean", "mean.dim")
def mean(plan: Plan, x: View, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> View:
    out, axes = _prepare(plan, aten.mean.dim, x, dim, keepdim, dtype=dtype)
    type_ = out.element.type
    reduce(plan, Sum(type_), [out], [x], axes, finish=average, args=[k.Scalar(length_of(x, axes), type_.real)])
    return out


@planned("prod", "prod.dim_int")
def prod(plan: Plan, x: View, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> View:
    stand_in = ask_cpu.on_stand_ins(aten.prod.dim_int, x, dim or 0, keepdim, dtype=dtype)
    axes = axes_of(x, dim)
    (out,) = results_for(plan, stand_in, x, axes, keepdim)
    reduce(plan, Product(out.element.type), [out], [x], axes, rounding(x, out.element))
    return out


def _is_nonzero(x: Any) -> Any:
    return k.cast(x, k.boolean)


@planned("count_nonzero", "count_nonzero.dim_IntList")
def count_nonzero(plan: Plan, x: View, dim: Any = None) -> View:
    out, axes = _prepare(plan, aten.sum.dim_IntList, x, dim, False, dtype=torch.int64)
    # Sums of 32 bits are quicker, where they cannot overflow.
    reduce(plan, Sum(k.i32 if length_of(x, axes) < 2**31 else k.i64), [out], [x], axes, _is_nonzero)
    return out


@planned("trace")
def trace(plan: Plan, x: View) -> View:
    if x.ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, but got tensor with dim {x.ndim}")
    return sum_(plan, x.restride([min(x.shape)], [sum(x.strides)]))


def _hashed(x: Any) -> Any:
    return k.bitcast(k.cast(x, k.f64), k.u64) if x.type.is_float else k.cast(k.cast(x, k.i64), k.u64)


@planned("hash_tensor")
def hash_tensor(plan: Plan, x: View, dim: Any = (), *, keepdim: bool = False, mode: int = 0) -> View:
    stand_in = ask_cpu.on_stand_ins(aten.hash_tensor.default, x, dim, keepdim=keepdim, mode=mode)
    axes = axes_of(x, dim)
    (out,) = results_for(plan, stand_in, x, axes, keepdim)
    reduce(plan, Parity(k.u64), [out], [x], axes, _hashed)
    return out


def _truth(every: bool, plan: Plan, x: View, dim: Any = None, keepdim: bool = False) -> View:
    stand_in = ask_cpu.on_stand_ins(aten.any.dims, x, [dim] if isinstance(dim, int) else dim, keepdim)
    axes = [] if dim == [] else axes_of(x, dim)  # other reductions take an empty list for every axis
    (out,) = results_for(plan, stand_in, x, axes, keepdim)
    reduce(plan, (Product if every else Sum)(k.boolean), [out], [x], axes)
    return out


planned("any", "any.dim", "any.dims")(functools.partial(_truth, False))
planned("all", "all.dim", "all.dims")(functools.partial(_truth, True))


def _extreme(op: Any, largest: bool, plan: Plan, x: View, *args: Any) -> Any:
    """Gives the values, their positions, or both, as the op does."""
    stand_ins = ask_cpu.on_stand_ins(op, x, *args)
    dim, keepdim = (*args, None, None)[:2]
    axes = axes_of(x, dim)
    outputs = results_for(plan, stand_ins, x, axes, bool(keepdim))
    only_position = op in (aten.argmax.default, aten.argmin.default)
    reducer = (ArgExtreme if only_position or len(outputs) > 1 else Extreme)(x.element.type, largest)
    reduce(plan, reducer, outputs, [x], axes, finish=_position if only_position else None)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _position(value: Any, position: Any) -> Any:
    return position


for _word in ("max", "min"):
    for _name in (f"a{_word}", f"arg{_word}", _word, f"{_word}.dim"):
        planned(_name)(functools.partial(_extreme, find(_name), _word == "max"))


@planned("aminmax")
def aminmax(plan: Plan, x: View, *, dim: int | None = None, keepdim: bool = False) -> tuple[View, ...]:
    stand_ins = ask_cpu.on_stand_ins(aten.aminmax.default, x, dim=dim, keepdim=keepdim)
    axes = axes_of(x, dim)
    outputs = results_for(plan, stand_ins, x, axes, keepdim)
    reduce(plan, Bounds(x.element.type), outputs, [x], axes)
    return tuple(outputs)


@planned("_aminmax", "_aminmax.dim")
def _aminmax(plan: Plan, x: View, dim: int | None = None, keepdim: bool = False) -> tuple[View, ...]:
    return aminmax(plan, x, dim=dim, keepdim=keepdim)


def _equals(a: Any, b: Any, element: k.Element) -> Any:
    return k.rounded(a, element) == k.rounded(b, element)


def _plan_equal(plan: Plan, a: View, b: View) -> View:
    common = element_of(ask_cpu.on_stand_ins(torch.result_type, a, b))
    out = plan.empty((), k.bool8)
    reduce(plan, Product(k.boolean), [out], [a, b, common], range(a.ndim), _equals)
    return out


_equal = operation(_plan_equal, "equal.planned")


@direct("equal")
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(_equal(a, b).item())
