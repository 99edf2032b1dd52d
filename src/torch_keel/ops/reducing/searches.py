"""Looking values up in sorted ones, and in sets."""

from __future__ import annotations

from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.bridge import ask_cpu
from torch_keel.bridge.ask_cpu import rehearse
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import contiguous, fill, generate
from torch_keel.kernels.general.lookup import Lookup, Rule, gather
from torch_keel.kernels.reducing.search import bisect, bisect_cost
from torch_keel.ops.reducing.sorting import sort
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

aten = torch.ops.aten

_FEW = 32  # values that are quicker to try in turn than to sort


def _promoted(plan: Plan, *operands: Any) -> list[View]:
    """Views or late numbers, as contiguous views of one element."""
    element = element_of(ask_cpu.on_stand_ins(torch.result_type, *operands))
    return [
        contiguous(plan, x, element) if isinstance(x, View) else fill(plan, plan.empty((), element), x)
        for x in operands
    ]


def _insertion_point(at: Any, values: Strided, bounds: Any, length: Any, right: bool) -> Any:
    x = values.get(at)

    def is_before(i: Any) -> Any:
        # Written so that NaN goes last, as on the CPU.
        bound = bounds[at[0] * length + i]
        return ~(bound > x) if right else ~(bound >= x)

    return bisect(length, is_before)


@planned("searchsorted.Tensor", "searchsorted.Scalar", late=("values",))
def searchsorted(plan: Plan, bounds: View, values: Any, *, sorter: View | None = None, **options: Any) -> View:
    stand_in = rehearse(aten.searchsorted, bounds, values, **options)
    bounds, values = _promoted(plan, bounds, values)
    if bounds.ndim > 1 and bounds.shape[:-1] != values.shape[:-1]:
        raise RuntimeError(
            "torch.searchsorted(): boundaries tensor should be 1 dimension or the first N-1 dimensions of boundaries "
            f"tensor and input value tensor must match, but we got {list(bounds.shape)} and {list(values.shape)}"
        )
    if sorter:
        if sorter.shape != bounds.shape or sorter.element is not k.int64:
            raise RuntimeError(f"torch.searchsorted(): sorter must be int64, and of the shape {list(bounds.shape)}")
        bounds = gather(plan, Lookup.along(bounds, bounds.ndim - 1, sorter, Rule(RuntimeError)))
    out, length = plan.empty(values.shape, element_of(stand_in.dtype)), bounds.shape[-1]
    if out.element is k.int32 and length >= 2**31 - 1:
        raise RuntimeError(f"torch.searchsorted(): positions among {length} boundaries need out_int32=False")
    if out.numel:
        columns = values.shape[-1] if bounds.ndim > 1 else out.numel
        shape, right = (out.numel // columns, columns), options.get("right", False) or options.get("side") == "right"
        arguments = Strided.of(values.view(*shape)), bounds, length, right
        generate(plan, _insertion_point, [out.view(*shape)], *arguments, cost=bisect_cost(length))
    return out


@planned("bucketize.Tensor", "bucketize.Scalar", late=("values",))
def bucketize(plan: Plan, values: Any, bounds: View, **options: Any) -> View:
    if bounds.ndim != 1:
        raise RuntimeError(f"bucketize: boundaries tensor must be 1 dimension, but got dim({bounds.ndim})")
    return searchsorted(plan, bounds, values, **options)


def _is_any(at: Any, values: Any, members: Any, count: Any, invert: Any) -> Any:
    x, found = values[at[0]], k.var(False)
    with k.loop(count) as i:
        found.value |= members[i] == x
    return found.value != invert


def _is_among_sorted(at: Any, values: Any, members: Any, count: Any, invert: Any) -> Any:
    x = values[at[0]]
    return (members[bisect(count - 1, lambda i: members[i] < x)] == x) != invert


@planned("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor", late=("values", "members"))
def isin(plan: Plan, values: Any, members: Any, *, assume_unique: bool = False, invert: bool = False) -> View:
    ask_cpu.on_stand_ins(aten.isin, values, members)
    values, members = _promoted(plan, values, members)
    out, count = plan.empty(values.shape, k.bool8), members.numel
    test, cost = _is_any, 4 * count
    if count > _FEW:
        members, test, cost = sort(plan, members.view(count))[0], _is_among_sorted, bisect_cost(count)
    generate(plan, test, [out.view(out.numel)], values, members, count, k.Scalar(invert, k.boolean), cost=cost)
    return out
