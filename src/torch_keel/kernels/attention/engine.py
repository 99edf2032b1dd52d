"""What the kernels ask of an engine, which decides where tiles are held and who multiplies them.

A workgroup owns some rows, and streams the other side's rows past them, a tile at a time. Those are the columns of its
scores. Each invocation sees the scores of its `rows` and `columns`, as lists.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from torch_keel import lang as k
from torch_keel.kernels.attention.operands import Rows
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.lang import Numbers, Size, Sizes, State, Value, Values

Table = Sequence[Values]
Owned = TypeVar("Owned")
Streamed = TypeVar("Streamed")


class Tile(NamedTuple):
    """A way to run a kernel: its engine, and how many rows a workgroup owns and streams at once."""

    engine: type[Engine]
    size: int  # of the workgroup
    rows: int
    columns: int
    lanes: int = 1  # invocations that share a row's features
    depth: int = 0  # features that pass through shared memory at once, in registers
    ahead: bool = False  # whether the next tile is fetched meanwhile, on tensor cores


class Job(NamedTuple):
    """The sizes that decide what a kernel needs."""

    element: k.Element
    features: tuple[int, int]  # of the two streamed operands
    owned: tuple[int, ...]  # of the operands that it holds rows of
    summed: tuple[int, ...]  # of its results


def padded(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


class Engine(ABC, Generic[Owned, Streamed]):
    """`Owned` and `Streamed` are how it holds each side's rows. Kernels only hand those back to it."""

    rows: Sizes  # this invocation's, within the tile
    columns: Values
    run = 1  # its columns come in aligned runs of this many
    seat: Value  # its number among the invocations that have the same rows and other columns
    seats: int
    seat_stride = 1

    def __init__(self, tile: Tile, job: Job) -> None:
        self.tile, self.job = tile, job

    @staticmethod
    @abstractmethod
    def needs(tile: Tile, job: Job, target: k.Target) -> tuple[int, int, int]:
        """Bytes of shared memory, about how many registers, and loop iterations for each streamed tile."""

    @abstractmethod
    def own(self, source: Rows, first: Value) -> Owned:
        """Takes hold of the workgroup's rows."""

    def begin(self, sources: Sequence[Rows], first: Value) -> None:
        """Comes before the loop, with what its first `stream` will be given."""

    @abstractmethod
    def stream(self, sources: Sequence[Rows], first: Value, then: Value, end: Size) -> Sequence[Streamed]:
        """Takes hold of a tile of each source. The next will start at `then`, unless that is `end` or more."""

    @abstractmethod
    def products(self, owned: Owned, streamed: Streamed) -> Table:
        """The dot products of this invocation's rows and columns."""

    @abstractmethod
    def zeros(self, features: int) -> k.Var[Table]:
        """A sum for each feature of each row."""

    @abstractmethod
    def accumulate(self, sums: k.Var[Table], weights: Table, streamed: Streamed, factors: Values | None = None) -> None:
        """sums = sums * factors + weights @ streamed, with a factor for each of this invocation's rows."""

    @abstractmethod
    def store(self, sums: k.Var[Table], factors: Numbers, target: Rows, first: Value) -> None:
        """Writes sums * factors from row `first` on."""

    def across(self, values: Values, combine: Callable[[Value, Value], Value]) -> State:
        """Combines a value for each row among all seats."""
        return k.group_reduce(values, lambda a, b: map(combine, a, b), self.seats, self.seat_stride)
