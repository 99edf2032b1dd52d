"""The product of halves on cooperative matrices. Tiles keep their operand's orientation, so nothing is transposed."""

from __future__ import annotations

from torch_keel import lang as k
from torch_keel.kernels.gemm.operands import Operand, Result
from torch_keel.kernels.gemm.packed import Right, fetcher_of
from torch_keel.kernels.gemm.schedule import Extent, Fetched, Tile, pipeline
from torch_keel.lang import Size, Value

_RUN = 8  # halves in 16 bytes
_PAD = 4  # words


def _words(outer: int, depth: int, along_depth: bool) -> tuple[int, int]:
    """The words in one line of a tile, and in the whole of it."""
    lines, length = (outer, depth) if along_depth else (depth, outer)
    return length // 2 + _PAD, lines * (length // 2 + _PAD)


def _shared_words(tile: Tile, left_along: bool, right_along: bool) -> int:
    assert tile.matrix
    stage = _words(tile.rows, tile.depth, left_along)[1] + _words(tile.columns, tile.depth, right_along)[1]
    subgroups = tile.rows // tile.own_rows * (tile.columns // tile.own_columns)
    return max(tile.stages * stage, subgroups * tile.matrix[0] * (tile.own_columns + _PAD))


def shared_bytes(tile: Tile, left: Operand, right: Right) -> int:
    return 4 * _shared_words(tile, left.along_depth, right.along_depth)


def gemm_on_tensor_cores(
    left: Operand, right: Right, result: Result, extent: Extent, *, tile: Tile, ragged: bool
) -> None:
    assert tile.matrix
    shape, element = tile.matrix, left.buffer.element
    batch, part, row, column, start, end = extent.share(tile)
    sides: list[tuple[Right, Value, Size, int]]
    sides = [(left, row, extent.rows, tile.rows), (right, column, extent.columns, tile.columns)]
    fetchers = [
        fetcher_of(x, element, batch, first, count, (size, tile.depth), _RUN) for x, first, count, size in sides
    ]
    lines, sizes = zip(*(_words(size, tile.depth, x.along_depth) for x, *_, size in sides))
    held = k.shared(k.u32, _shared_words(tile, left.along_depth, right.along_depth), 4)

    subgroup, lane = divmod(k.local_id(), k.subgroup_size())
    across, down = divmod(subgroup, tile.rows // tile.own_rows)
    my_row, my_column = down * tile.own_rows, across * tile.own_columns
    sums = k.var([[k.zero_matrix(shape)] * (tile.own_columns // shape[1])] * (tile.own_rows // shape[0]))

    def place(side: int, stage: Size, outer: Value, depth: Size) -> Value:
        line, within = (outer, depth) if sides[side][0].along_depth else (depth, outer)
        return stage * sum(sizes) + side * sizes[0] + line * lines[side] + within // 2

    def stash(fetched: Fetched, stage: Size) -> None:
        for side, (fetcher, runs) in enumerate(zip(fetchers, fetched)):
            with k.when(fetcher.active):
                for at, words in zip(fetcher.places, runs):
                    held.store(place(side, stage, *at), fetcher.pairs(words))

    def multiply(stage: Size) -> None:
        with k.loop(0, tile.depth, shape[2]) as depth:  # written out, it takes a driver five times as long to compile
            total = [list(partial) for partial in sums.value]

            def load(side: int, role: int, outer: Value, by_column: bool) -> Value:
                return k.load_matrix(
                    role, shape, element, held, place(side, stage, outer, depth), lines[side], by_column
                )

            lefts = [load(0, k.LEFT, my_row + i * shape[0], not left.along_depth) for i in range(len(total))]
            for j in range(len(total[0])):
                b = load(1, k.RIGHT, my_column + j * shape[1], right.along_depth)
                for a, partial in zip(lefts, total):
                    partial[j] = k.multiply_matrices(a, b, partial[j])
            sums.value = total

    pipeline(tile, start, end, lambda at: [f.fetch(at, end if ragged else None) for f in fetchers], stash, multiply)
    k.barrier()

    # No lane knows which sums it holds, so they pass through shared memory, one strip of rows at a time.
    line = tile.own_columns + _PAD
    mine, run = subgroup * (shape[0] * line), min(output.width for output in result.outputs)
    for i, partial in enumerate(sums.value):
        for j, total in enumerate(partial):
            k.store_matrix(total, held, mine + j * shape[1], line)
        k.subgroup_barrier()
        with k.loop(lane * run, shape[0] * tile.own_columns, k.subgroup_size() * run) as at:
            y, x = divmod(at, tile.own_columns)
            values = [k.bitcast(word, k.f32) for word in held.load(mine + y * line + x, run)]
            at_row = row + my_row + i * shape[0] + y
            result.put(part, at_row, column + my_column + x, values, extent.rows, extent.columns)
        k.subgroup_barrier()
