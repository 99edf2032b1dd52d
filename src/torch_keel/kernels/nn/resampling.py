"""Resizing of [batch, channel, *spatial]. A method says which source elements an output takes along one axis.

Gradients gather: each source element looks through the outputs that may have taken it, an axis at a time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided, power_of_two
from torch_keel.kernels.general.elementwise import generate, reshaped
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold, reduce
from torch_keel.kernels.general.reducers import Sum
from torch_keel.lang import Buffer, Condition, Number, Numbers, Size, Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, dense_strides

Taps = Sequence[tuple[Value, Number]]  # source indices with their weights


class Axis(NamedTuple):
    """One axis's size before and after resizing."""

    source: int
    target: int
    scale: float  # source elements for each target element


class _TracedAxis(NamedTuple):
    """An Axis as a kernel's argument."""

    source: Size
    target: Size
    scale: Value


def _index(x: Value) -> Value:
    return k.cast(x, k.index_type())


def cubic(distance: Value, a: float) -> Value:
    """Keys's filter, for distances up to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return k.where(distance < 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a)


def cubic_weights(fraction: Value) -> list[Value]:
    return [cubic(distance, -0.75) for distance in (fraction + 1, fraction, 1 - fraction, 2 - fraction)]


@dataclass(frozen=True)
class Method:
    """Takes 1 (nearest), 2 (linear) or 4 (cubic) elements. Unless `centred`, the first elements line up."""

    count: int
    centred: bool

    def taps(self, o: Value, axis: _TracedAxis) -> Taps:
        last = axis.source - 1
        with k.exact():
            place = axis.scale * (k.cast(o, axis.scale.type) + 0.5 * self.centred)
            if self.count == 1:
                return [(k.least(_index(place), last), 1)]
            place -= 0.5 * self.centred
        if self.count == 2:
            place = k.greatest(place, 0.0)
        first = k.least(_index(k.native("floor", place)), last)
        fraction = k.least(place - k.cast(first, place.type), 1.0)
        if self.count == 2:
            return [(first, 1 - fraction), (k.least(first + 1, last), fraction)]
        return [(k.least(k.greatest(first + i, 0), last), w) for i, w in enumerate(cubic_weights(fraction), -1)]

    def weight(self, o: Value, i: Value, axis: _TracedAxis, _: object) -> tuple[Number, Condition]:
        total: Number = 0
        taken: Condition = False
        for index, weight in self.taps(o, axis):
            total, taken = total + k.where(index == i, k.cast(weight, axis.scale.type), 0), taken | (index == i)
        return total, taken

    def reach(self, scale: float) -> tuple[float, float, float]:
        """(a, b, radius): output o takes from within the radius of scale * (o + a) - b."""
        return 0.5 * self.centred, 0.5 * (self.centred or self.count == 1), self.count / 2


@dataclass(frozen=True)
class Antialiased:
    """A filter that widens when the image shrinks: the triangle (2 wide), Keys's (4) or Lanczos's (6)."""

    count: int

    def _filter(self, x: Value) -> Value:
        if self.count < 6:
            return 1 - x if self.count == 2 else cubic(x, -0.5)
        return k.where(x < 1e-12, 1.0, maths.sincospi(x)[0] * maths.sincospi(x / 3)[0] * (3 / math.pi**2) / (x * x))

    def weight(self, o: Value, i: Value, axis: _TracedAxis, totals: Buffer | None) -> tuple[Value, Value]:
        type_ = axis.scale.type
        centre = axis.scale * (k.cast(o, type_) + 0.5)
        distance = abs(k.cast(i, type_) - centre + 0.5) / k.greatest(axis.scale, 1.0)
        weight = self._filter(distance)
        return weight if totals is None else weight / totals[o], distance < self.count / 2

    def reach(self, scale: float) -> tuple[float, float, float]:
        return 0.5, 0.5, self.count / 2 * max(scale, 1)


def _typed(axis: Axis, method: Method | Antialiased, type_: k.Type) -> _TracedAxis:
    # The CPU finds nearest neighbours in float32, whatever the image holds.
    scale = k.Scalar(axis.scale, k.f64 if type_ is k.f64 and method.count > 1 else k.f32)
    return _TracedAxis(axis.source, axis.target, k.passed(scale))


def _interpolated(at: Values, x: Strided, axes: Sequence[_TracedAxis], method: Method) -> Number:
    taps = [method.taps(o, axis) for o, axis in zip(at[2:], axes)]
    values: Numbers = [x.get([*at[:2], *(index for index, _ in corner)]) for corner in itertools.product(*taps)]
    for along in reversed(taps) if method.count > 1 else ():
        runs = [values[i : i + len(along)] for i in range(0, len(values), len(along))]
        values = [sum(value * weight for value, (_, weight) in zip(run, along)) for run in runs]
    return values[0]


class _Window(NamedTuple):
    """Where each element's search of the other side starts: at `slope * element + shift`, rounded up."""

    slope: Number
    shift: Number

    def start(self, element: Value) -> Value:
        place = self.slope * k.cast(element, k.f32) + self.shift
        return _index(k.greatest(k.native("ceil", place), 0.0))


