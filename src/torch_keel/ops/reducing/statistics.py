"""Variances, norms and logsumexp."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.bridge import ask_cpu
from torch_keel.bridge.checks import require
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Extreme, Moments, Sum, inner
from torch_keel.lang import maths
from torch_keel.ops.reducing.reductions import axes_of, length_of, reduced_shape, results_for
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View
from torch_keel.warn import warn

aten = torch.ops.aten


def _spread(count: Any, mean: Any, squares: Any, freedom: Any, root: bool) -> tuple[Any, Any]:
    variance = maths.divide(squares, freedom)
    return maths.sqrt(variance) if root else variance, k.where(count == 0, math.nan, mean)


def _variance(
    op: Any, root: bool, plan: Plan, x: View, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    # A negative correction keeps the stand-ins from warning.
    stand_ins = ask_cpu.on_stand_ins(op, x, dim, correction=-1, keepdim=keepdim)
    axes, type_ = axes_of(x, dim), x.element.type
    outputs = results_for(plan, stand_ins, x, axes, keepdim)
    require(not isinstance(correction, complex), f"{plan.name}: the correction must be real, not {correction}")
    freedom = length_of(x, axes) - (1 if correction is None else correction)
    if freedom <= 0 and outputs[0].numel:
        warn(
            f"{plan.name}(): degrees of freedom is <= 0. Correction should be strictly less than the reduction factor "
            "(input numel divided by output numel)."
        )
    args = k.Scalar(max(freedom, 0), type_.real), root
    reduce(plan, Moments(type_), outputs, [x], axes, finish=_spread, args=args, cost=16)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


for _name, _is_root in {"var": False, "var_mean": False, "std": True, "std_mean": True}.items():
    planned(f"{_name}.correction")(functools.partial(_variance, getattr(aten, _name).correction, _is_root))


def _power(x: Any, type_: k.Type, order: Any) -> Any:
    """`order` is a value, or a name for one that needs no `pow`."""
    x = k.cast(x, type_)
    if not isinstance(order, str):
        return maths.pow(maths.absolute(x), order)
    return inner(x, x) if order == "squares" else x != 0 if order == "count" else maths.absolute(x)


def _root(total: Any, order: Any) -> Any:
    return maths.sqrt(total) if isinstance(order, str) else maths.pow(total, 1 / order)


def vector_norm(plan: Plan, out: View, x: View, order: float, axes: Any) -> View:
    real, length = out.element.type, length_of(x, axes)
    order = 1 if order and length == 1 else order  # one item's norm is its size: its power might overflow
    type_ = real if not x.element.part else k.c64 if real is k.f32 else k.c128
    kind = {0: "count", 1: "sizes", 2: "squares", math.inf: "sizes", -math.inf: "sizes"}.get(order)
    power = kind or k.Scalar(order, real)
    reducer = Extreme(real, order > 0) if math.isinf(order) and length else Sum(real)
    finish = _root if kind in (None, "squares") else None
    reduce(plan, reducer, [out], [x, type_, power], axes, _power, finish, [power] if finish else [], 8 if kind else 96)
    return out


@planned("linalg_vector_norm")
def linalg_vector_norm(
    plan: Plan, x: View, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> View:
    stand_in = ask_cpu.on_stand_ins(aten.linalg_vector_norm.default, x, order, dim, keepdim, dtype=dtype)
    axes = axes_of(x, dim)
    return vector_norm(plan, results_for(plan, stand_in, x, axes, keepdim)[0], x, order, axes)


@planned("norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype", "norm.ScalarOpt_dtype")
def norm(plan: Plan, x: View, order: Any = 2, dim: Any = (), keepdim: bool = False, *, dtype: Any = None) -> View:
    options = {"dtype": dtype} if dtype else {}
    stand_in = ask_cpu.on_stand_ins(aten.norm, x, order, dim, keepdim, **options)
    axes = axes_of(x, dim)
    return vector_norm(plan, results_for(plan, stand_in, x, axes, keepdim)[0], x, 2 if order is None else order, axes)


def _finite(largest: Any) -> Any:
    return k.where(k.isinf(largest), 0.0, largest)


def _shifted_exp(x: Any, shift: Any) -> Any:
    return maths.exp((x if x.type.is_complex else k.cast(x, shift.type)) - shift)


def _shifted_log(total: Any, shift: Any) -> Any:
    return maths.log(total) + shift


@planned("logsumexp")
def logsumexp(plan: Plan, x: View, dim: Any, keepdim: bool = False) -> View:
    stand_in = ask_cpu.on_stand_ins(aten.logsumexp.default, x, dim, keepdim)
    axes = axes_of(x, dim)
    (out,) = results_for(plan, stand_in, x, axes, keepdim)
    type_ = out.element.type
    shift = plan.empty(reduced_shape(x, axes, True), k.holder(type_.real))
    reduce(plan, Extreme(type_.real, True), [shift], [x], axes, finish=_finite)
    reduce(plan, Sum(type_), [out], [x, shift], axes, _shifted_exp, _shifted_log, [shift], cost=24)
    return out
