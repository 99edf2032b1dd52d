"""Writing by index."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import overlap, registry, tangles
from torch_keel.bridge.ask_cpu import rehearse
from torch_keel.bridge.checks import must_repeat
from torch_keel.bridge.dtypes import DTYPES
from torch_keel.bridge.layouts import preserved_strides, with_axis, wrap_axis
from torch_keel.bridge.overlap import refuse_sharing
from torch_keel.bridge.planning import Planner, operation
from torch_keel.kernels.general.elementwise import copy, elementwise, fill, reshaped
from torch_keel.kernels.general.lookup import Lookup, Rule
from torch_keel.kernels.general.reducers import average
from torch_keel.kernels.indexing.scatter import accumulate, store
from torch_keel.lang import maths
from torch_keel.ops.creating.fills import fitting
from torch_keel.ops.indexing.checks import axis_for_elements, vector
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

aten = torch.ops.aten


def updating(
    *names: str, late: tuple[Any, ...] = (), keeps_strides: bool = False, one_value: bool = False
) -> Callable[[Planner], Planner]:
    """Registers a planner that writes its first argument, as the functional ops named and as their in-place forms.

    One that stores `one_value` everywhere may write an expanded tensor, since the order of its stores cannot matter.
    """

    def decorate(planner: Planner) -> Planner:
        def on_a_copy(plan: Plan, x: View, *args: Any, **kwargs: Any) -> View:
            out = copy(plan, plan.empty(x.shape, x.element, preserved_strides(x) if keeps_strides else None), x)
            planner(plan, out, *args, **kwargs)
            return out

        def in_place(plan: Plan, x: View, *args: Any, **kwargs: Any) -> View:
            if not one_value:
                overlap.refuse_self_overlap(x)
            planner(plan, x, *args, **kwargs)
            return x

        for name in names:
            registry.register(name, operation(on_a_copy, name, late, must_repeat))
            packet, dot, overload = name.partition(".")
            writer = f"{packet}_{dot}{overload}"
            registry.register(
                writer, functools.partial(_unshared, packet, operation(in_place, writer, late, must_repeat))
            )
        return planner

    return decorate


def _unshared(name: str, kernel: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    refuse_sharing(name, x, args)
    return kernel(x, *args, **kwargs)


def _identity(op: str, element: k.Element) -> Any:
    if op not in ("amax", "amin"):
        return int(op == "prod")
    if element is k.bool8:
        return op == "amin"
    info = None if element.type.is_float else torch.iinfo(DTYPES[element])
    least, most = (info.min, info.max) if info else (-math.inf, math.inf)
    return least if op == "amax" else most


def _mean(total: Any, count: Any) -> Any:
    count = k.greatest(count, 1)
    if total.type.is_integer:
        return maths.floor_divide(total, k.cast(count, total.type))
    return average(total, count)


def _reduce(plan: Plan, lookup: Lookup, source: Any, op: str, include_self: bool) -> None:
    table, op = lookup.table, {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}.get(op, op)
    if not include_self:
        store(plan, lookup, _identity(op, table.element), False)
    accumulate(plan, lookup, source, "sum" if op == "mean" else op, must_repeat())
    if op == "mean":
        counter = k.int32 if math.prod(lookup.shape) < 2**31 - 1 else k.int64
        counts = fill(plan, plan.empty(table.shape, counter, table.strides), int(include_self))
        accumulate(plan, replace(lookup, table=counts), 1, "sum", False)
        elementwise(plan, _mean, [table], [table, counts])


def _by_element(x: View, dim: int, index: View, source: Any) -> tuple[Lookup, Any]:
    axis = axis_for_elements(x, dim, index, source if isinstance(source, View) else None)
    lookup = Lookup.along(with_axis(x), axis, with_axis(index), Rule(RuntimeError))
    if isinstance(source, View):
        return lookup, source.restride(lookup.shape, with_axis(source).strides)
    return lookup, fitting(source, x.element)


@updating("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", late=(3,))
def scatter(plan: Plan, x: View, dim: int, index: View, source: Any, **reduction: str) -> None:
    rehearse(aten.scatter, x, dim, index, source, **reduction)
    if index.numel and reduction:
        _reduce(plan, *_by_element(x, dim, index, source), reduction["reduce"], True)
    elif index.numel:
        store(plan, *_by_element(x, dim, index, source), must_repeat())


@updating("scatter_add", "scatter_reduce.two")
def scatter_reduce(
    plan: Plan, x: View, dim: int, index: View, source: View, op: str = "sum", *, include_self: bool = True
) -> None:
    rehearse(aten.scatter_reduce.two, x, dim, index, source, op)
    if index.numel:
        _reduce(plan, *_by_element(x, dim, index, source), op, include_self)


def _by_slice(
    name: str, x: View, dim: int, index: View, source: View, rule: Rule, miscount: type[Exception] = RuntimeError
) -> tuple[Lookup, View]:
    axis, source = wrap_axis(dim, x.ndim), with_axis(source)
    lookup = Lookup.slices(with_axis(x), {axis: vector(name, index)}, rule)
    if source.shape != lookup.shape:
        others = [size for i, size in enumerate(source.shape) if i != axis]
        if others == [size for i, size in enumerate(lookup.shape) if i != axis]:
            raise miscount(
                f"{name}(): Number of indices ({index.numel}) should equal source.size(dim) ({source.shape[axis]})"
            )
        raise RuntimeError(
            f"{name}(): source tensor shape must match self tensor shape, excluding the specified dimension. "
            f"Got self.shape = {list(x.shape)} source.shape = {list(source.shape)}"
        )
    return lookup, source


@updating("index_add", late=("alpha",))
def index_add(plan: Plan, x: View, dim: int, index: View, source: View, *, alpha: Any = None) -> None:
    rehearse(aten.index_add.default, x, dim, index, source)
    # In this case the CPU calls scatter_add, so a bad index is a RuntimeError and not an IndexError.
    scatters = x.ndim > 1 and dim % x.ndim in (0, x.ndim - 1) and alpha is None and index.element is k.int64
    lookup, source = _by_slice("index_add", x, dim, index, source, Rule(RuntimeError if scatters else IndexError))
    accumulate(plan, lookup, source, "sum", must_repeat(), None if alpha is None else fitting(alpha, x.element))


@updating("index_reduce")
def index_reduce(
    plan: Plan, x: View, dim: int, index: View, source: View, op: str, *, include_self: bool = True
) -> None:
    rehearse(aten.index_reduce.default, x, dim, index, source, op)
    _reduce(plan, *_by_slice("index_reduce", x, dim, index, source, Rule()), op, include_self)


@updating("index_copy")
def index_copy(plan: Plan, x: View, dim: int, index: View, source: View) -> None:
    rehearse(aten.index_copy.default, x, dim, index, source)
    store(plan, *_by_slice("index_copy", x, dim, index, source, Rule(), IndexError), must_repeat())


@updating("index_fill.int_Scalar", "index_fill.int_Tensor", late=(3,), keeps_strides=True, one_value=True)
def index_fill(plan: Plan, x: View, dim: int, index: View, value: Any) -> None:
    rehearse(aten.index_fill, x, dim, index, value)
    value = copy(plan, plan.empty((), x.element), value) if isinstance(value, View) else fitting(value, x.element)
    lookup = Lookup.slices(with_axis(x), {wrap_axis(dim, x.ndim): with_axis(index)}, Rule(wraps=True))
    store(plan, lookup, value, False)


tangles.let_source_overlap("index_fill_.int_Tensor")


@updating("put", keeps_strides=True)
def put(plan: Plan, x: View, index: View, source: View, add: bool = False) -> None:
    rehearse(aten.put.default, x, index, source)
    if source.numel != index.numel:
        raise IndexError(
            "put_(): Expected source and index to have the same number of elements, "
            f"but got source.numel() = {source.numel}, index.numel() = {index.numel}"
        )
    flat = reshaped(plan, x, x.numel)
    lookup, source = Lookup.slices(flat, {0: index}, Rule(wraps=True)), reshaped(plan, source, *index.shape)
    if add:
        accumulate(plan, lookup, source, "sum", must_repeat())
    else:
        store(plan, lookup, source, must_repeat())
    if flat.slot != x.slot:
        copy(plan, x, flat.view(*x.shape))
