"""Max and average pooling over the last axes. Each gradient gathers, so it needs no atomics and repeats exactly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.convolution.window import Cover, Window
from torch_keel.kernels.general.coordinates import Divisors, Strided, ceil_div, divisors, unravel
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import ArgExtreme, Sum
from torch_keel.lang import Condition, QuickDivisor, Size, Sizes, State, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, positions


@dataclass(frozen=True)
class Winner(ArgExtreme):
    """An item is a value and its index. As on the CPU, the first of equals wins, but the last NaN."""

    largest: bool = True

    def start(self, item: Any, position: Size) -> State:
        return item[0], k.cast(item[1], k.i64)

    def combine(self, a: State, b: State) -> State:
        (x, i), (y, j) = a, b
        earlier = i < j
        return k.where(k.where(k.isnan(x), ~(k.isnan(y) & earlier), (x > y) | ((x == y) & earlier)), a, b)


def _flat(at: Values, sizes: Values) -> Value:
    index = at[0]
    for position, size in zip(at[1:], sizes[1:]):
        index = index * size + position
    return index


def _split(at: Values, sizes: Sequence[object]) -> tuple[Values, Values]:
    return at[: -len(sizes)], at[-len(sizes) :]


def _candidate(at: Values, number: Size, x: Strided, sizes: Values, window: Window) -> Term:
    plane, output = _split(at, sizes)
    seen, inside = window.seen(output, window.tap(number), sizes)
    return (x.get([*plane, *seen], inside), _flat(seen, sizes)), inside


def max_pool(plan: Plan, y: View, indices: View, x: View, window: Window) -> None:
    sizes = x.shape[-len(window.taps) :]
    window = window.trimmed(sizes, y.shape[-len(sizes) :])
    arguments = (Strided.of(x), sizes, window)
    fold(plan, Winner(x.element.type), [y, indices], k.Const(window.size), _candidate, *arguments)


def _if_chosen(at: Values, number: Size, grad: Strided, indices: Strided, sizes: Values, cover: Cover) -> Term:
    plane, mine = _split(at, sizes)
    found, exists = cover.candidate(mine, number)
    chosen = indices.get([*plane, *found], exists) == k.cast(_flat(mine, sizes), k.i64)
    return grad.get([*plane, *found], exists), chosen


def max_pool_gradient(plan: Plan, out: View, grad: View, indices: View, window: Window) -> None:
    axes = len(window.taps)
    cover = Cover.of(window, grad.shape[-axes:])
    arguments = (Strided.of(grad), Strided.of(indices), out.shape[-axes:], cover)
    fold(plan, Sum(grad.element.type), [out], k.Const(cover.size), _if_chosen, *arguments)


def _divisor(output: Sizes, sizes: Values, window: Window, counting: Value | bool) -> Size:
    """What a window's sum is divided by. `counting` is that number itself, or says whether padding is counted."""
    if not isinstance(counting, bool):
        return counting
    type_ = k.i64 if window.size >= 2**30 else k.index_type()  # a window may be far larger than the input
    count: Size = 1
    corner = window.corner([k.cast(p, type_) for p in output])
    for start, taps, padding, size in zip(corner, window.taps, window.padding, sizes):
        margin = padding * counting
        count = (k.least(start + taps, k.cast(size, type_) + margin) - k.greatest(start, -margin)) * count
    return count


def _divided(total: Value, count: Size) -> Value:
    count = k.cast(count, total.type)
    if total.type.is_float:
        return total / count
    return k.where((total < 0) ^ (count < 0), -(abs(total) // abs(count)), abs(total) // abs(count))


def _summand(at: Values, number: Size, x: Strided, sizes: Values, window: Window) -> Term:
    plane, output = _split(at, sizes)
    seen, inside = window.seen(output, window.tap(number), sizes)
    return x.get([*plane, *seen], inside), True


def _average(
    total: Value, place: Value, outputs: Divisors, sizes: Values, window: Window, counting: Value | bool
) -> Value:
    return _divided(total, _divisor(unravel(place, outputs), sizes, window, counting))


def average_pool(plan: Plan, y: View, x: View, window: Window, counting: bool | int) -> None:
    sizes, outputs = x.shape[-len(window.taps) :], y.shape[-len(window.taps) :]
    finish = (positions(outputs), divisors(outputs), sizes, window, counting)
    summed = window.trimmed(sizes, outputs)
    arguments = (k.Const(summed.size), _summand, Strided.of(x), sizes, summed)
    fold(plan, Sum(x.element.type), [y], *arguments, finish=_average, finish_args=finish)


def _share(at: Values, number: Size, grad: Strided, sizes: Values, cover: Cover, counting: Value | bool) -> Term:
    plane, mine = _split(at, sizes)
    found, exists = cover.candidate(mine, number)
    exists &= cover.tap(mine, found)[1]
    return _divided(grad.get([*plane, *found], exists), _divisor(found, sizes, cover.window, counting)), exists


def average_pool_gradient(plan: Plan, out: View, grad: View, window: Window, counting: bool | int) -> None:
    axes = len(window.taps)
    cover = Cover.of(window, grad.shape[-axes:])
    arguments = (Strided.of(grad), out.shape[-axes:], cover, counting)
    fold(plan, Sum(grad.element.type), [out], k.Const(cover.size), _share, *arguments)


class Bins(NamedTuple):
    """An axis of `size` positions, shared among that many `bins`."""

    bins: QuickDivisor
    size: QuickDivisor
    reach: Size  # not read, but it makes indices wide enough for the products

    @classmethod
    def of(cls, count: int, size: int) -> Bins:
        return cls(k.passed(k.Divisor(count)), k.passed(k.Divisor(size)), (count + 2) * (size + 2))

    def overlap(self, index: Value) -> tuple[Value, Value]:
        """The first and the number of the positions that a bin overlaps."""
        size = k.size_of(self.size)
        start = index * size // self.bins
        return start, (index * size + size + k.size_of(self.bins) - 1) // self.bins - start


def _adaptive_share(
    at: Values, number: Value, source: Strided, spans: Divisors, axes: Sequence[Bins], backward: bool
) -> Term:
    """Also serves the gradient: swap the two sizes, and `overlap` gives the bins that hold an input."""
    plane, here = _split(at, axes)
    found = []
    exists: Condition = True
    count: Size = 1
    for position, step, axis in zip(here, unravel(number, spans), axes):
        start, length = axis.overlap(position)
        found.append(start + step)
        exists = (step < length) & exists
        count = (Bins(axis.size, axis.bins, 0).overlap(start + step)[1] if backward else length) * count
    return _divided(source.get([*plane, *found], exists), count), exists


def adaptive_average(plan: Plan, out: View, source: View, axes: int, backward: bool) -> None:
    pairs = list(zip(out.shape[-axes:], source.shape[-axes:]))
    if not out.numel:
        return
    spans = [ceil_div(size, count) + (size % count != 0) for count, size in pairs]
    arguments = (Strided.of(source), divisors(spans), [Bins.of(*pair) for pair in pairs], backward)
    fold(plan, Sum(source.element.type), [out], math.prod(spans), _adaptive_share, *arguments, cost=40)
