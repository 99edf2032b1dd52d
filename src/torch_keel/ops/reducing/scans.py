"""Running sums, products and extremes."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torch_keel.bridge import ask_cpu, tangles
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.layouts import wrap_axis
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.elementwise import copy
from torch_keel.kernels.general.reducers import LatestExtreme, LogSumExp, Product, ScaledProduct, Sum
from torch_keel.kernels.general.scan import scan
from torch_keel.ops.reducing.reductions import rounding
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

aten = torch.ops.aten


def _result(plan: Plan, op: Any, x: View, dim: int, **options: Any) -> View:
    return plan.empty(x.shape, element_of(ask_cpu.on_stand_ins(op, x, dim, **options).dtype))


@planned("cumsum")
def cumsum(plan: Plan, x: View, dim: int, *, dtype: Any = None) -> View:
    out = _result(plan, aten.cumsum.default, x, dim, dtype=dtype)
    scan(plan, Sum(out.element.type), [out], x, dim, rounding(x, out.element))
    return out


@planned("cumprod")
def cumprod(plan: Plan, x: View, dim: int, *, dtype: Any = None) -> View:
    out = _result(plan, aten.cumprod.default, x, dim, dtype=dtype)
    type_, prepare = out.element.type, rounding(x, out.element)
    if type_.is_float:
        scan(plan, ScaledProduct(type_), [out], x, dim, prepare, ScaledProduct.result, cost=24)
    else:
        scan(plan, Product(type_), [out], x, dim, prepare)
    return out


@planned("logcumsumexp", "_logcumsumexp")
def logcumsumexp(plan: Plan, x: View, dim: int) -> View:
    out = _result(plan, aten.logcumsumexp.default, x, dim)
    scan(plan, LogSumExp(out.element.type), [out], x, dim, finish=LogSumExp.result, cost=96)
    return out


def _running_extreme(largest: bool, plan: Plan, x: View, dim: int) -> tuple[View, ...]:
    outputs = [plan.empty(x.shape, element_of(each.dtype)) for each in ask_cpu.on_stand_ins(torch.cummax, x, dim)]
    scan(plan, LatestExtreme(x.element.type, largest), outputs, x, wrap_axis(dim, x.ndim), cost=16)
    return tuple(outputs)


def _running_extreme_into(largest: bool, plan: Plan, x: View, values: View, indices: View, dim: int) -> None:
    for target, result in zip((values, indices), _running_extreme(largest, plan, x, dim)):
        copy(plan, target, result)


for _name, _largest in (("cummax", True), ("cummin", False)):
    planned(_name)(functools.partial(_running_extreme, _largest))
    planned(f"_{_name}_helper")(functools.partial(_running_extreme_into, _largest))
    tangles.guard(f"_{_name}_helper")
