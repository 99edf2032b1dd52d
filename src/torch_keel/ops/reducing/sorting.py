"""Sorting, and the values of given ranks. Among equal values, the order is always that of a stable sort."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.bridge import ask_cpu, derived
from torch_keel.bridge.layouts import preserved_strides, with_axis, wrap_axis
from torch_keel.bridge.planning import planned
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import fill, reshaped
from torch_keel.kernels.general.lookup import Lookup, Rule, gather
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import ArgExtreme, Extreme, Sum
from torch_keel.kernels.general.scan import scan_with
from torch_keel.kernels.reducing import sort as kernels
from torch_keel.ops.reducing.reductions import reduced_shape
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

aten = torch.ops.aten


def _pair(plan: Plan, shape: Any, element: k.Element, strides: Any = None) -> tuple[View, View]:
    return plan.empty(shape, element, strides), plan.empty(shape, k.int64, strides)


@planned("sort", "sort.stable")
def sort(plan: Plan, x: View, dim: int = -1, descending: bool = False, *, stable: Any = None) -> tuple[View, View]:
    """The values in order, and where they were."""
    ask_cpu.on_stand_ins(aten.sort.default, x, dim)
    values, indices = _pair(plan, x.shape, x.element, preserved_strides(x))
    kernels.sort(plan, with_axis(values), with_axis(indices), with_axis(x), dim, descending)
    return values, indices


@planned("topk")
def topk(plan: Plan, x: View, count: int, dim: int = -1, largest: bool = True, in_order: bool = True) -> Any:
    axis = wrap_axis(dim, x.ndim)
    length = with_axis(x).shape[axis]
    if not 0 <= count <= length:
        raise RuntimeError(f"topk: selected index k out of range: {count} is not from 0 to {length}")
    ask_cpu.on_stand_ins(aten.topk.default, x, min(count, 1), dim)
    values, indices = _pair(plan, [count if i == axis else size for i, size in enumerate(x.shape)], x.element)
    if count == 1 and largest:
        reduce(plan, ArgExtreme(x.element.type, True), [values, indices], [x], [axis])
    else:
        kernels.sort(plan, with_axis(values), with_axis(indices), with_axis(x), axis, largest)
    return values, indices


def _one_of_each(plan: Plan, x: View, axis: int, keepdim: bool) -> tuple[tuple[View, View], list[View]]:
    """An op's results, and the same with the axis kept."""
    results = _pair(plan, reduced_shape(x, [axis], keepdim), x.element)
    return results, [view.view(*reduced_shape(with_axis(x), [axis], True)) for view in results]


@planned("kthvalue")
def kthvalue(plan: Plan, x: View, rank: int, dim: int = -1, keepdim: bool = False) -> tuple[View, View]:
    ask_cpu.on_stand_ins(aten.kthvalue.default, x, 1, dim)
    axis = wrap_axis(dim, x.ndim)
    length = with_axis(x).shape[axis]
    if not 1 <= rank <= length:
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {axis} of size {length}")
    results, (values, indices) = _one_of_each(plan, x, axis, keepdim)
    ranks = fill(plan, plan.empty((), k.int64), rank - 1).expand(values.shape)
    kernels.select(plan, values, indices, with_axis(x), axis, ranks)
    return results


def _middle(nans: Any, length: Any, ignore_nan: bool) -> Any:
    """The lower of two middles, unless the answer is the first NaN."""
    numbers = length - nans
    if ignore_nan:
        return k.greatest(numbers - 1, 0) // 2
    return k.where(nans > 0, numbers, (length - 1) // 2)


def _median_along(ignore_nan: bool, plan: Plan, x: View, dim: int, keepdim: bool = False) -> tuple[View, View]:
    ask_cpu.on_stand_ins(aten.median.dim, x, dim)
    axis = wrap_axis(dim, x.ndim)
    results, (values, indices) = _one_of_each(plan, x, axis, keepdim)
    ranks, x = plan.empty(values.shape, k.int64), with_axis(x)
    reduce(plan, Sum(k.i64), [ranks], [x], [axis], k.isnan, _middle, [x.shape[axis], ignore_nan])
    kernels.select(plan, values, indices, x, axis, ranks)
    return results


def _median(ignore_nan: bool, plan: Plan, x: View) -> View:
    stand_in = ask_cpu.on_stand_ins(aten.median.default, x)
    if not x.numel:
        return fill(plan, plan.empty((), x.element), math.nan if x.element.type.is_float else stand_in.item())
    return _median_along(ignore_nan, plan, reshaped(plan, x, x.numel), 0)[0]


for _name, _ignore_nan in (("median", False), ("nanmedian", True)):
    planned(_name)(functools.partial(_median, _ignore_nan))
    planned(f"{_name}.dim")(functools.partial(_median_along, _ignore_nan))


def _run_start(at: Any, position: Any, values: Strided, lengths: Strided) -> Any:
    return k.where(values.get([*at, position]) == values.get([*at, k.greatest(position - 1, 0)]), 0, position)


def _run_length(at: Any, position: Any, state: Any, values: Strided, lengths: Strided) -> None:
    lengths.put([*at, position], position - state[0])


@planned("mode")
def mode(plan: Plan, x: View, dim: int = -1, keepdim: bool = False) -> tuple[View, View]:
    """The smallest of the most frequent values, and its last position."""
    ask_cpu.on_stand_ins(aten.mode.default, x, dim)
    axis = wrap_axis(dim, x.ndim)
    results, outputs = _one_of_each(plan, x, axis, keepdim)
    if not x.numel:
        return results
    moved = with_axis(x).movedim(axis, -1)
    in_order = _pair(plan, (x.numel // moved.shape[-1], moved.shape[-1]), x.element)
    values, indices = (view.view(*moved.shape) for view in in_order)
    kernels.sort(plan, values, indices, moved)
    lengths = plan.empty(in_order[0].shape, k.int64)
    scan_with(
        plan, Extreme(k.i64, True), lengths.shape, _run_start, _run_length, *map(Strided.of, (in_order[0], lengths))
    )
    longest, ends = _pair(plan, (lengths.shape[0], 1), k.int64)
    reduce(plan, ArgExtreme(k.i64, True), [longest, ends], [lengths], [1])
    for source, out in zip(in_order, outputs):
        gather(plan, Lookup.along(source, 1, ends, Rule()), out.view(*ends.shape))
    return results


@direct("mode.values")
def mode_out(*args: Any, **kwargs: Any) -> Any:
    """PyTorch's own `out=` form refuses devices that it does not know."""
    kernel = derived.route(aten.mode.values)
    assert kernel
    return kernel(*args, **kwargs)
