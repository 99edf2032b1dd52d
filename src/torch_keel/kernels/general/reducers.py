"""Reductions as algebra: a state for each item, a way to combine states, and a result from the last one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_keel import lang as k
from torch_keel.lang import Number, Size, State, Value, Values, maths
from torch_keel.lang.maths import floats


@dataclass(frozen=True)
class Reducer:
    """`type` is what items are converted to. `combine` must not care about the order of its operands."""

    type: k.Type

    @property
    def state(self) -> tuple[k.Type, ...]:
        return (self.type,)

    def identity(self) -> State:
        return tuple(k.const(0, type_) for type_ in self.state)

    def start(self, item: Any, position: Size) -> State:
        """The state of one item. That is a value, or for some reducers a tuple."""
        return (k.cast(item, self.type),)

    def combine(self, a: State, b: State) -> State:
        raise NotImplementedError

    def combine_all(self, states: Sequence[State]) -> State:
        """In pairs, so that sums round well and need not wait for each other."""
        while len(states) > 1:
            pairs = [self.combine(a, b) for a, b in zip(states[::2], states[1::2])]
            states = [*pairs, *states[len(pairs) * 2 :]]
        return states[0]


@dataclass(frozen=True)
class Sum(Reducer):
    """The sum; for booleans, whether any is true. If items are tuples of `count` values, there is a sum for each."""

    count: int = 1

    @property
    def state(self) -> tuple[k.Type, ...]:
        return (self.type,) * self.count

    def start(self, item: Number | tuple[Number, ...], position: Size) -> State:
        return tuple(k.cast(x, self.type) for x in (item if isinstance(item, tuple) else (item,)))

    def combine(self, a: State, b: State) -> State:
        return tuple(x | y if self.type is k.boolean else x + y for x, y in zip(a, b))


@dataclass(frozen=True)
class Product(Reducer):
    """For booleans, whether all are true."""

    def identity(self) -> State:
        return (k.const(1, self.type),)

    def combine(self, a: State, b: State) -> State:
        return (a[0] & b[0] if self.type is k.boolean else a[0] * b[0],)


@dataclass(frozen=True)
class ScaledProduct(Reducer):
    """Floats as a fraction and a power of two, so that a part of a row cannot overflow where the whole does not."""

    @property
    def state(self) -> tuple[k.Type, ...]:
        return self.type, k.i32

    def identity(self) -> State:
        return k.const(1, self.type), k.const(0, k.i32)

    def start(self, item: Value, position: Size) -> State:
        x = k.cast(item, self.type)
        shift, bias = floats.digits(x) - 1, floats.bias(x)
        bits = k.bitcast(x, k.signed(self.type))
        exponent = (bits >> shift) & (2 * bias + 1)
        power = k.where((exponent == 0) | (exponent > 2 * bias), 0, exponent - bias)
        return k.bitcast(bits - (power << shift), self.type), k.cast(power, k.i32)

    def combine(self, a: State, b: State) -> State:
        fraction, power = self.start(a[0] * b[0], 0)
        return fraction, k.greatest(k.least(a[1] + b[1] + power, 2**29), -(2**29))

    @staticmethod
    def result(fraction: Value, power: Value) -> Value:
        bias = floats.bias(fraction)
        with k.exact():
            for _ in range(2):
                step = k.greatest(k.least(power, bias), 1 - bias)
                fraction *= floats.two_to(step, fraction)
                power -= step
        return fraction


def extreme_value(type_: k.Type, largest: bool) -> Value:
    if type_.is_float:
        return k.const(math.inf if largest else -math.inf, type_)
    if type_.kind == "int":
        return k.const((1 << (type_.bits - 1)) - largest, type_)
    return k.const(-largest, type_)


@dataclass(frozen=True)
class Extreme(Reducer):
    """The largest or the smallest. NaN wins."""

    largest: bool

    def identity(self) -> State:
        return (extreme_value(self.type, not self.largest),)

    def combine(self, a: State, b: State) -> State:
        return ((k.maximum if self.largest else k.minimum)(a[0], b[0]),)


@dataclass(frozen=True)
class ArgExtreme(Extreme):
    """The state is the value and its position. The first of equals wins, and so does the first NaN."""

    @property
    def state(self) -> tuple[k.Type, ...]:
        return (self.type, k.i64)

    def identity(self) -> State:
        return (*super().identity(), extreme_value(k.i64, True))

    def start(self, item: Value, position: Size) -> State:
        return k.cast(item, self.type), k.cast(position, k.i64)

    def combine(self, a: State, b: State) -> State:
        (x, i), (y, j) = a, b
        if self.type is k.boolean:
            x, y = k.cast(x, k.i32), k.cast(y, k.i32)
        better = (x > y if self.largest else x < y) | (k.isnan(x) & ~k.isnan(y))
        tied = (x == y) | (k.isnan(x) & k.isnan(y))
        return k.where(better | (tied & self.is_preferred(i, j)), a, b)

    def is_preferred(self, i: Value, j: Value) -> Value:
        return i < j


@dataclass(frozen=True)
class LatestExtreme(ArgExtreme):
    """The last of equals wins."""

    def identity(self) -> State:
        return super().identity()[0], k.const(-1, k.i64)

    def is_preferred(self, i: Value, j: Value) -> Value:
        return i > j


@dataclass(frozen=True)
class Bounds(Reducer):
    """The smallest and the largest."""

    @property
    def state(self) -> tuple[k.Type, ...]:
        return (self.type,) * 2

    def identity(self) -> State:
        return extreme_value(self.type, True), extreme_value(self.type, False)

    def start(self, item: Value, position: Size) -> State:
        return (k.cast(item, self.type),) * 2

    def combine(self, a: State, b: State) -> State:
        return k.minimum(a[0], b[0]), k.maximum(a[1], b[1])


@dataclass(frozen=True)
class Parity(Reducer):
    """The exclusive or of all items."""

    def combine(self, a: State, b: State) -> State:
        return (a[0] ^ b[0],)


def average(total: Value, count: Value) -> Value:
    """Exact where it can be, which the device's own division is not."""
    count = k.cast(count, total.type.real)
    if isinstance(total, k.Complex):
        return k.Complex(maths.divide(total.real, count), maths.divide(total.imag, count))
    return maths.divide(total, count)


