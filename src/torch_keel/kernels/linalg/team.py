"""The invocations that work on one matrix, and the place where they keep it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from torch_keel import lang as k
from torch_keel.kernels.linalg.matrices import Cell, Matrices, Matrix
from torch_keel.kernels.linalg.seating import Seating
from torch_keel.lang import Number, Size, Value, Values

_LOADS_IN_FLIGHT = 4


def steps(start: Size, stop: Size, step: int = 1) -> Iterator[Size]:
    """Like `range`: unrolled if the bounds are known while tracing, else one loop of the kernel."""
    if isinstance(start, int) and isinstance(stop, int):
        yield from range(start, stop, step)
    else:
        with k.loop(start, stop, step) as i:
            yield i


def less_products(x: Value, start: Size, stop: Size, factors: Callable[[Size], tuple[Value, Value]]) -> Value:
    """x minus the products of `factors(p)` over a range."""
    rest = k.var(x)
    for p in steps(start, stop):
        a, b = factors(p)
        rest.value = k.fma(-a, b, rest.value)
    return rest.value


class _Registers:
    """A matrix in one invocation's variables. Its rows and columns must be known while tracing."""

    def __init__(self, type_: k.Type) -> None:
        self._type = type_
        self._cells: dict[Cell, k.Var[Value]] = {}

    def __getitem__(self, at: Cell) -> Value:
        return self._cells[at].value

    def __setitem__(self, at: Cell, value: Number) -> None:
        if at in self._cells:
            self._cells[at].value = value
        else:
            self._cells[at] = k.var(value, self._type)


class _Shared:
    """A team's matrix in shared memory."""

    def __init__(self, type_: k.Type, seating: Seating, team: Value) -> None:
        self._woven = seating.woven
        self._pitch = seating.columns | 1  # odd, so that a column lies in different banks
        cells = seating.rows * self._pitch
        self._array = k.shared(type_, seating.teams * cells)
        self._start = team // self._woven * (self._woven * cells) + team % self._woven

    def _place(self, i: Size, j: Size) -> Value:
        return self._start + i * (self._pitch * self._woven) + j * self._woven

    def __getitem__(self, at: Cell) -> Value:
        return self._array[self._place(*at)]

    def __setitem__(self, at: Cell, value: Number) -> None:
        self._array[self._place(*at)] = value


Held = Matrix | _Registers | _Shared


