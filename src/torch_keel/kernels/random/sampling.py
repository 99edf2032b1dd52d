"""Elementwise kernels whose function draws random numbers, which depend on the key and the element's place alone."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from torch_keel import lang as k
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.general.functions import Function, Results
from torch_keel.kernels.random import philox
from torch_keel.lang import Size, Value, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, positions


class Draws:
    """One element's random numbers. Four neighbours each take a word of the same blocks."""

    def __init__(self, key: Value, quartet: Value, place: Value, stream: Size = 0) -> None:
        self._key, self._quartet, self._place, self._stream = key, quartet, place, stream
        self._drawn = 0

    def attempt(self, number: Value) -> Draws:
        """Fresh numbers, for one pass of a loop."""
        return Draws(self._key, self._quartet, self._place, number + 1)

    def bits(self, count: int = 32) -> Value:
        if count == 64:
            return (k.cast(self.bits(), k.u64) << 32) | k.cast(self.bits(), k.u64)
        self._drawn += 1
        return philox.pick(philox.block(self._key, self._quartet, self._drawn - 1, self._stream), self._place)

    def below(self, count: Value) -> Value:
        """A u64 below a count, in which 0 stands for 2**64: the upper half of its product with 64 random bits."""
        high, low, mask = k.cast(self.bits(), k.u64), k.cast(self.bits(), k.u64), 0xFFFFFFFF
        middle = high * (count & mask) + ((low * (count & mask)) >> 32)
        carry = (low * (count >> 32) + (middle & mask)) >> 32
        return k.where(count == 0, (high << 32) | low, high * (count >> 32) + (middle >> 32) + carry)

    def uniform(self, type_: k.Type) -> Value:
        """Never 0 or 1, and finer near 0, where logarithms and small probabilities need it."""
        below_one = 1 - 2.0 ** (-24 if type_ is k.f32 else -53)
        return k.least((k.cast(self.bits(type_.bits), type_) + 0.5) * 2.0**-type_.bits, below_one)

    def normal(self, type_: k.Type) -> Value:
        """Box and Muller's method, which makes two from two: a pair of neighbours shares its work."""
        first, second = (copy.copy(self) for _ in range(2))
        first._place, second._place = self._place & 2, (self._place & 2) | 1
        radius = k.native("sqrt", -2 * maths.log(first.uniform(type_)))
        sine, cosine = maths.sincospi(2 * second.uniform(type_))
        self._drawn = first._drawn
        return radius * k.where((self._place & 1) == 1, sine, cosine)


@dataclass(frozen=True)
class _Drawing:
    """Gives a function its element's `Draws`. Equal for equal functions, so that their kernel is traced once."""

    function: Function

    def __call__(self, key: Value, index: Value, *inputs: object) -> Results:
        return self.function(Draws(key, index >> 2, index & 3), *inputs)


def sample(
    plan: Plan,
    function: Function,
    key: int | k.Late,
    outputs: Sequence[View],
    inputs: Sequence[object],
    cost: float = 50,
) -> None:
    """`elementwise`, for `function(draws, *inputs)`. The key is a number of 64 bits, or a late one."""
    elementwise(
        plan, _Drawing(function), outputs, [k.Scalar(key, k.u64), positions(outputs[0].shape), *inputs], cost + 40
    )
