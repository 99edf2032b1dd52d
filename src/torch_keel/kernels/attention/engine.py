"""What the kernels ask of an engine, which decides where tiles are held and who multiplies them.

A workgroup owns some rows, and streams the other side's rows past them, a tile at a time. Those are the columns of its
scores. Each invocation sees the scores of its `rows` and `columns`, as lists.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.attention.operands import Rows
from torch_keel.kernels.general.coordinates import ceil_div

Table = Sequence[Sequence[Any]]


class Tile(NamedTuple):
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
    return int(ceil_div(count, multiple) * multiple)


class Engine(ABC):
    rows: list[Any]  # this invocation's, within the tile
    columns: list[Any]
    run = 1  # its columns come in aligned runs of this many
    seat: Any  # its number among the invocations that have the same rows and other columns
    seats: int
    seat_stride = 1

    def __init__(self, tile: Tile, job: Job) -> None:
        self.tile, self.job = tile, job

    @staticmethod
    @abstractmethod
    def needs(tile: Tile, job: Job, target: k.Target) -> tuple[int, int, int]:
        """Bytes of shared memory, about how many registers, and loop iterations for each streamed tile."""

    @abstractmethod
    def own(self, source: Rows, first: Any) -> Any:
        """Takes hold of the workgroup's rows."""

    def begin(self, sources: Sequence[Rows], first: Any) -> None:  # noqa: B027
        """Comes before the loop, with what its first `stream` will be given."""

    @abstractmethod
    def stream(self, sources: Sequence[Rows], first: Any, end: Any) -> Sequence[Any]:
        """Takes hold of the next tile of each source."""

    @abstractmethod
    def products(self, owned: Any, streamed: Any) -> Table:
        """The dot products of this invocation's rows and columns."""

    @abstractmethod
    def zeros(self, features: int) -> k.Var:
        """A sum for each feature of each row."""

    @abstractmethod
    def accumulate(self, sums: k.Var, weights: Table, streamed: Any, factors: Sequence[Any] | None = None) -> None:
        """sums = sums * factors + weights @ streamed, with a factor for each of this invocation's rows."""

    @abstractmethod
    def store(self, sums: k.Var, factors: Sequence[Any], target: Rows, first: Any) -> None:
        """Writes sums * factors from row `first` on."""

    def across(self, values: Sequence[Any], combine: Callable[[Any, Any], Any]) -> Any:
        """Combines a value for each row among all seats."""
        return k.group_reduce(values, lambda a, b: map(combine, a, b), self.seats, self.seat_stride)
