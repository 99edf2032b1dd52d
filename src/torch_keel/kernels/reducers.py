"""Reductions as algebra: a state for each item, a way to combine states, and a result from the last one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch_keel import lang as k

State = tuple[Any, ...]


@dataclass(frozen=True)
class Reducer:
    """`type` is what items are converted to. `combine` must not care about the order of its operands."""

    type: k.Type

    @property
    def state(self) -> tuple[k.Type, ...]:
        return (self.type,)

    def identity(self) -> State:
        return tuple(k.const(0, type_) for type_ in self.state)

    def start(self, item: Any, position: Any) -> State:
        return (k.cast(item, self.type),)

    def combine(self, a: State, b: State) -> State:
        raise NotImplementedError


@dataclass(frozen=True)
class Sum(Reducer):
    """Of each of `count` values at once, when an item is a tuple."""

    count: int = 1

    @property
    def state(self) -> tuple[k.Type, ...]:
        return (self.type,) * self.count

    def start(self, item: Any, position: Any) -> State:
        return tuple(k.cast(x, self.type) for x in (item if isinstance(item, tuple) else (item,)))

    def combine(self, a: State, b: State) -> State:
        return tuple(x | y if self.type is k.boolean else x + y for x, y in zip(a, b))


@dataclass(frozen=True)
class Product(Reducer):
    def identity(self) -> State:
        return (k.const(1, self.type),)

    def combine(self, a: State, b: State) -> State:
        return (a[0] & b[0] if self.type is k.boolean else a[0] * b[0],)


def extreme_value(type_: k.Type, largest: bool) -> Any:
    if type_.is_float:
        return k.const(math.inf if largest else -math.inf, type_)
    if type_.kind == "int":
        return k.const((1 << type_.bits - 1) - largest, type_)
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

    def start(self, item: Any, position: Any) -> State:
        return k.cast(item, self.type), k.cast(position, k.i64)

    def combine(self, a: State, b: State) -> State:
        (x, i), (y, j) = a, b
        better = (x > y if self.largest else x < y) | k.isnan(x) & ~k.isnan(y)
        tied = (x == y) | k.isnan(x) & k.isnan(y)
        return tuple(k.where(better | tied & (i < j), a, b))


@dataclass(frozen=True)
class Moments(Reducer):
    """The state is the count, the mean and the sum of squared deviations, merged by Chan's formula."""

    @property
    def state(self) -> tuple[k.Type, ...]:
        return (self.type,) * 3

    def start(self, item: Any, position: Any) -> State:
        x = k.cast(item, self.type)
        return k.const(1, self.type), x, x - x  # infinity has no variance

    def combine(self, a: State, b: State) -> State:
        count, gap = a[0] + b[0], b[1] - a[1]
        share = b[0] / k.greatest(count, 1.0)
        merged = count, a[1] + gap * share, a[2] + b[2] + gap * (gap * (a[0] * share))
        return tuple(k.where(b[0] == 0, a, k.where(a[0] == 0, b, merged)))
