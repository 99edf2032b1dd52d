"""LU and Cholesky with a row in each lane's registers. Rows meet by shuffles.

This serves matrices that are too large for one invocation, and no taller than a subgroup.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch_keel import lang as k
from torch_keel.kernels.linalg.matrices import Matrices, Matrix
from torch_keel.kernels.linalg.numbers import first_largest, multiplier, pivot_key, quotient, root_and_inverse
from torch_keel.kernels.linalg.seating import Seating
from torch_keel.lang import QuickDivisor, Size, Value, Values


class _Lanes:
    """The lanes that hold one matrix. Spare lanes, and spare teams, repeat the last one's work and store nothing."""

    def __init__(self, seating: Seating, count: Value) -> None:
        self.lanes = seating.lanes
        number, self.lane = divmod(k.local_id(), seating.lanes)
        self._first = number * seating.lanes % k.subgroup_size()
        index = k.group_id() * seating.teams + number
        self.present, self.index = index < count, k.least(index, count - 1)

    def of(self, lane: Size, x: Value) -> Value:
        return k.shuffle(x, self._first + lane)

    def write(self, target: Matrices, index: Value, row: Value, rows: Size, values: Values) -> None:
        matrix = target.at(index)
        with k.when(self.present & (row < rows)):
            for j, x in enumerate(values):
                matrix[row, j] = x


def _read(source: Matrices, index: Value, row: Value, rows: Size, columns: int) -> list[Value]:
    matrix, row, width = source.at(index), k.least(row, rows - 1), math.gcd(source.width, columns)
    start = matrix.start + row * matrix.row
    return [x for j in range(0, columns, width) for x in matrix.buffer.load(start + j * matrix.column, width)]


def lu_by_rows(
    count: Value,
    source: Matrices,
    factors: Matrices | None,
    pivots: Matrices | None,
    info: Matrices | None,
    sides: Matrices | None,
    solution: Matrices | None,
    m: int,
    n: int,
    extra: int,
    first: Value,
    pivoting: Value,
    *,
    seating: Seating,
) -> None:
    """As `lu`. Rows stay in their lanes: an interchange swaps only their numbers."""
    team, type_ = _Lanes(seating, count), source.buffer.type
    lane, index = team.lane, team.index
    row = _read(source, index, lane, m, n)
    row += _read(sides, index, lane, m, extra) if sides else [k.cast(lane == j, type_) for j in range(extra)]
    number, failed = lane, k.const(0, k.i32)
    chosen, holder, own_pivot = lane, lane, row[0]  # for step `lane`, its pivot's row and lane
    for j in range(min(m, n)):
        eligible = k.where(pivoting, (number >= j) & (lane < m), number == j)
        key = k.where(eligible, pivot_key(row[j]), -1), number * seating.lanes + lane
        best, winner = divmod(k.group_reduce(key, first_largest, seating.lanes)[1], seating.lanes)
        number = k.where(number == best, j, k.where(number == j, best, number))
        pivot = team.of(winner, row[j])
        chosen, holder = k.where(lane == j, (best, winner), (chosen, holder))
        own_pivot = k.where(number == j, pivot, own_pivot)
        failed = k.where((failed == 0) & (pivot == 0), j + 1, failed)
        row[j] = k.where(number > j, multiplier(row[j], pivot), row[j])
        factor = k.where(number > j, -row[j], 0.0)
        row[j + 1 :] = [k.fma(factor, team.of(winner, x), x) for x in row[j + 1 :]]
    if info:
        team.write(info, index, lane, 1, [failed])
    if pivots:
        team.write(pivots, index, lane, min(m, n), [first + chosen + 1])
    if factors:
        team.write(factors, index, number, m, row[:n])
    if solution:
        row = [quotient(x, own_pivot) for x in row]
        for j in reversed(range(1, n)):
            factor, winner = k.where(number < j, -row[j], 0.0), team.of(j, holder)
            row[n:] = [k.fma(factor, team.of(winner, x), x) for x in row[n:]]
        team.write(solution, index, number, n, row[n:])


def _cholesky(team: _Lanes, rows: Sequence[Values], n: int, target: Matrix, row: Value, stores: Value) -> Value:
    """The first of `rows` is the square block's, and a second lies below it. Stores the last one, and gives `info`.

    What is left of a row moves up a register at each step. Unrolled, this would wait mostly for its own instructions.
    """
    failed, rest = k.var(k.const(0, k.i32)), k.var(rows)
    with k.loop(k.cast(n, k.i32)) as j:
        left = rest.value
        root, inverse, positive = root_and_inverse(team.of(j, left[0][0]))
        failed.value = k.where((failed.value == 0) & ~positive, j + 1, failed.value)
        heads = [each[0] * inverse for each in left]
        others = [-k.conj(team.of((j + i) % team.lanes, heads[0])) for i in range(1, len(rows[0]))]
        rest.value = [[*(k.fma(h, x, y) for x, y in zip(others, each[1:])), h] for h, each in zip(heads, left)]
        heads[0] = k.where(team.lane > j, heads[0], k.where(team.lane == j, root, 0.0))
        with k.when(team.present & stores):
            target[row, j] = heads[-1]
    return failed.value


def cholesky_by_rows(
    count: Value, source: Matrices, factor: Matrices, info: Matrices | None, n: int, *, seating: Seating
) -> None:
    """As `cholesky`."""
    team = _Lanes(seating, count)
    row = _read(source, team.index, team.lane, n, n)
    failed = _cholesky(team, [row], n, factor.at(team.index), team.lane, team.lane < n)
    if info:
        team.write(info, team.index, team.lane, 1, [failed])


def cholesky_panel(
    count: Value, corners: Matrices, below: Matrices, rows: Value, parts: QuickDivisor, *, seating: Seating
) -> None:
    """Finishes the rows below a corner that is not yet factorised. Each team takes some, and factorises it itself."""
    team, n = _Lanes(seating, count), seating.lanes
    index, part = divmod(team.index, parts)
    mine = part * n + team.lane
    both = [_read(corners, index, team.lane, n, n), _read(below, index, mine, rows, n)]
    _cholesky(team, both, n, below.at(index), mine, mine < rows)