def inner(a: Value, b: Value) -> Value:
    """The real part of a times the conjugate of b."""
    return a.real * b.real + a.imag * b.imag if isinstance(a, k.Complex) else a * b


@dataclass(frozen=True)
class Moments(Reducer):
    """The state is the count, the mean and the sum of squared deviations, merged by Chan's formula."""

    @property
    def state(self) -> tuple[k.Type, ...]:
        return self.type.real, self.type, self.type.real

    def start(self, item: Value, position: Size) -> State:
        x = k.cast(item, self.type)
        nothing = x - x  # or NaN: infinity has no variance
        return k.const(1, self.type.real), x, nothing.real + nothing.imag if self.type.is_complex else nothing

    def combine(self, a: State, b: State) -> State:
        count, gap = a[0] + b[0], b[1] - a[1]
        share = b[0] / k.greatest(count, 1.0)
        merged = count, a[1] + gap * share, a[2] + b[2] + inner(gap, gap * (a[0] * share))
        return k.where(b[0] == 0, a, k.where(a[0] == 0, b, merged))

    def combine_all(self, states: Sequence[State]) -> State:
        """Their mean, and then each one's distance from it: one division, where merging in pairs takes one for each."""
        if len(states) <= 2:
            return super().combine_all(states)
        counts, means, squares = zip(*states)
        count, gaps = sum(counts[1:], counts[0]), [k.where(n == 0, 0, x - means[0]) for n, x in zip(counts, means)]
        shift = sum(gap * n for gap, n in zip(gaps, counts)) * (1 / k.greatest(count, 1.0))
        spread = sum(own + inner(gap - shift, (gap - shift) * n) for gap, n, own in zip(gaps, counts, squares))
        return count, means[0] + shift, k.cast(spread, count.type)


@dataclass(frozen=True)
class LogSumExp(Reducer):
    """The state is the item with the largest real part, and the sum of exp(item - that one)."""

    @property
    def state(self) -> tuple[k.Type, ...]:
        return (self.type,) * 2

    def identity(self) -> State:
        return k.const(-math.inf, self.type), k.const(0, self.type)

    def start(self, item: Value, position: Size) -> State:
        return k.cast(item, self.type), k.const(1, self.type)

    def combine(self, a: State, b: State) -> State:
        x, y = k.cast(a[0], self.type.real), k.cast(b[0], self.type.real)
        swap = (x < y) | k.isnan(y)  # a NaN must be the one that is kept
        high, low = k.where(swap, b, a), k.where(swap, a, b)
        gap = k.where(high[0] == low[0], 0.0, low[0] - high[0])  # two infinities have no difference
        merged: State = high[0], high[1] + low[1] * maths.exp(gap)
        if self.type.is_complex:  # take the logarithm at each step, as the CPU does, to end on its branch
            merged = self.start(self.result(*merged), 0)
        return k.where(k.cast(low[0], self.type.real) == -math.inf, high, merged)

    @staticmethod
    def result(largest: Value, total: Value) -> Value:
        return largest + maths.log(total)


@dataclass(frozen=True)
class Abreast(Reducer):
    """Several reductions at once. An item has an item for each, and the state is theirs, one after another."""

    each: Reducer
    count: int

    @property
    def state(self) -> tuple[k.Type, ...]:
        return self.each.state * self.count

    def identity(self) -> State:
        return self.each.identity() * self.count

    def apart(self, state: State) -> list[State]:
        size = len(self.each.state)
        return [state[i : i + size] for i in range(0, len(state), size)]

    def start(self, item: Sequence[object], position: Size) -> State:
        return tuple(x for one in item for x in self.each.start(one, position))

    def combine(self, a: State, b: State) -> State:
        return self.combine_all([a, b])

    def combine_all(self, states: Sequence[State]) -> State:
        return tuple(x for some in zip(*map(self.apart, states)) for x in self.each.combine_all(some))


@dataclass(frozen=True)
class LastRun(Reducer):
    """Items are a key and a value, and `values` combines those with the largest key. `type` is the keys', from 0 up.

    A scan over keys in order thus starts afresh with each key.
    """

    values: Reducer

    @property
    def state(self) -> tuple[k.Type, ...]:
        return (self.type, *self.values.state)

    def identity(self) -> State:
        return (k.const(0, self.type), *self.values.identity())

    def start(self, item: Values, position: Size) -> State:
        return (k.cast(item[0], self.type), *self.values.start(item[1], position))

    def combine(self, a: State, b: State) -> State:
        return k.where(a[0] == b[0], (a[0], *self.values.combine(a[1:], b[1:])), k.where(a[0] > b[0], a, b))
