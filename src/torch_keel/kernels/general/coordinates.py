"""Index arithmetic that many kernels share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, overload

from torch_keel import lang as k
from torch_keel.lang import Buffer, Condition, Divider, Number, Numbers, QuickDivisor, Size, Sizes, Value
from torch_keel.plans.view import View

Divisors = Sequence[QuickDivisor]
Whole = TypeVar("Whole", int, Value, Size)  # for arithmetic that serves planners and kernels alike


def ceil_div(a: Whole, b: int) -> Whole:
    return (a + (b - 1)) // b


def pieces(length: int, step: int) -> list[tuple[int, int]]:
    """The start and the length of each piece. Unlike a `range`, it ties a plan to their number and not to the sizes."""
    count = ceil_div(length, step)
    return [(i * step, step if i < count - 1 else length - i * step) for i in range(count)]


def power_of_two(n: int) -> int:
    """The smallest that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def divisors(shape: Sequence[int]) -> Divisors:
    """What `unravel` needs, as a kernel's argument."""
    return tuple(k.passed(k.Divisor(size)) for size in shape[1:])


@overload
def unravel(index: Value, sizes: Sequence[Divider]) -> list[Value]: ...
@overload
def unravel(index: int, sizes: Sequence[Divider]) -> list[Size]: ...
def unravel(index: Size, sizes: Sequence[Any]) -> Sizes:
    """The coordinates of a flat index, given the sizes of all axes but the first."""
    coordinates = []
    for size in reversed(sizes):
        index, within = divmod(index, size)
        coordinates.append(within)
    return [index, *reversed(coordinates)]


def dot(coordinates: Sizes, strides: Sizes) -> Size:
    return sum(coordinate * stride for coordinate, stride in zip(coordinates, strides))


def known(stride: int) -> int:
    """Makes a stride of 0 or 1 part of the kernel's identity, which saves its multiplication."""
    return k.Const(stride) if stride in (0, 1) else stride


class Strided(NamedTuple):
    """A view as a kernel's argument, read and written by coordinates."""

    buffer: Buffer
    strides: Sizes

    @classmethod
    def of(cls, view: View) -> Strided:
        return cls(k.passed(view), tuple(stride + 0 for stride in view.strides))  # a sum is no Const

    def offset(self, coordinates: Sizes) -> Size:
        return dot(coordinates, self.strides)

    def get(self, coordinates: Sizes, mask: Condition = True, other: Number | None = None) -> Value:
        return self.buffer.get(self.offset(coordinates), mask, other)

    def put(self, coordinates: Sizes, value: Number) -> None:
        self.buffer[self.offset(coordinates)] = value


class Run(NamedTuple):
    """A view that is read or written in runs along its last axis, with vector accesses where its layout allows."""

    buffer: Buffer
    strides: Sizes
    vector: bool

    @classmethod
    def of(cls, view: View, width: int) -> Run:
        vector = width > 1 and view.has_width(min(width, 16 // view.element.size))
        *outer, inner = view.strides
        return cls(k.passed(view), (*outer, known(inner)), vector)

    def read(self, offset: Size, width: int, mask: Condition = True) -> list[Value]:
        step = self.strides[-1]
        if self.vector:
            return list(self.buffer.load(offset, width, mask))
        if isinstance(step, int) and step == 0:
            return [self.buffer.get(offset, mask)] * width
        return [self.buffer.get(offset + i * step, mask) for i in range(width)]

    def write(self, offset: Size, values: Numbers) -> None:
        if self.vector:
            self.buffer.store(offset, values)
            return
        for i, value in enumerate(values):
            self.buffer[offset + i * self.strides[-1]] = value

    def load(self, coordinates: Sizes, width: int, mask: Condition = True) -> list[Value]:
        return self.read(dot(coordinates, self.strides), width, mask)

    def store(self, coordinates: Sizes, values: Numbers) -> None:
        self.write(dot(coordinates, self.strides), values)
