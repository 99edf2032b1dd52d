"""The product on ordinary arithmetic units: each invocation keeps a small block of sums in registers."""

from __future__ import annotations

from collections.abc import Sequence

from torch_keel import lang as k
from torch_keel.kernels.gemm.operands import Operand, Result
from torch_keel.kernels.gemm.packed import Right, fetcher_of
from torch_keel.kernels.gemm.schedule import Extent, Fetched, Tile, pipeline
from torch_keel.lang import Size, Value, Values

_PAD = 4  # shifts each line of a tile to other banks, and keeps it aligned


def shared_bytes(tile: Tile, type_: k.Type) -> int:
    return tile.stages * tile.depth * (tile.rows + tile.columns + 2 * _PAD) * max(type_.bits, 32) // 8


def gemm(left: Operand, right: Right, result: Result, extent: Extent, *, tile: Tile, ragged: bool) -> None:
    batch, part, row, column, start, end = extent.share(tile)
    type_, me = left.buffer.type, k.local_id()
    sides: list[tuple[Right, Value, Size, int]]
    sides = [(left, row, extent.rows, tile.rows), (right, column, extent.columns, tile.columns)]
    fetchers = [
        fetcher_of(x, left.buffer.element, batch, first, count, (size, tile.depth), min(x.width, 4))
        for x, first, count, size in sides
    ]
    lines = [size + _PAD for *_, size in sides]
    tiles = [k.shared(type_, tile.stages * tile.depth * line, 4) for line in lines]

    # An invocation owns blocks of 4 x 4, spread evenly over the tile. 32 neighbours cover 4 x 8 blocks, which makes
    # the fewest distinct reads of shared memory.
    down, across = tile.rows // tile.own_rows, tile.columns // tile.own_columns
    wide = min(across, max(8, 32 // down))
    y, x = me // wide % down, me % wide + me // (wide * down) * wide
    my_rows = [y * 4 + i * down for i in range(0, tile.own_rows, 4)]
    my_columns = [x * 4 + j * across for j in range(0, tile.own_columns, 4)]
    sums = k.var([[0] * tile.own_columns] * tile.own_rows, type_)

    def stash(fetched: Fetched, stage: Size) -> None:
        for (operand, *_), fetcher, runs, held, line in zip(sides, fetchers, fetched, tiles, lines):
            with k.when(fetcher.active):
                for (outer, depth), words in zip(fetcher.places, runs):
                    values = fetcher.values(words)
                    at = (stage * tile.depth + depth) * line + outer
                    if operand.along_depth:
                        for i, value in enumerate(values):
                            held[at + i * line] = value
                    else:
                        held.store(at, values)

    def step(total: Sequence[Values], depth: Size) -> Sequence[Values]:
        a, b = (
            [value for first in mine for value in held.load(depth * line + first, 4)]
            for mine, held, line in zip((my_rows, my_columns), tiles, lines)
        )
        return [[k.fma(p, q, s) for q, s in zip(b, partial)] for p, partial in zip(a, total)]

    def multiply(stage: Size) -> None:
        with k.loop(tile.depth, rolled=None if k.current_target().emulated else False) as depth:
            sums.value = step(sums.value, stage * tile.depth + depth)

    pipeline(tile, start, end, lambda at: [f.fetch(at, end if ragged else None) for f in fetchers], stash, multiply)

    if k.current_target().emulated:  # a loop over the results compiles far faster than 64 copies of the epilogue
        flat, blocks = k.private(type_, tile.own_rows * tile.own_columns), tile.own_columns // 4
        flat.store(0, [value for partial in sums.value for value in partial])
        run = min(4, *(output.width for output in result.outputs))
        with k.loop(0, flat.length, run) as at:
            own_row, own_column = divmod(at, 4 * blocks)
            at_row = (y + own_row // 4 * down) * 4 + own_row % 4
            at_column = (x + own_column // 4 * across) * 4 + own_column % 4
            result.put(part, row + at_row, column + at_column, flat.load(at, run), extent.rows, extent.columns)
        return
    for i, partial in enumerate(sums.value):
        for j, first in enumerate(my_columns):
            at_row = row + my_rows[i // 4] + i % 4
            result.put(part, at_row, column + first, partial[4 * j : 4 * j + 4], extent.rows, extent.columns)
