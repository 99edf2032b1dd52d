"""Index arithmetic that many kernels share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.plans.view import View


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def power_of_two(n: int) -> int:
    """The smallest that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def divisors(shape: Sequence[int]) -> tuple[k.Divisor, ...]:
    """What `unravel` needs, as a kernel's argument."""
    return tuple(k.Divisor(size) for size in shape[1:])


def unravel(index: Any, sizes: Sequence[Any]) -> list[Any]:
    """The coordinates of a flat index, given the sizes of all axes but the first."""
    coordinates = []
    for size in reversed(sizes):
        index, within = divmod(index, size)
        coordinates.append(within)
    return [index, *reversed(coordinates)]


def dot(coordinates: Sequence[Any], strides: Sequence[Any]) -> Any:
    return sum(coordinate * stride for coordinate, stride in zip(coordinates, strides))


def known(stride: int) -> int:
    """Makes a stride of 0 or 1 part of the kernel's identity, which saves its multiplication."""
    return k.Const(stride) if stride in (0, 1) else stride


class Strided(NamedTuple):
    """A view as a kernel's argument, read and written by coordinates."""

    buffer: Any
    strides: tuple[Any, ...]

    @classmethod
    def of(cls, view: View) -> Strided:
        return cls(view, tuple(int(stride) for stride in view.strides))

    def offset(self, coordinates: Sequence[Any]) -> Any:
        return dot(coordinates, self.strides)

    def get(self, coordinates: Sequence[Any], mask: Any = True, other: Any = None) -> Any:
        return self.buffer.get(self.offset(coordinates), mask, other)

    def put(self, coordinates: Sequence[Any], value: Any) -> None:
        self.buffer[self.offset(coordinates)] = value


class Run(NamedTuple):
    """A view that is read or written in runs along its last axis, with vector accesses where its layout allows."""

    buffer: Any
    strides: tuple[Any, ...]
    vector: bool

    @classmethod
    def of(cls, view: View, width: int) -> Run:
        vector = width > 1 and view.width(-1, width) * view.element.size >= min(16, width * view.element.size)
        *outer, inner = view.strides
        return cls(view, (*outer, known(inner)), vector)

    def read(self, offset: Any, width: int, mask: Any = True) -> list[Any]:
        step = self.strides[-1]
        if self.vector:
            return list(self.buffer.load(offset, width, mask))
        if isinstance(step, int) and step == 0:
            return [self.buffer.get(offset, mask)] * width
        return [self.buffer.get(offset + i * step, mask) for i in range(width)]

    def write(self, offset: Any, values: Sequence[Any]) -> None:
        if self.vector:
            self.buffer.store(offset, values)
            return
        for i, value in enumerate(values):
            self.buffer[offset + i * self.strides[-1]] = value

    def load(self, coordinates: Sequence[Any], width: int, mask: Any = True) -> list[Any]:
        return self.read(dot(coordinates, self.strides), width, mask)

    def store(self, coordinates: Sequence[Any], values: Sequence[Any]) -> None:
        self.write(dot(coordinates, self.strides), values)
