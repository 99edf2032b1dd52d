"""Where a product's operands and results are, and how a workgroup fetches a tile of one."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Divisors, divisors, dot, known, unravel
from torch_keel.kernels.general.functions import Function
from torch_keel.lang import Buffer, Condition, Size, Sizes, Value, Values
from torch_keel.plans.view import View, merged


class Tiled(Protocol):
    """What it takes to share out a tile."""

    @property
    def along_depth(self) -> bool: ...  # the direction in which its elements are neighbours
    @property
    def width(self) -> int: ...  # how many of them one access may take
    def at_outer(self, batch: Value, outer: Value, /) -> Any: ...


class Operand(Tiled, Protocol):
    """Anything that can say where its element (outer, depth) is.

    `at_outer` and `at_depth` each do the index work that depends on one coordinate, so that it is done once, and give
    whatever `locate` needs. That joins the two into an offset and a mask.
    """

    @property
    def buffer(self) -> Buffer: ...
    def at_depth(self, depth: Value) -> object: ...
    def locate(self, outer: Any, depth: Any) -> tuple[Size, Condition]: ...


class Axes(NamedTuple):
    """Some axes of a view, walked as one."""

    sizes: Divisors
    strides: Sizes

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int]) -> Axes:
        sizes, (steps,) = merged(shape, strides)
        return cls(divisors(sizes), (k.Const(0),) if sizes == (1,) else (*steps[:-1], known(steps[-1])))

    def offset(self, index: Value) -> Size:
        return dot(unravel(index, self.sizes), self.strides)


class Matrix(NamedTuple):
    """A view as an operand: its axes are grouped into the batch, the outer axis and the depth."""

    buffer: Buffer
    batch: Axes
    outer: Axes
    depth: Axes
    along_depth: bool
    width: int

    @classmethod
    def of(cls, view: View, batch: int, outer: int, along_depth: bool | None = None) -> Matrix:
        """The first `batch` axes are the batch, the next `outer` are walked as one, and the rest are the depth."""
        parts = [slice(0, batch), slice(batch, batch + outer), slice(batch + outer, None)]
        groups = [merged(view.shape[part], view.strides[part]) for part in parts]
        steps = [strides[0][-1] if sizes != (1,) and strides[0][-1] else math.inf for sizes, strides in groups]
        along_depth = steps[2] <= steps[1] if along_depth is None else along_depth
        groups.append(groups.pop(2 if along_depth else 1))
        joined = view.restride(sum((sizes for sizes, _ in groups), ()), sum((each[0] for _, each in groups), ()))
        width = joined.width(-1, 8, least=4) if joined.shape[-1] > 1 else 1
        axes = [Axes.of(view.shape[part], view.strides[part]) for part in parts]
        return cls(k.passed(view), axes[0], axes[1], axes[2], along_depth, k.Const(width))

    def at_outer(self, batch: Value, outer: Value) -> Size:
        return self.batch.offset(batch) + self.outer.offset(outer)

    def at_depth(self, depth: Value) -> Size:
        return self.depth.offset(depth)

    def locate(self, outer: Size, depth: Size) -> tuple[Size, Condition]:
        return outer + depth, True


class Result(NamedTuple):
    """Matrices whose outer axis is the product's rows, and whose depth is its columns."""

    outputs: Sequence[Matrix]
    extras: Sequence[object]  # such matrices, or other kernel arguments
    finish: Function | None

    def put(self, batch: Value, row: Value, column: Value, sums: Values, rows: Size, columns: Size) -> None:
        """Finishes and stores a run of sums along a row, as far as it lies inside the result."""
        width = math.gcd(len(sums), *(output.width for output in self.outputs))

        def read(x: object, first: Value) -> Sequence[object]:
            if not isinstance(x, Matrix):
                return [x] * width
            start = x.at_outer(batch, row)
            if x.width >= width:
                return x.buffer.load(start + x.at_depth(first), width)
            if all(isinstance(stride, int) and not stride for stride in x.depth.strides):
                return [x.buffer.get(start)] * width
            return [x.buffer.get(start + x.at_depth(first + i)) for i in range(width)]

        for skip in range(0, len(sums), width):
            first = column + skip
            with k.when((row < rows) & (first < columns)):
                items = zip(sums[skip : skip + width], *(read(x, first) for x in self.extras))
                results = [self.finish(*item) if self.finish else item[0] for item in items]
                for i, output in enumerate(self.outputs):
                    values = [result[i] if isinstance(result, tuple) else result for result in results]
                    output.buffer.store(output.at_outer(batch, row) + output.at_depth(first), values)


class Fetcher(abc.ABC):
    """Shares out a tile among a workgroup in runs of `run` elements, neighbouring runs on neighbouring lanes."""

    def __init__(self, operand: Tiled, batch: Value, first: Value, count: Size, tile: Sequence[int], run: int) -> None:
        self._run, self._width = run, min(run, operand.width)
        slow, fast = tile if operand.along_depth else tile[::-1]
        lanes = min(fast // run, 32, k.group_size())
        lines, me = k.group_size() // lanes, k.local_id()
        self.active = True if lines <= slow else me // lanes < slow
        along = [(me % lanes + i) * run for i in range(0, fast // run, lanes)]
        across = [(me // lanes + i) % slow if lines > slow else me // lanes + i for i in range(0, slow, lines)]
        # Each run's first element in the tile, as (outer, depth).
        self.places = [(a, b) if operand.along_depth else (b, a) for a in across for b in along]
        self._steps = [(0, i) if operand.along_depth else (i, 0) for i in range(0, run, self._width)]
        # Rows past the end repeat the last ones: their sums are never stored, and no mask is needed.
        last = count - (1 if operand.along_depth else self._width)
        self._outers = [
            [operand.at_outer(batch, k.least(first + outer + skip, last)) for skip, _ in self._steps]
            for outer, _ in self.places
        ]

    def fetch(self, first: Value, end: Value | None) -> list[list[Value]]:
        """Each run's bits, undecoded so that nothing waits for them. Zero from depth `end`, unless that is None."""
        return [
            [x for (_, skip), outer in zip(self._steps, outers) for x in self._load(outer, first + depth + skip, end)]
            for (_, depth), outers in zip(self.places, self._outers)
        ]

    @abc.abstractmethod
    def _load(self, outer: Any, at: Value, end: Value | None) -> list[Value]: ...

    @abc.abstractmethod
    def values(self, fetched: Values) -> list[Value]:
        """A run's numbers."""

    @abc.abstractmethod
    def pairs(self, fetched: Values) -> list[Value]:
        """A run's halves, two in each word."""


class Loader(Fetcher):
    """The fetcher of an operand whose elements are in memory as they are."""

    def __init__(
        self, operand: Operand, batch: Value, first: Value, count: Size, tile: Sequence[int], run: int
    ) -> None:
        super().__init__(operand, batch, first, count, tile, run)
        self._operand = operand

    def _load(self, outer: object, at: Value, end: Value | None) -> list[Value]:
        offset, mask = self._operand.locate(outer, self._operand.at_depth(at))
        return self._operand.buffer.load_words(offset, self._width, mask if end is None else (at < end) & mask)

    def values(self, fetched: Values) -> list[Value]:
        return k.decode(fetched, self._operand.buffer.element, self._run)

    def pairs(self, fetched: Values) -> list[Value]:
        return [a | b << 16 for a, b in zip(fetched[::2], fetched[1::2])] if self._width == 1 else list(fetched)
