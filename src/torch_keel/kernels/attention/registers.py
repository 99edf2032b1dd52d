"""The engine for ordinary arithmetic units: operands pass through shared memory a slice at a time, as float32."""

from __future__ import annotations

from collections.abc import Sequence

from torch_keel import lang as k
from torch_keel.kernels.attention.engine import Engine, Job, Table, Tile, padded
from torch_keel.kernels.attention.operands import Rows, shares
from torch_keel.kernels.general.coordinates import ceil_div, power_of_two
from torch_keel.lang import Numbers, Size, Value, Values

_PAD = 4  # shifts each line to other banks, and keeps it aligned
_UNROLLED = 8  # depth in one iteration

_Side = tuple[Rows, Value]  # a source, and its first row


def _slice(tile: Tile, features: int) -> tuple[int, int]:
    """How many streamed rows are summed at once, and their padded length."""
    length = padded(features, 4 * tile.lanes)
    return max(_UNROLLED, min(tile.columns, tile.columns * tile.depth // power_of_two(length))), length


def _weights_line(tile: Tile) -> int:
    return tile.columns + max(_PAD, tile.lanes)


def _floats(tile: Tile, job: Job) -> int:
    summing = max(lines * length for lines, length in (_slice(tile, each) for each in job.summed))
    return max((tile.rows + tile.columns) * (tile.depth + _PAD), tile.rows * _weights_line(tile) + summing)


def _step() -> int:
    return 4 if k.current_target().emulated else _UNROLLED


class Registers(Engine[_Side, _Side]):
    """It holds no rows: each product stages the slices that it needs."""

    def __init__(self, tile: Tile, job: Job) -> None:
        super().__init__(tile, job)
        down, self.seats = tile.size // tile.lanes, tile.lanes
        # Of four neighbours, pairs share rows and pairs share columns: NVIDIA then serves wide reads twice as fast.
        pair, odd = divmod(k.local_id(), 2)
        y, self.seat, self.seat_stride = pair // tile.lanes * 2 + odd, pair % tile.lanes, 2
        # Neighbours take neighbouring lines, which are in different banks.
        self.rows = [y + i for i in range(0, tile.rows, down)]
        self.columns = [self.seat + j for j in range(0, tile.columns, tile.lanes)]
        self._held = k.shared(k.f32, _floats(tile, job), 4)

    @staticmethod
    def needs(tile: Tile, job: Job, target: k.Target) -> tuple[int, int, int]:
        rows = tile.rows * tile.lanes // tile.size
        reducing = 2 * rows * tile.size // max(1, target.subgroup_size // 2) * (target.subgroup_size < 2 * tile.lanes)
        sums = sum(_slice(tile, each)[1] for each in job.summed)
        registers = rows * ((sums + len(job.owned) * tile.columns) // tile.lanes + 4)
        registers += (tile.rows + tile.columns) * tile.depth // tile.size + 24  # a slice on its way, and addresses
        trips = sum(ceil_div(each, 3) + 2 for each in job.owned) + len(job.summed) * tile.columns // 2
        return 4 * (_floats(tile, job) + reducing), registers, trips

    def own(self, source: Rows, first: Value) -> _Side:
        return source, first

    def stream(self, sources: Sequence[Rows], first: Value, then: Value, end: Size) -> list[_Side]:
        return [(source, first) for source in sources]

    def _stage(self, *slices: tuple[Rows, Value, Size, tuple[int, int], int, int, int]) -> None:
        """Copies slices, each given by its source, first row and feature, shape, reach, place and line."""
        fetched = [
            (source, wanted, start + y * line + x, source.fetch(row + y, feature + x, 4, reach, wanted))
            for source, row, feature, (lines, length), reach, start, line in slices
            for y, x, wanted in shares(lines, length, 4)
        ]
        k.barrier()
        for source, wanted, place, words in fetched:
            with k.when(wanted):
                self._held.store(place, source.decoded(words))
        k.barrier()

    def products(self, owned: _Side, streamed: _Side) -> Table:
        tile, held, features = self.tile, self._held, int(owned[0].features)
        line, reach = tile.depth + _PAD, padded(features, tile.depth)
        sums = k.var([[0.0] * len(self.columns)] * len(self.rows))
        with k.loop(0, features, tile.depth, rolled=True) as first:
            self._stage(
                (*owned, first, (tile.rows, tile.depth), reach, 0, line),
                (*streamed, first, (tile.columns, tile.depth), reach, tile.rows * line, line),
            )
            with k.loop(
                0, tile.depth if reach == features else k.least(features - first, tile.depth), _step(), rolled=True
            ) as at:
                total = [list(each) for each in sums.value]
                for skip in range(0, _step(), 4):
                    lefts = [held.load(row * line + at + skip, 4) for row in self.rows]
                    for j, column in enumerate(self.columns):
                        right = held.load((tile.rows + column) * line + at + skip, 4)
                        for left, partial in zip(lefts, total):
                            for a, b in zip(left, right):
                                partial[j] = k.fma(a, b, partial[j])
                sums.value = total
        return list(sums.value)

    def zeros(self, features: int) -> k.Var[Table]:
        return k.var([[0.0] * (_slice(self.tile, features)[1] // self.seats)] * len(self.rows))

    def accumulate(self, sums: k.Var[Table], weights: Table, streamed: _Side, factors: Values | None = None) -> None:
        tile, held, (source, first) = self.tile, self._held, streamed
        (lines, length), line = _slice(tile, source.features), _weights_line(tile)
        start, mine = tile.rows * line, range(0, length, 4 * self.seats)
        if factors:
            sums.value = [[x * factor for x in partial] for partial, factor in zip(sums.value, factors)]
        k.barrier()
        for row, some in zip(self.rows, weights):
            for column, weight in zip(self.columns, some):
                held[row * line + column] = weight
        with k.loop(0, tile.columns, lines, rolled=True) as done:
            self._stage((source, first + done, 0, (lines, length), length, start, length))
            with k.loop(0, lines, _step(), rolled=True) as at:
                total = sums.value
                for skip in range(0, _step(), 4):
                    lefts = [held.load(row * line + done + at + skip, 4) for row in self.rows]
                    for i in range(4):
                        place = start + (at + skip + i) * length + self.seat * 4
                        right = [x for feature in mine for x in held.load(place + feature, 4)]
                        total = [[k.fma(a[i], b, s) for b, s in zip(right, each)] for a, each in zip(lefts, total)]
                sums.value = total

    def store(self, sums: k.Var[Table], factors: Numbers, target: Rows, first: Value) -> None:
        for row, partial, factor in zip(self.rows, sums.value, factors):
            for j in range(0, len(partial), 4):
                target.put(first + row, self.seat * 4 + j * self.seats, [x * factor for x in partial[j : j + 4]])
