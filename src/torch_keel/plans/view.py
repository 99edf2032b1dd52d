"""A strided view of one of a plan's operands. It holds no data, only a place and a layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch_keel.lang.arguments import Region
from torch_keel.lang.symbols import widest
from torch_keel.lang.types import Element, int32

Shape = tuple[int, ...]


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps. `order` lists the axes from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def merged(shape: Sequence[int], *strides: Sequence[int]) -> tuple[Shape, list[Shape]]:
    """Drops axes of size 1, and joins neighbours that every operand walks as one. At least one axis is left."""
    sizes: list[int] = []
    kept: list[list[int]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(mine[-1] == size * each[axis] for mine, each in zip(kept, strides, strict=True)):
            size *= sizes.pop()
            for mine in kept:
                mine.pop()
        sizes.append(size)
        for mine, each in zip(kept, strides, strict=True):
            mine.append(each[axis])
    return tuple(sizes) or (1,), [tuple(mine) or (1,) for mine in kept]


class View(Region):
    """Strides count elements and are never negative. In a kernel a View is a Buffer, from its first element."""

    __slots__ = ("element", "misalignment", "offset", "shape", "slot", "strides")

    def __init__(
        self,
        slot: int,
        element: Element,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int = 0,
        misalignment: int = 0,
    ) -> None:
        self.slot, self.element, self.shape, self.strides = slot, element, tuple(shape), tuple(strides)
        self.offset = offset  # bytes from the operand's first element
        self.misalignment = misalignment  # of the operand's first element, in bytes past a multiple of 16

    def __repr__(self) -> str:
        return f"View({self.element}, {self.shape}, {self.strides})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.element.size

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost in memory."""
        return sorted(range(self.ndim), key=lambda axis: (self.strides[axis], self.shape[axis]), reverse=True)

    @property
    def is_contiguous(self) -> bool:
        return 0 in self.shape or merged(self.shape, self.strides)[1] == [(1,)]

    @property
    def is_dense(self) -> bool:
        """Contiguous in some order of its axes."""
        return self.permute(self.order).is_contiguous

    def width(self, axis: int = -1, most: int = 16, least: int = 2) -> int:
        """How many neighbours along an axis one access can take, at each multiple of that number."""
        count = min(most, 16 // self.element.size)
        axis %= max(self.ndim, 1)
        if not self.ndim or self.strides[axis] != 1:
            return 1
        others = [stride for i, stride in enumerate(self.strides) if i != axis and self.shape[i] > 1]
        start, odd = divmod(self.misalignment + self.offset, self.element.size)
        return 1 if odd else widest(count, start, self.shape[axis], *others, least=least)

    def has_width(self, width: int, axis: int = -1) -> bool:
        return self.width(axis, width, least=width) == width

    def restride(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> View:
        """Another layout, which starts `skip` elements on."""
        offset = self.offset + skip * self.element.size
        return View(self.slot, self.element, shape, strides, offset, self.misalignment)

    def permute(self, axes: Sequence[int]) -> View:
        return self.restride([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def transpose(self, a: int = -2, b: int = -1) -> View:
        axes = list(range(self.ndim))
        axes[a], axes[b] = axes[b], axes[a]
        return self.permute(axes)

    def movedim(self, source: int, target: int) -> View:
        axes = list(range(self.ndim))
        axes.insert(target % self.ndim, axes.pop(source))
        return self.permute(axes)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = length
        strides[axis] *= step
        return self.restride(shape, strides, start * self.strides[axis])

    def select(self, axis: int, index: int) -> View:
        shape, strides = list(self.shape), list(self.strides)
        del shape[axis]
        return self.restride(shape, strides, index * strides.pop(axis))

    def unsqueeze(self, axis: int) -> View:
        axis %= self.ndim + 1
        return self.split(axis, (1,), 0)

    def unflatten(self, axis: int, sizes: Sequence[int]) -> View:
        return self.split(axis % self.ndim, sizes, 1)

    def split(self, axis: int, sizes: Sequence[int], replaced: int) -> View:
        step = self.strides[axis] if replaced else 1
        inner = [step * stride for stride in dense_strides(sizes)]
        shape = (*self.shape[:axis], *sizes, *self.shape[axis + replaced :])
        return self.restride(shape, (*self.strides[:axis], *inner, *self.strides[axis + replaced :]))

    def expand(self, shape: Sequence[int]) -> View:
        """Broadcasts. The shapes must agree."""
        new = len(shape) - self.ndim
        kept = [stride * (size == to) for size, stride, to in zip(self.shape, self.strides, shape[new:], strict=True)]
        return self.restride(shape, [0] * new + kept)

    def reshape(self, shape: Sequence[int]) -> View | None:
        """The same elements in another shape, or None if that takes a copy."""
        if self.numel <= 1:
            return self.restride(shape, dense_strides(shape))
        sizes, (steps,) = merged(self.shape, self.strides)
        runs, strides = list(zip(sizes, steps, strict=True)), []
        left, step = runs.pop()
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, step = runs.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self.restride(shape, strides[::-1])

    def view(self, *shape: int) -> View:
        """`reshape`, where it is known to need no copy."""
        result = self.reshape(shape)
        assert result is not None, f"{self} cannot be viewed as {shape}"
        return result

    def as_element(self, element: Element) -> View:
        """The same bytes as another element. A smaller one adds a last axis."""
        ratio = self.element.size // element.size
        shape, strides = self.shape, tuple(stride * ratio for stride in self.strides)
        if ratio > 1:
            shape, strides = (*shape, ratio), (*strides, 1)
        return View(self.slot, element, shape, strides, self.offset, self.misalignment)


def positions(shape: Sequence[int], strides: Sequence[int] | None = None) -> View:
    """A view with no memory, whose elements are their own offsets, as indices. Kernels read it like any other."""
    return View(-1, int32, shape, dense_strides(shape) if strides is None else strides)
