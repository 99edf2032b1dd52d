"""Which input a tap of a sliding window sees, and which windows see an input."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Whole, unravel
from torch_keel.lang import Condition, Size, Sizes, Value, Values
from torch_keel.plans.view import Shape

_FAR = 2**30  # the most that a plain index may be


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

    def bounds(self, sizes: Shape) -> Shape:
        """Sizes for a kernel to test positions against. If those need 64 bits, one more number makes it wide."""
        far = max(map(abs, (*self.stride, *self.padding, *self.reach(self.taps))))
        return (*sizes, far) if far > _FAR else sizes

    def trimmed(self, inputs: Shape, outputs: Shape) -> Window:
        """Without the first and last taps that see only padding, whichever the output."""
        taps, padding = [], []
        for size, count, length, stride, pad, gap in zip(inputs, outputs, *astuple(self)):
            first = max(pad - (count - 1) * stride, 0) // gap
            taps.append(max(min(length, (size - 1 + pad) // gap + 1) - first, 1))
            padding.append(pad - first * gap)
        return Window(tuple(taps), self.stride, tuple(padding), self.dilation)

    def tiles(self, inputs: Sequence[int], outputs: Sequence[int]) -> bool:
        """Whether it has several taps, and each input is seen exactly once."""
        is_plain = self.size > 1 and self.taps == self.stride and not any(self.padding) and set(self.dilation) == {1}
        return is_plain and all(a == b * taps for a, b, taps in zip(inputs, outputs, self.taps))

    def stays_inside(self, inputs: Sequence[int], outputs: Sequence[int]) -> bool:
        ends = zip(self.corner([size - 1 for size in outputs]), self.reach([t - 1 for t in self.taps]), inputs)
        return max(self.padding) <= 0 <= min(self.dilation) and all(a + b < size for a, b, size in ends)


class Cover(NamedTuple):
    """Finds the windows that see an input, so that a gradient can gather. It is a kernel's argument.

    Each axis is searched in whichever way is shortest: back through the windows that start "near" the input, through
    "all" windows, or through the "taps". So neither a long window nor a wide dilation makes the search long.
    """

    window: Window
    ways: Sequence[str]
    counts: Sequence[int]  # of each axis's candidates
    outputs: Sizes

    @classmethod
    def of(cls, window: Window, outputs: Shape) -> Cover:
        ways, counts = [], []
        for count, taps, stride, _, gap in zip(outputs, *astuple(window)):
            lengths = {"near": (taps - 1) * gap // stride + 1, "all": count, "taps": taps}
            ways.append(min(lengths, key=lengths.__getitem__))
            counts.append(max(lengths[ways[-1]], 1))
        return cls(window, k.Static(ways), k.Static(counts), window.bounds(outputs))

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    def candidate(self, at: Values, number: Size) -> tuple[Sizes, Condition]:
        """One of `size` different windows, among which are all that see the input; and whether it exists."""
        found, window = [], self.window
        exists: Condition = True
        for axis, (position, step) in enumerate(zip(at, unravel(number, self.counts[1:]))):
            place, stride = position + window.padding[axis], window.stride[axis]
            if self.ways[axis] == "taps":
                start = place - step * window.dilation[axis]
                exists &= (start >= 0) & (start % stride == 0)
                output: Size = start // stride
            else:
                output = place // stride - step if self.ways[axis] == "near" else step
            found.append(output)
            exists = within(output, self.outputs[axis]) & exists
        return found, exists

    def tap(self, at: Values, output: Sizes) -> tuple[Values, Condition]:
        """The tap with which a window sees the input, and whether it has one."""
        window = self.window
        distances = [
            position - start for position, start in zip(at, window.corner([k.cast(p, k.index_type()) for p in output]))
        ]
        sees = all_within(distances, window.reach(window.taps))
        for distance, gap in zip(distances, window.dilation):
            sees &= gap == 1 or distance % gap == 0
        return [distance // gap for distance, gap in zip(distances, window.dilation)], sees