class Team:
    """The invocations that work on one matrix.

    Teams past the end of the batch work on the last matrix too, so that all reach every barrier, and store nothing.
    `held` is the matrix in work. A team whose home is a buffer works on `matrices` itself.
    """

    def __init__(self, seating: Seating, count: Value, matrices: Matrices) -> None:
        self.seating, self.lanes, self.type = seating, seating.lanes, matrices.buffer.type
        self.unrolled = seating.home == "registers"
        team, lane = divmod(k.local_id(), self.lanes)
        self.lane = 0 if self.lanes == 1 else lane
        self._count, self._first = count, k.group_id() * seating.teams
        self.present = self._first + team < count
        self.leader = self.present & (lane == 0)
        self.index = k.least(self._first + team, count - 1)
        self._stage: k.Array | None = None
        self.held: Held
        if seating.home == "buffer":
            self.held = matrices.at(self.index)
        else:
            self.held = _Registers(self.type) if self.unrolled else _Shared(self.type, seating, team)

    def share(self, start: Size, stop: Size) -> Iterator[Size]:
        """This lane's part of a range."""
        return steps(start + self.lane, stop, self.lanes)

    def sync(self) -> None:
        """The lanes see what the others wrote to the matrix."""
        if self.seating.home == "buffer":
            k.buffer_barrier()
        elif self.lanes > k.subgroup_size():
            k.barrier()
        elif self.lanes > 1:
            k.subgroup_barrier()

    def swap_rows(self, top: Size, other: Value, rows: Size, columns: Size) -> None:
        a = self.held
        if self.unrolled:  # a register cannot be chosen at run time
            for i, j in itertools.product(steps(top + 1, rows), steps(0, columns)):
                a[top, j], a[i, j] = k.where(other == i, (a[i, j], a[top, j]), (a[top, j], a[i, j]))
            return
        self.sync()
        for j in self.share(0, columns):
            a[top, j], a[other, j] = a[other, j], a[top, j]
        self.sync()

    def cells(self, rows: Size, columns: Size, by_column: bool = True) -> Iterator[Cell]:
        """This lane's part of a block. Neighbouring lanes get neighbours in a column, or in a row."""
        outer, inner = (columns, rows) if by_column else (rows, columns)
        if self.unrolled:
            for slow, fast in itertools.product(steps(0, outer), steps(0, inner)):
                yield (fast, slow) if by_column else (slow, fast)
            return
        inner = k.cast(inner, k.i32)
        for cell in self.share(0, outer * inner):
            slow, fast = _split(cell, inner)
            yield (fast, slow) if by_column else (slow, fast)

    def load(self, source: Matrices, rows: Size, columns: Size, left: Size = 0, top: int = 0) -> None:
        """Copies the team's matrix into `held`, from row `top` and column `left` on. `sync` before using it."""
        matrix = source.at(self.index)
        if self.unrolled:
            cells = list(self.cells(rows, columns, source.by_column))
            values = self._fetch(source, len(cells)) if self._stages(source, len(cells)) else None
            for cell, (i, j) in enumerate(cells):
                self.held[top + i, left + j] = values[cell] if values else matrix[i, j]
        elif self.seating.home == "shared":
            together, total = 1 if k.current_target().emulated else _LOADS_IN_FLIGHT, rows * columns
            for first in steps(self.lane, total, self.lanes * together):
                mine = [k.least(first + i * self.lanes, total - 1) for i in range(together)]
                places = [_split(cell, rows)[::-1] if source.by_column else _split(cell, columns) for cell in mine]
                for (i, j), x in [(at, matrix[at]) for at in places]:
                    self.held[top + i, left + j] = x

    def store(
        self, target: Matrices, rows: Size, columns: Size, value: Callable[[Size, Size], Value] | None = None
    ) -> None:
        """Copies `held`, or `value(i, j)`, to the team's matrix."""
        if self.seating.home == "buffer":
            return
        value = value or (lambda i, j: self.held[i, j])
        if self.unrolled and self._stages(target, k.as_int(rows * columns)):
            self._deliver(target, [value(i, j) for i, j in self.cells(rows, columns, target.by_column)])
            return
        matrix = target.at(self.index)
        with k.when(self.present):
            for i, j in self.cells(rows, columns, target.by_column):
                matrix[i, j] = value(i, j)

    # An invocation that read its own matrix would touch a different cache line from each of its neighbours. So the
    # workgroup moves its matrices as one run, and they change hands in shared memory.

    def _stages(self, matrices: Matrices, cells: int) -> bool:
        if not matrices.packed or cells == 1:
            return False
        length = k.group_size() * _pitch(cells, matrices.width)
        if self._stage is None and length * matrices.buffer.element.size <= k.current_target().shared_memory:
            self._stage = k.shared(self.type, length, int(matrices.width))
        return self._stage is not None and self._stage.length >= length

    def _run(self, cells: int, width: int) -> tuple[Value, Value, Callable[[Size], Size]]:
        """The run's start and length, and where each of its elements waits."""
        length = k.cast(k.least(self._count - self._first, k.group_size()), k.i32) * cells
        return self._first * cells, length, lambda i: i + i // cells * (_pitch(cells, width) - cells)

    def _fetch(self, source: Matrices, cells: int) -> list[Value]:
        assert self._stage
        width = int(source.width)
        start, length, place = self._run(cells, width)
        mine = [k.local_id() * width + i * k.group_size() for i in range(0, cells, width)]
        values = [source.buffer.load(start + k.least(i, length - width), width) for i in mine]
        k.barrier()
        for i, some in zip(mine, values):
            self._stage.store(place(i), some)
        k.barrier()
        own = k.local_id() * _pitch(cells, width)
        return [x for i in range(0, cells, width) for x in self._stage.load(own + i, width)]

    def _deliver(self, target: Matrices, values: Values) -> None:
        assert self._stage
        cells, width = len(values), int(target.width)
        start, length, place = self._run(cells, width)
        k.barrier()
        for i in range(0, cells, width):
            self._stage.store(k.local_id() * _pitch(cells, width) + i, values[i : i + width])
        k.barrier()
        for at in steps(k.local_id() * width, length, k.group_size() * width):
            target.buffer.store(start + at, self._stage.load(place(at), width))


def _pitch(cells: int, width: int) -> int:
    """Matrices wait an odd number of accesses apart, so that neighbours use different banks."""
    return ((cells // width) | 1) * width


def _split(cell: Size, size: Size) -> tuple[Value, Value]:
    """`divmod` by a float's reciprocal, which is quicker, and exact for the few cells that shared memory holds."""
    slow = k.cast((k.cast(cell, k.f32) + 0.5) * (1.0 / k.cast(size, k.f32)), k.i32)
    return slow, cell - slow * size
