"""The engines for halves on cooperative matrices. Each subgroup holds some of the rows as matrices.

Where lanes know which elements of a matrix they have, scores become weights in place. Elsewhere both pass through the
subgroup's own scratch.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from torch_keel import lang as k
from torch_keel.kernels.attention.engine import Engine, Job, Table, Tile, padded
from torch_keel.kernels.attention.operands import Rows, shares
from torch_keel.lang import Numbers, Size, Value, Values

_RUN = 8  # halves in 16 bytes
_PAD = 4  # words
_STRIP = 32  # columns of float32 in the scratch at once

_Placed = tuple[int, int]  # where a tile starts in shared memory, and the words in one of its lines


def _length(features: int, target: k.Target) -> int:
    return padded(features, max(_RUN, *target.matrix_shapes[0][1:]))


def _line(features: int, target: k.Target) -> int:
    return _length(features, target) // 2 + _PAD


class TensorCores(Engine[Table, _Placed]):
    """Owned rows are held as matrices, and streamed ones in shared memory, after the scratch if there is one."""

    def __init__(self, tile: Tile, job: Job) -> None:
        super().__init__(tile, job)
        self._target, lanes = k.current_target(), k.subgroup_size()
        self._shape, self._height = self._target.matrix_shapes[0], tile.rows * lanes // tile.size
        subgroup, self._lane = divmod(k.local_id(), lanes)
        self._top, self._line = subgroup * self._height, self._scratch_line(tile)
        self._held = k.shared(k.u32, self._words(tile, job, self._target), 4)

    @staticmethod
    def _scratch_line(tile: Tile) -> int:
        return 0

    @classmethod
    def _words(cls, tile: Tile, job: Job, target: k.Target) -> int:
        """Owned rows pass through the same memory, before the loop."""
        lines = [_line(each, target) for each in job.features]
        return max(tile.rows * cls._scratch_line(tile) + tile.columns * sum(lines), tile.rows * max(lines))

    @classmethod
    def needs(cls, tile: Tile, job: Job, target: k.Target) -> tuple[int, int, int]:
        owned, summed, streamed = (sum(_length(n, target) for n in x) for x in (job.owned, job.summed, job.features))
        words = tile.rows * (owned // 2 + summed + len(job.owned) * tile.columns)
        words += tile.ahead * tile.columns * streamed // 2
        return 4 * cls._words(tile, job, target), words // tile.size + 24, 0

    def _runs(self, length: int) -> list[Value]:
        return [self.seat * self.run + first for first in range(0, length, self.seats * self.run)]

    def _tops(self) -> list[Value]:
        return [self._top + i for i in range(0, self._height, self._shape[0])]

    def _matrix(self, role: int, start: Size, line: int, by_column: bool = False) -> Value:
        return k.load_matrix(role, self._shape, self.job.element, self._held, start, line, by_column)

    def _fetch(self, source: Rows, first: Value, lines: int) -> list[list[Value]]:
        length = _length(source.features, self._target)
        return [source.fetch(first + y, x, _RUN, length, wanted) for y, x, wanted in shares(lines, length, _RUN)]

    def _stash(self, source: Rows, runs: Table, start: int, lines: int) -> int:
        line = _line(source.features, self._target)
        for (y, x, wanted), words in zip(shares(lines, _length(source.features, self._target), _RUN), runs):
            with k.when(wanted):
                self._held.store(start + y * line + x // 2, source.packed(words))
        return line

    def own(self, source: Rows, first: Value) -> list[list[Value]]:
        line = self._stash(source, self._fetch(source, first, self.tile.rows), 0, self.tile.rows)
        k.barrier()
        depths = range(0, _length(source.features, self._target), self._shape[2])
        matrices = [[self._matrix(k.LEFT, top * line + depth // 2, line) for top in self._tops()] for depth in depths]
        k.barrier()
        return matrices

    def _fetch_all(self, sources: Sequence[Rows], first: Value) -> list[list[list[Value]]]:
        return [self._fetch(source, first, self.tile.columns) for source in sources]

    def begin(self, sources: Sequence[Rows], first: Value) -> None:
        if self.tile.ahead:
            self._next = k.var(self._fetch_all(sources, first))

    def stream(self, sources: Sequence[Rows], first: Value, then: Value, end: Size) -> list[_Placed]:
        tile, places = self.tile, []
        fetched, start = self._next.value if tile.ahead else self._fetch_all(sources, first), tile.rows * self._line
        k.barrier()
        for source, runs in zip(sources, fetched):
            line = self._stash(source, runs, start, tile.columns)
            places.append((start, line))
            start += tile.columns * line
        k.barrier()
        if tile.ahead:
            with k.when(then < end):
                self._next.value = self._fetch_all(sources, then)
        return places

    @abstractmethod
    def _unpacked(self, matrices: Table) -> Iterator[tuple[int, Value, Values]]:
        """This lane's runs of float32 matrices: the number of the row among its own, the column, and the values."""

    @abstractmethod
    def _spread(self, factors: Values) -> Values:
        """Matrices of sums, from top to bottom, each of whose rows is full of that row's factor."""

    @abstractmethod
    def _packed(self, weights: Table) -> Iterator[Values]:
        """The weights as left operands: for each step of depth, the matrices from top to bottom."""

    def products(self, owned: Table, streamed: _Placed) -> Table:
        (start, line), (_, wide, deep) = streamed, self._shape
        sums = [[k.zero_matrix(self._shape)] * (self.tile.columns // wide) for _ in owned[0]]
        for depth, lefts in enumerate(owned):
            for j in range(len(sums[0])):
                right = self._matrix(k.RIGHT, start + j * wide * line + depth * deep // 2, line, by_column=True)
                for left, partial in zip(lefts, sums):
                    partial[j] = k.multiply_matrices(left, right, partial[j])
        table: list[list[Value]] = [[] for _ in self.rows]
        for i, _, values in self._unpacked(sums):
            table[i] += values
        return table

    def zeros(self, features: int) -> k.Var[Table]:
        across = _length(features, self._target) // self._shape[1]
        return k.var([[k.zero_matrix(self._shape)] * across] * (self._height // self._shape[0]))

    def accumulate(self, sums: k.Var[Table], weights: Table, streamed: _Placed, factors: Values | None = None) -> None:
        (start, line), (_, wide, deep) = streamed, self._shape
        total = [list(each) for each in sums.value]
        if factors:
            total = [
                [k.scale_matrix(each, by) for each in partial] for partial, by in zip(total, self._spread(factors))
            ]
        for step, lefts in enumerate(self._packed(weights)):
            for j in range(len(total[0])):
                right = self._matrix(k.RIGHT, start + step * deep * line + j * wide // 2, line)
                for left, partial in zip(lefts, total):
                    partial[j] = k.multiply_matrices(left, right, partial[j])
        sums.value = total

    def store(self, sums: k.Var[Table], factors: Numbers, target: Rows, first: Value) -> None:
        for i, feature, values in self._unpacked(sums.value):
            target.put(first + self.rows[i], feature, [x * factors[i] for x in values])


class InPlace(TensorCores):
    """A lane's scores are the elements of matrices that it holds anyway."""

    def __init__(self, tile: Tile, job: Job) -> None:
        super().__init__(tile, job)
        assert self._target.matrix_layout
        self._layout = self._target.matrix_layout
        self.seats, self.run = self._layout
        self._down = k.subgroup_size() // self.seats  # from one of a lane's rows to the next
        y, self.seat = divmod(self._lane, self.seats)
        self.rows = [self._top + y + i for i in range(0, self._height, self._down)]
        self.columns = [first + j for first in self._runs(tile.columns) for j in range(self.run)]

    def _places(self, down: int, across: int, wide: int) -> list[tuple[int, int]]:
        """For one matrix of a table of them, where its elements are among this lane's rows and columns."""
        tall = self._shape[0]
        places = self._layout.places(tall, wide, k.subgroup_size())
        return [
            ((down * tall + y) // self._down, (across * wide + x - x % self.run) // self.seats + x % self.run)
            for y, x in places
        ]

    def _unpacked(self, matrices: Table) -> Iterator[tuple[int, Value, Values]]:
        wide = self._shape[1]
        found: dict[tuple[int, int], Value] = {}
        for down, some in enumerate(matrices):
            for across, matrix in enumerate(some):
                places = self._places(down, across, wide)
                found.update(zip(places, k.elements_of(matrix, len(places))))
        for i in range(len(self.rows)):
            for j, column in enumerate(self._runs(len(matrices[0]) * wide)):
                yield i, column, [found[i, j * self.run + each] for each in range(self.run)]

    def _spread(self, factors: Values) -> Values:
        places = (self._places(down, 0, self._shape[1]) for down in range(len(self._tops())))
        return [k.matrix_of(k.SUM, self._shape, k.float32, [factors[i] for i, _ in each]) for each in places]

    def _packed(self, weights: Table) -> Iterator[Values]:
        element, deep = self.job.element, self._shape[2]
        for step in range(self.tile.columns // deep):
            places = (self._places(down, step, deep) for down in range(len(self._tops())))
            yield [k.matrix_of(k.LEFT, self._shape, element, [weights[i][j] for i, j in each]) for each in places]


class ThroughScratch(TensorCores):
    """A lane's scores are runs of one row, which it reads back from shared memory."""

    run = _RUN

    def __init__(self, tile: Tile, job: Job) -> None:
        super().__init__(tile, job)
        lanes = k.subgroup_size()
        self.seat_stride = min(lanes, self._height)
        self.seats = lanes // self.seat_stride
        self.seat, y = divmod(self._lane, self.seat_stride)
        self.rows = [self._top + y + i for i in range(0, self._height, lanes)]
        self.columns = [first + j for first in self._runs(tile.columns) for j in range(_RUN)]

    @staticmethod
    def _scratch_line(tile: Tile) -> int:
        return max(_STRIP, tile.columns // 2) + _PAD

    def _unpacked(self, matrices: Table) -> Iterator[tuple[int, Value, Values]]:
        wide = self._shape[1]
        for first in range(0, len(matrices[0]) * wide, _STRIP):
            strip = [each[first // wide : (first + _STRIP) // wide] for each in matrices]
            k.subgroup_barrier()
            for top, some in zip(self._tops(), strip):
                for j, matrix in enumerate(some):
                    k.store_matrix(matrix, self._held, top * self._line + j * wide, self._line)
            k.subgroup_barrier()
            for i, row in enumerate(self.rows):
                for column in self._runs(len(strip[0]) * wide):
                    words = self._held.load(row * self._line + column, _RUN)
                    yield i, first + column, [k.bitcast(word, k.f32) for word in words]

    def _spread(self, factors: Values) -> Values:
        k.subgroup_barrier()
        for row, factor in zip(self.rows, factors):
            for first in range(0, self._shape[1], 4 * self.seats):
                self._held.store(row * self._line + self.seat * 4 + first, [k.bitcast(factor, k.u32)] * 4)
        k.subgroup_barrier()
        return [k.load_sums(self._shape, self._held, top * self._line, self._line) for top in self._tops()]

    def _packed(self, weights: Table) -> Iterator[Values]:
        k.subgroup_barrier()
        for row, some in zip(self.rows, weights):
            for j, column in enumerate(self._runs(self.tile.columns)):
                words = k.encode(some[j * _RUN : (j + 1) * _RUN], self.job.element)
                self._held.store(row * self._line + column // 2, words)
        k.subgroup_barrier()
        for depth in range(0, self.tile.columns, self._shape[2]):
            yield [self._matrix(k.LEFT, top * self._line + depth // 2, self._line) for top in self._tops()]
