"""Which input a tap of a sliding window sees."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Whole, unravel
from torch_keel.lang import Condition, Size, Sizes, Value, Values


def within(position: Size, size: Size) -> Value:
    """0 <= position < size, in one comparison."""
    type_ = k.unsigned(k.index_type())
    return k.cast(position, type_) < k.cast(size, type_)


def all_within(at: Iterable[Size], sizes: Sizes) -> Condition:
    inside: Condition = True
    for position, size in zip(at, sizes):
        inside = within(position, size) & inside
    return inside


@dataclass(frozen=True)
class Window:
    """Tap t of output p sees input p * stride + t * dilation - padding. It is part of a kernel's identity."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.taps)

    def corner(self, output: Sequence[Whole]) -> list[Whole]:
        return [p * stride - padding for p, stride, padding in zip(output, self.stride, self.padding)]

    def tap(self, number: Size) -> Sizes:
        return unravel(number, self.taps[1:])

    def reach(self, tap: Sequence[Whole]) -> list[Whole]:
        return [t * dilation for t, dilation in zip(tap, self.dilation)]

    def seen(self, output: Values, tap: Sizes, sizes: Sizes) -> tuple[list[Value], Condition]:
        """The input's coordinates, and whether they lie inside it."""
        return self.moved(self.corner(output), self.reach(tap), sizes)

    @staticmethod
    def moved(corner: Values, reach: Sizes, sizes: Sizes) -> tuple[list[Value], Condition]:
        at = [a + b for a, b in zip(corner, reach)]
        return at, all_within(at, sizes)

    def tiles(self, inputs: Sequence[int], outputs: Sequence[int]) -> bool:
        """Whether it has several taps, and each input is seen exactly once."""
        is_plain = self.size > 1 and self.taps == self.stride and not any(self.padding) and set(self.dilation) == {1}
        return is_plain and all(a == b * taps for a, b, taps in zip(inputs, outputs, self.taps))

    def stays_inside(self, inputs: Sequence[int], outputs: Sequence[int]) -> bool:
        ends = zip(self.corner([size - 1 for size in outputs]), self.reach([t - 1 for t in self.taps]), inputs)
        return max(self.padding) <= 0 <= min(self.dilation) and all(a + b < size for a, b, size in ends)
