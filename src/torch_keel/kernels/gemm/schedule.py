"""Which part of a product a workgroup takes, and the loop that keeps its next tiles on their way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.lang import QuickDivisor, Size, Value, Values

_BAND = 8  # rows of tiles that run together, so that they share the other operand in the cache

Fetched = Sequence[Sequence[Values]]  # the words of each run of each operand, on their way to shared memory


class Tile(NamedTuple):
    """The part of the result that a workgroup computes, and how much depth it takes at each step."""

    rows: int
    columns: int
    depth: int
    own_rows: int  # of an invocation, or of a subgroup on tensor cores
    own_columns: int
    stages: int = 1  # copies in shared memory: with two, a step needs only one barrier
    matrix: tuple[int, int, int] | None = None  # the tensor cores' shape

    def size(self, target: k.Target) -> int:
        owners = self.rows // self.own_rows * (self.columns // self.own_columns)
        return owners * (target.subgroup_size if self.matrix else 1)


class Extent(NamedTuple):
    """A product's sizes, and how it is cut among workgroups."""

    rows: Size
    columns: Size
    depth: Size
    chunk: Size  # the depth of one split
    splits: QuickDivisor
    tiles: QuickDivisor  # in one product

    def share(self, tile: Tile) -> Values:
        """This workgroup's batch, its number among all splits of all batches, first row and column, and depths."""
        part, index = divmod(k.group_id(), self.tiles)
        batch, split = divmod(part, self.splits)
        down, across = (self.rows + (tile.rows - 1)) // tile.rows, (self.columns + (tile.columns - 1)) // tile.columns
        band, index = divmod(index, across * _BAND)
        column, row = divmod(index, k.least(down - band * _BAND, _BAND))
        start = split * self.chunk
        end = k.least(start + self.chunk, self.depth)
        return batch, part, (band * _BAND + row) * tile.rows, column * tile.columns, start, end


def pipeline(
    tile: Tile,
    start: Value,
    end: Value,
    fetch: Callable[[Value], Fetched],
    stash: Callable[[Fetched, Size], None],
    multiply: Callable[[Size], None],
) -> None:
    """While one step's tiles are multiplied from shared memory, the next step's are loaded into registers."""
    if k.current_target().emulated:  # no latency to hide, and half the code to compile
        with k.loop(start, end, tile.depth) as at:
            stash(fetch(at), 0)
            k.barrier()
            multiply(0)
            k.barrier()
        return
    held, stage = k.var(fetch(start)), k.var(0, k.i32)
    with k.loop(start, end, tile.depth) as at:
        now = stage.value if tile.stages > 1 else 0
        stash(held.value, now)
        k.barrier()
        with k.when(at + tile.depth < end):
            held.value = fetch(at + tile.depth)
        multiply(now)
        if tile.stages > 1:
            stage.value = now ^ 1
        else:
            k.barrier()
