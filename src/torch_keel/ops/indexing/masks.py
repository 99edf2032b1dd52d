"""Ops on what a mask picks, and `repeat_interleave`. The host waits only where it needs a result's size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import ask_cpu, overlap, tangles
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.layouts import broadcast
from torch_keel.bridge.planning import operation, planned
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.coordinates import Strided, divisors, unravel
from torch_keel.kernels.general.elementwise import copy, fill, generate, reshaped
from torch_keel.kernels.general.reducers import Sum
from torch_keel.kernels.general.runs import movable
from torch_keel.kernels.general.scan import scan_with
from torch_keel.kernels.indexing.compact import for_each_set, pack
from torch_keel.kernels.reducing.search import bisect, bisect_cost
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, dense_strides

aten = torch.ops.aten


_pack = operation(pack, "nonzero.pack")


def _counted(mask: Tensor) -> tuple[Sequence[Tensor], int]:
    packed = _pack(mask)
    return packed, packed[1][-1].item() if mask.numel() else 0


def _note(number: Any, position: Any, out: Strided, most: Any, sizes: Any) -> None:
    with k.when(number < most):
        for axis, coordinate in enumerate(unravel(position, sizes)):
            out.put([number, axis], coordinate)


def _find(plan: Plan, out: View, packed: Sequence[View], shape: Sequence[int]) -> View:
    if out.numel:
        for_each_set(plan, packed, shape, dense_strides(shape), _note, Strided.of(out), out.shape[0], divisors(shape))
    return out


@planned("nonzero_static")
def nonzero_static(plan: Plan, x: View, *, size: int, fill_value: int = -1) -> View:
    if size < 0:
        raise RuntimeError(f"nonzero_static: 'size' must be an non-negative integer, not {size}")
    return _find(plan, fill(plan, plan.empty((size, x.ndim), k.int64), fill_value), pack(plan, x), x.shape)


def _plan_nonzero(plan: Plan, shape: Sequence[int], packed: Sequence[View], count: int) -> View:
    return _find(plan, plan.empty((count, len(shape)), k.int64, (1, max(count, 1))), packed, shape)


_nonzero = operation(_plan_nonzero, "nonzero.planned")


@direct("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return _nonzero(x.shape, *_counted(x))  # type: ignore[no-any-return]


def _pick(number: Any, offset: Any, out: Any, x: Any) -> None:
    out[number] = x[offset]


def _plan_select(plan: Plan, x: View, packed: Sequence[View], count: int) -> View:
    out = plan.empty((count,), x.element)
    if count:
        for_each_set(plan, packed, x.shape, x.strides, _pick, movable(out), movable(x))
    return out


_select = operation(_plan_select, "masked_select.planned")


@direct("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"masked_select: expected BoolTensor for mask, but got {mask.dtype}")
    if x.shape != mask.shape:
        x, mask = torch.broadcast_tensors(x, mask)
    if x.device != mask.device:
        raise RuntimeError(
            f"masked_select: Expected all tensors to be on the same device, not {x.device} and {mask.device}"
        )
    return _select(x, *_counted(mask))  # type: ignore[no-any-return]


def _place(number: Any, offset: Any, x: Any, source: Any, step: Any, count: Any) -> None:
    with k.when(number < count):
        x[offset] = source[number * step]
    with k.otherwise():
        k.fault(RuntimeError, "Number of elements of source ({}) < number of ones in mask", count)


@planned("masked_scatter_")
def masked_scatter_(plan: Plan, x: View, mask: View, source: View) -> View:
    overlap.refuse_self_overlap(x)
    if mask.element is not k.bool8 or source.element is not x.element:
        raise RuntimeError(
            f"masked_scatter: needs a bool mask and a {x.element} source, but got {mask.element} and {source.element}"
        )
    if broadcast(x.shape, mask.shape) != x.shape:
        raise RuntimeError(f"masked_scatter: a mask of shape {list(mask.shape)} does not expand to {list(x.shape)}")
    flat = movable(reshaped(plan, source, source.numel))
    packed = pack(plan, mask.expand(x.shape))
    for_each_set(plan, packed, x.shape, x.strides, _place, movable(x), flat, flat.strides[0], flat.numel)
    return x


tangles.let_source_overlap("masked_scatter_")


@planned("masked_scatter")
def masked_scatter(plan: Plan, x: View, mask: View, source: View) -> View:
    return masked_scatter_(plan, copy(plan, plan.empty(broadcast(x.shape, mask.shape), x.element), x), mask, source)


def _repeats(_: Any, position: Any, repeats: Strided, ends: Any) -> Any:
    count = repeats.get([position])
    with k.when(count < 0):
        k.fault(RuntimeError, "repeats can not be negative, but number {} is {}", position, count)
    return count


def _end(_: Any, position: Any, state: Any, repeats: Strided, ends: Any) -> None:
    ends[position] = state[0]


def _plan_ends(plan: Plan, repeats: View) -> View:
    ask_cpu.on_stand_ins(aten.repeat_interleave.Tensor, repeats)
    ends = plan.empty(repeats.shape, k.int64)
    scan_with(plan, Sum(k.i64), (1, repeats.numel), _repeats, _end, Strided.of(repeats), ends)
    return ends


def _owner(at: Any, ends: Any, count: Any, total: Any) -> Any:
    with k.when(ends[count - 1] != total):
        k.fault(RuntimeError, "output_size is {}, but the repeats add up to {}", total, ends[count - 1])
    return bisect(count, lambda i: ends[i] <= at[0])


def _plan_owners(plan: Plan, ends: View, total: int, dtype: torch.dtype) -> View:
    out = plan.empty((total,), element_of(dtype))
    generate(plan, _owner, [out], ends, ends.numel, total, cost=bisect_cost(ends.numel))
    return out


_ends = operation(_plan_ends, "repeat_interleave.ends")
_owners = operation(_plan_owners, "repeat_interleave.owners")


@direct("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    ends = _ends(repeats)
    if not ends.numel():
        return repeats.new_empty(0)
    total = output_size if output_size and output_size > 0 else ends[-1].item()
    if output_size not in (None, total):
        raise RuntimeError(f"repeat_interleave: output_size is {output_size}, but the repeats add up to {total}")
    return _owners(ends, total, repeats.dtype)  # type: ignore[no-any-return]
