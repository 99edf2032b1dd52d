"""segment_reduce."""

from __future__ import annotations

import math
from typing import Any

from torch_keel import lang as k
from torch_keel.bridge.checks import require
from torch_keel.bridge.layouts import wrap_axis
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import fill, for_each, generate, reshaped
from torch_keel.kernels.general.reducers import Reducer, Sum, average
from torch_keel.kernels.general.scan import scan
from torch_keel.kernels.indexing.scatter import reducer_for
from torch_keel.kernels.reducing.search import bisect_cost
from torch_keel.kernels.reducing.segments import Segments, checked_offsets, reduce_segments
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_OPS = {"max": "amax", "amax": "amax", "min": "amin", "amin": "amin", "sum": "sum", "mean": "sum", "prod": "prod"}


def _check_total(at: Any, ends: Strided, length: Any) -> None:
    with k.when(ends.get(at) != length):
        k.fault(RuntimeError, "the lengths add up to {}, but the axis has size {}", ends.get(at), length)


def _segments(plan: Plan, data: View, lengths: Any, offsets: Any, axis: int, whole: bool) -> Segments:
    given = offsets or lengths
    if (
        not given
        or axis != given.ndim - 1
        or given.shape[:-1] != data.shape[:axis]
        or (offsets and not given.shape[-1])
    ):
        raise RuntimeError(f"segment_reduce(): needs lengths or offsets of shape {[*data.shape[:axis], 'n']}")
    if given.element not in (k.int32, k.int64):
        raise NotImplementedError(f"segment_reduce(): lengths and offsets must be int32 or int64, not {given.element}")
    rows, length = math.prod(data.shape[:axis]), data.shape[axis]
    bounds = reshaped(plan, given, rows, given.shape[-1])
    if not offsets:
        lengths, bounds = bounds, fill(plan, plan.empty((rows, given.shape[-1] + 1), k.int64), 0)
        scan(plan, Sum(k.i64), [bounds.narrow(1, 1, given.shape[-1])], lengths, 1)
        if whole:
            for_each(plan, _check_total, (rows,), Strided.of(bounds.select(1, given.shape[-1])), length)
    return checked_offsets(plan, bounds, bounds.shape[1] - 1, length, False)


def _as_rows(plan: Plan, x: View, axis: int) -> View:
    return reshaped(plan, x, math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


def _size(segments: Segments, at: Any) -> Any:
    return segments.offset(at[0], at[1] + 1) - segments.offset(at[0], at[1])


def _item(at: Any, data: Strided, *_: Any) -> tuple[Any, bool]:
    return data.get(at), True


def _result(at: Any, state: Any, data: Strided, reducer: Reducer, initial: Any, mean_of: Any) -> Any:
    (total,) = state if initial is None else reducer.combine(state, (initial,))
    if mean_of is None:
        return total
    size = _size(mean_of, at)
    return k.where(size > 0, average(total, size), math.nan if initial is None else initial)


@planned("segment_reduce")
def segment_reduce(
    plan: Plan,
    data: View,
    op: str,
    *,
    lengths: Any = None,
    indices: Any = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> View:
    axis, type_ = wrap_axis(axis, data.ndim), data.element.type
    if op not in _OPS or indices:
        raise RuntimeError(f"segment_reduce(): takes lengths or offsets, not indices, and one of {', '.join(_OPS)}")
    require(not isinstance(initial, complex), f"segment_reduce(): initial must be real, not {initial}")
    if not type_.is_float:
        raise NotImplementedError(f"segment_reduce() is not implemented for {data.element}")
    segments, reducer = _segments(plan, data, lengths, offsets, axis, not unsafe), reducer_for(_OPS[op], type_)
    out = plan.empty((*data.shape[:axis], k.as_int(segments.total), *data.shape[axis + 1 :]), data.element)
    extras = reducer, None if initial is None else k.Scalar(initial, type_), segments if op == "mean" else None
    items = Strided.of(_as_rows(plan, data, axis))
    reduce_segments(plan, reducer, [_as_rows(plan, out, axis)], segments, _item, _result, items, *extras)
    return out


def _owner(segments: Segments, at: Any) -> tuple[list[Any], Any]:
    number, found = segments.find(at[0], at[1])
    return [at[0], k.where(found, number, 0), at[2]], found


def _is_special(at: Any, data: Strided, result: Strided, segments: Segments, op: str) -> tuple[Any, bool]:
    """For a product, whether the item is zero. For a maximum or a minimum, whether the item equals the result."""
    x = data.get(at)
    return x == 0 if op == "prod" else k.isnan(x) | (x == result.get(_owner(segments, at)[0])), True


def _unless_zero(at: Any, data: Strided, *_: Any) -> tuple[Any, Any]:
    return data.get(at), data.get(at) != 0


def _first(at: Any, state: Any, *_: Any) -> Any:
    return state[0]


def _slope(at: Any, grad: Strided, counts: Any, others: Any, initial: Any, *args: Any) -> Any:
    data, result, segments, op = args
    owner, found = _owner(segments, at)
    slope, x = grad.get(owner), data.get(at)
    if op == "mean":
        slope = slope / k.cast(_size(segments, owner), slope.type)
    elif op == "prod":
        alone = k.where(counts.get(owner) == 1, others.get(owner) * initial, 0.0)
        slope = slope * k.where(x == 0, alone, result.get(owner) / x)
    elif op != "sum":
        # The CPU shares a gradient among ties only where it is positive.
        slope = k.where(slope > 0, slope / k.cast(counts.get(owner), slope.type), slope)
        found = found & _is_special(at, *args)[0]
    return k.where(found, slope, 0.0)


@planned("_segment_reduce_backward")
def backward(
    plan: Plan,
    grad: View,
    result: View,
    data: View,
    op: str,
    *,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    initial: Any = None,
) -> View:
    axis, type_, out = wrap_axis(axis, data.ndim), data.element.type, plan.empty(data.shape, data.element)
    segments = _segments(plan, data, lengths, offsets, axis, False)
    if not grad.shape == result.shape == (*data.shape[:axis], k.as_int(segments.total), *data.shape[axis + 1 :]):
        raise RuntimeError(f"{plan.name}: a gradient of shape {list(grad.shape)} does not fit the segments")
    if not grad.numel:
        return fill(plan, out, 0)
    grad, result, data = (_as_rows(plan, view, axis) for view in (grad, result, data))
    args = Strided.of(data), Strided.of(result), segments, op

    def per_segment(reducer: Reducer, read: Any) -> Strided:
        view = plan.empty(grad.shape, k.holder(reducer.type))
        reduce_segments(plan, reducer, [view], segments, read, _first, *args)
        return Strided.of(view)

    counts = None if _OPS[op] == "sum" else per_segment(Sum(k.i64), _is_special)
    others = per_segment(reducer_for(op, type_), _unless_zero) if op == "prod" else None
    first = k.Scalar(1 if initial is None else initial, type_)
    cost = 16 + 2 * bisect_cost(k.as_int(segments.total))
    generate(plan, _slope, [_as_rows(plan, out, axis)], Strided.of(grad), counts, others, first, *args, cost=cost)
    return out
