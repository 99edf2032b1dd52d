"""LU and Cholesky with a row in each lane's registers. Rows meet by shuffles, and every loop is unrolled.

This serves matrices that are too large for one invocation, and no taller than a subgroup.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch_keel import lang as k
from torch_keel.kernels.linalg.matrices import Matrices
from torch_keel.kernels.linalg.numbers import first_largest, multiplier, pivot_key, quotient, root_and_inverse
from torch_keel.kernels.linalg.seating import Seating


class _Lanes:
    """Spare lanes, and spare teams, repeat the last one's work and store nothing."""

    def __init__(self, seating: Seating, count: Any) -> None:
        number, self.lane = divmod(k.local_id(), seating.lanes)
        self._first = number * seating.lanes % k.subgroup_size()
        index = k.group_id() * seating.teams + number
        self.present, self.index = index < count, k.least(index, count - 1)

    def of(self, lane: Any, x: Any) -> Any:
        return k.shuffle(x, self._first + lane)

    def write(self, target: Matrices, index: Any, row: Any, rows: Any, values: Sequence[Any]) -> None:
        matrix = target.at(index)
        with k.when(self.present & (row < rows)):
            for j, x in enumerate(values):
                matrix[row, j] = x


def _read(source: Matrices, index: Any, row: Any, rows: Any, columns: int) -> list[Any]:
    matrix, row, width = source.at(index), k.least(row, rows - 1), math.gcd(source.width, columns)
    start = matrix.start + row * matrix.row
    return [x for j in range(0, columns, width) for x in matrix.buffer.load(start + j * matrix.column, width)]


def lu_by_rows(
    count: Any,
    source: Any,
    factors: Any,
    pivots: Any,
    info: Any,
    sides: Any,
    solution: Any,
    m: int,
    n: int,
    extra: int,
    first: Any,
    pivoting: Any,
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


def _cholesky(team: _Lanes, rows: list[list[Any]]) -> Any:
    """The first row is the square block's, and any other lies below it. Gives `info`."""
    failed = k.const(0, k.i32)
    for j in range(len(rows[0])):
        root, inverse, positive = root_and_inverse(team.of(j, rows[0][j]))
        failed = k.where((failed == 0) & ~positive, j + 1, failed)
        for row in rows:
            row[j] *= inverse
        for c in range(j + 1, len(rows[0])):
            other = -k.conj(team.of(c, rows[0][j]))
            for row in rows:
                row[c] = k.fma(row[j], other, row[c])
        rows[0][j] = k.where(team.lane > j, rows[0][j], k.where(team.lane == j, root, 0.0))
    return failed


def cholesky_by_rows(count: Any, source: Any, factor: Any, info: Any, n: int, *, seating: Seating) -> None:
    """As `cholesky`."""
    team = _Lanes(seating, count)
    row = _read(source, team.index, team.lane, n, n)
    failed = _cholesky(team, [row])
    team.write(factor, team.index, team.lane, n, row)
    if info:
        team.write(info, team.index, team.lane, 1, [failed])


def cholesky_panel(count: Any, corners: Any, below: Any, rows: Any, parts: Any, *, seating: Seating) -> None:
    """Finishes the rows below a corner that is not yet factorised. Each team takes some, and factorises it itself."""
    team, n = _Lanes(seating, count), seating.lanes
    index, part = divmod(team.index, parts)
    mine = part * n + team.lane
    row = _read(below, index, mine, rows, n)
    _cholesky(team, [_read(corners, index, team.lane, n, n), row])
    team.write(below, index, mine, rows, row)
