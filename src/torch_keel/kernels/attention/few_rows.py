"""The engine for a few rows, as in decoding. It is bound by memory, so streamed rows go straight to registers.

A team of lanes shares the features of a streamed row. Each team takes other rows, and keeps sums of its own.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from torch_keel import lang as k
from torch_keel.kernels.attention.engine import Engine, Job, Table, Tile, padded
from torch_keel.kernels.attention.operands import Rows, shares
from torch_keel.lang import Numbers, Size, Value, Values

_Streamed = tuple[Rows, Table]


def run_of(element: k.Element) -> int:
    return 16 // element.size


def _length(tile: Tile, job: Job, features: int) -> int:
    return padded(features, tile.lanes * run_of(job.element))


class FewRows(Engine[Table, _Streamed]):
    """Owned rows are held decoded, and streamed ones as the words that were fetched."""

    def __init__(self, tile: Tile, job: Job) -> None:
        super().__init__(tile, job)
        self.seats, self.seat_stride = tile.size // tile.lanes, tile.lanes
        self.seat, self._lane = divmod(k.local_id(), tile.lanes)
        self.rows = list(range(tile.rows))
        self.columns = [self.seat + j for j in range(0, tile.columns, self.seats)]

    @staticmethod
    def needs(tile: Tile, job: Job, target: k.Target) -> tuple[int, int, int]:
        owned, summed, streamed = (sum(_length(tile, job, n) for n in x) for x in (job.owned, job.summed, job.features))
        columns = tile.columns * tile.lanes // tile.size
        registers = (tile.rows * (owned + summed) + columns * streamed * job.element.size // 4) // tile.lanes
        floats = tile.size // target.subgroup_size * tile.rows * (summed + 2 * tile.lanes)
        return 4 * floats, registers + len(job.owned) * tile.rows * columns + 48, 0

    def _features(self, features: int) -> list[Value]:
        run = run_of(self.job.element)
        return [self._lane * run + i for i in range(0, features, self.tile.lanes * run)]

    def _fetch(self, source: Rows, row: Value) -> list[Value]:
        run, reach = run_of(self.job.element), _length(self.tile, self.job, source.features)
        return [word for first in self._features(source.features) for word in source.fetch(row, first, run, reach)]

    def own(self, source: Rows, first: Value) -> Table:
        return [source.decoded(self._fetch(source, first + row)) for row in self.rows]

    def stream(self, sources: Sequence[Rows], first: Value, then: Value, end: Size) -> list[_Streamed]:
        return [(source, [self._fetch(source, first + column) for column in self.columns]) for source in sources]

    def products(self, owned: Table, streamed: _Streamed) -> Table:
        source, fetched = streamed

        def dot(left: Values, words: Values) -> Value:
            total = k.const(0.0, k.f32)
            for a, b in zip(left, source.decoded(words)):
                total = k.fma(a, b, total)
            return k.group_sum(total, self.tile.lanes)

        return [[dot(left, words) for words in fetched] for left in owned]

    def zeros(self, features: int) -> k.Var[Table]:
        return k.var([[0.0] * (_length(self.tile, self.job, features) // self.tile.lanes)] * self.tile.rows)

    def accumulate(
        self, sums: k.Var[Table], weights: Table, streamed: _Streamed, factors: Values | None = None
    ) -> None:
        (source, fetched), total = streamed, sums.value
        if factors:
            total = [[x * factor for x in partial] for partial, factor in zip(total, factors)]
        for j, words in enumerate(fetched):
            right = source.decoded(words)
            total = [[k.fma(some[j], b, s) for b, s in zip(right, each)] for some, each in zip(weights, total)]
        sums.value = total

    def store(self, sums: k.Var[Table], factors: Numbers, target: Rows, first: Value) -> None:
        """Adds up the teams of each subgroup by shuffles, and then the subgroups through shared memory."""
        tile, run, length = self.tile, run_of(self.job.element), _length(self.tile, self.job, target.features)
        subgroup, lane = divmod(k.local_id(), k.subgroup_size())
        teams, whole = k.subgroup_size() // tile.lanes, tile.rows * length
        held = k.shared(k.f32, tile.size // k.subgroup_size() * whole, 4)
        for row, partial, factor in zip(self.rows, sums.value, factors):
            partial = k.group_reduce(partial, lambda a, b: map(operator.add, a, b), teams, tile.lanes)
            with k.when(lane < tile.lanes):
                for j, feature in enumerate(self._features(length)):
                    values = [x * factor for x in partial[j * run : (j + 1) * run]]
                    held.store(subgroup * whole + row * length + feature, values)
        k.barrier()
        for row, feature, wanted in shares(tile.rows, length, 4):
            with k.when(wanted):
                found = [held.load(at + row * length + feature, 4) for at in range(0, held.length, whole)]
                target.put(first + row, feature, [sum(each[1:], each[0]) for each in zip(*found)])