def _window(method: Method | Antialiased, axis: Axis, backward: bool) -> tuple[_Window, int]:
    """A window that misses nothing, rounding included, and its length."""
    a, b, radius = method.reach(axis.scale)
    others = axis.target if backward else axis.source
    if backward and not axis.scale:
        return _Window(0.0, 0.0), others
    slope = 1 / axis.scale if backward else axis.scale
    centre, radius = (b * slope - a, radius * slope) if backward else (a * slope - b, radius)
    radius += 0.01 + others * 2.0**-21
    length = math.floor(2 * radius) + 1
    if backward:  # the last source element stands in for all beyond it
        length = max(length, math.ceil(others - (slope * (axis.source - 1) + centre - radius)))
    return _Window(slope, centre - radius), min(length, others)


def _weighted(
    at: Values,
    step: Value,
    x: Strided | None,
    axis: _TracedAxis,
    window: _Window,
    totals: Buffer | None,
    method: Method | Antialiased,
    backward: bool,
) -> Term:
    other, count = window.start(at[1]) + step, axis.target if backward else axis.source
    safe = k.least(other, count - 1)
    weight, taken = method.weight(*((safe, at[1]) if backward else (at[1], safe)), axis, totals)
    taken &= other < count
    if x is None:
        return weight, taken
    value = x.get([at[0], safe, at[2]], taken)
    value = value if value.type.is_float else k.cast(value, k.f32)
    return value * k.cast(weight, value.type), taken


def _to_byte(x: Value) -> Value:
    return k.least(k.greatest(x + 0.5, 0.0), 255.0)


def _by_axis(
    plan: Plan, out: View, x: View, axes: Sequence[Axis], method: Method | Antialiased, backward: bool
) -> None:
    """The last axis first. Bytes are rounded after each, as on the CPU."""
    type_ = k.f64 if x.element is k.float64 else k.f32
    finish = _to_byte if x.element is k.uint8 else None
    order = out.order
    for place, axis in reversed(list(enumerate(axes, 2))):
        shape = (*x.shape[:place], *out.shape[place:])
        held = x.element if finish else k.holder(type_)
        target = out if place == 2 else plan.empty(shape, held, dense_strides(shape, order))
        typed, totals = _typed(axis, method, type_), None
        if isinstance(method, Antialiased):
            totals = plan.empty((1, axis.target, 1), k.holder(type_))
            window, length = _window(method, axis, False)
            fold(plan, Sum(type_), [totals], length, _weighted, None, typed, window, None, method, False)
        outer = math.prod(shape[each] for each in order[: order.index(place)])
        inner = target.numel // (outer * shape[place])
        lines = Strided.of(reshaped(plan, x.permute(order), outer, x.shape[place], inner))
        window, length = _window(method, axis, backward)
        results = [target.permute(order).view(outer, shape[place], inner)]
        arguments = (lines, typed, window, totals, method, backward)
        fold(plan, Sum(type_), results, length, _weighted, *arguments, finish=finish, cost=30)
        x = target


def resample(plan: Plan, out: View, x: View, axes: Sequence[Axis], method: Method | Antialiased) -> None:
    if not out.numel:
        return
    if isinstance(method, Antialiased) or (x.element is k.uint8 and method.count > 1):
        _by_axis(plan, out, x, axes, method, backward=False)
        return
    typed = [_typed(axis, method, x.element.type) for axis in axes]
    generate(plan, _interpolated, [out], Strided.of(x), typed, method, cost=16 + 3 * method.count ** len(axes))


def _repeats_evenly(axis: Axis) -> bool:
    """Whether the nearest neighbours are found with no rounding, so that each is taken equally often."""
    times = axis.target // axis.source
    return bool(axis.target == times * axis.source < 2**23 and times == power_of_two(times) and axis.scale * times == 1)


def resample_gradient(plan: Plan, out: View, grad: View, axes: Sequence[Axis], method: Method | Antialiased) -> None:
    if not out.numel:
        return
    if method.count > 1 or not all(map(_repeats_evenly, axes)):
        _by_axis(plan, out, grad, axes, method, backward=True)
        return
    for place, axis in reversed(list(enumerate(axes, 2))):
        grad = grad.unflatten(place, (axis.source, axis.target // axis.source))
    reduce(plan, Sum(grad.element.type), [out], [grad], range(3, grad.ndim, 2))
