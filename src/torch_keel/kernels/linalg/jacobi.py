"""Jacobi's rotations: two-sided for eigenvalues, one-sided for singular values.

The work is a batch of square matrices whose largest element is about 1. If vectors are wanted, each has a second
matrix below it, whose columns get the same rotations. A small matrix is finished by one kernel. For its singular
values, a large one is cut into blocks of columns: in each round, that kernel finds the rotations for pairs of blocks
from their inner products, and another applies them.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.gemm.matmul import matmul
from torch_keel.kernels.general.coordinates import Strided, ceil_div, power_of_two
from torch_keel.kernels.general.elementwise import copy
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import Sum
from torch_keel.kernels.linalg.matrices import (
    PANEL,
    Matrices,
    column_major,
    conjugated,
    flag,
    identity,
    subtract_product,
)
from torch_keel.kernels.linalg.numbers import epsilon, squared
from torch_keel.kernels.linalg.seating import Seating, capacity, in_registers, in_shared, launch
from torch_keel.kernels.linalg.team import Team, steps
from torch_keel.lang import Buffer, Condition, QuickDivisor, Size, Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

MOST_SWEEPS = 60
_USUAL_SWEEPS = 10
NO_CONVERGENCE = "the algorithm failed to converge for matrix {} of the batch"
_ROWS_A_LANE = 4
_SWEEPS_A_ROUND = 2
_UNROLL_TO = 5  # the code grows with the cube of the size


class _Rotation(NamedTuple):
    """A rotation of two columns. Calling it turns a pair of their elements."""

    needed: Value
    unsettled: Value  # the pair was far enough from its goal to call for another sweep
    shift: Value  # of the two diagonal elements
    sine: Value
    sag: Value  # 1 - cosine; with the cosine itself, rounding would stretch a column a little at every small rotation

    def __call__(self, x: Value, y: Value) -> tuple[Value, Value]:
        return x - (k.conj(self.sine) * y + x * self.sag), y + (self.sine * x - y * self.sag)


def _rotation(first: Value, second: Value, between: Value, gram: Condition) -> _Rotation:
    """The rotation that makes a Hermitian 2x2 matrix diagonal. `gram` says that it holds columns' inner products."""
    eps, size = epsilon(between.type), maths.absolute(between)
    roots = [k.native("sqrt", abs(x)) for x in (first, second)]
    mean = roots[0] * roots[1]
    negligible = eps / 64 * k.where(gram, k.greatest(*roots), 1.0)  # beside the whole matrix
    needed = (size > eps / 2 * mean) & (size > eps**4) & ~k.isnan(size)
    cotangent = (second - first) / (2 * size)
    tangent = k.copysign(1 / (abs(cotangent) + k.native("sqrt", 1 + cotangent * cotangent)), cotangent)
    cosine = k.native("rsqrt", 1 + tangent * tangent)
    sine = tangent * cosine
    phased = between / size * sine if between.type.is_complex else k.where(between < 0, -sine, sine)
    unsettled = needed & (size > 4 * eps * mean + negligible)
    return _Rotation(needed, unsettled, tangent * size, phased, sine * sine / (1 + cosine))


def _opponents(turn: Size, table: Size, last: Size) -> tuple[Value, Value]:
    """Pairs columns as in a round-robin tournament: the two that meet at a table in a given turn.

    They are numbered 0 to `last`, which is odd. In `last` turns each meets every other once.
    """
    p, q = turn + table, turn - table
    return k.where(p >= last, p - last, p), k.where(table == 0, last, k.where(q < 0, q + last, q))


class _Sweep:
    """One visit to every pair of columns.

    A few lanes serve each pair of columns, with some rows each. The matrix is padded with zeros to their number.
    """

    def __init__(self, team: Team, n: Size, vectors: bool) -> None:
        self._team, self._n = team, n
        self.below = k.as_int(n) if team.unrolled else team.seating.columns  # where the second matrix starts
        self._helpers = 1 if team.unrolled else team.lanes // power_of_two(self.below // 2)
        self._table, helper = team.lane // self._helpers, team.lane % self._helpers
        each = self.below // self._helpers
        self._rows = [helper * each + i for i in range(each)]
        self._both = self._rows + [self.below + i for i in self._rows] * vectors

    def pairs(self) -> Iterator[tuple[Size, Size, Condition]]:
        """Pairs of columns, and whether this lane has one."""
        if self._team.unrolled:
            yield from ((p, q, True) for p, q in itertools.combinations(range(self.below), 2))
            return
        last = (self._n - 1) | 1
        for turn in steps(0, last):
            yield *_opponents(turn, k.least(self._table, last // 2), last), self._table <= last // 2

    def _turn_columns(self, p: Size, q: Size, rotation: _Rotation, live: Condition) -> None:
        a = self._team.held
        with k.when(rotation.needed & live):
            for i, pair in [(i, (a[i, p], a[i, q])) for i in self._both]:
                a[i, p], a[i, q] = rotation(*pair)
        self._team.sync()

    def one_sided(self, p: Size, q: Size, live: Condition) -> Value:
        pairs = [(self._team.held[i, p], self._team.held[i, q]) for i in self._rows]
        products = [(squared(x), squared(y), k.conj(x) * y) for x, y in pairs]
        mine = [sum(rest, first) for first, *rest in zip(*products)]
        totals = k.group_reduce(mine, lambda a, b: [x + y for x, y in zip(a, b)], self._helpers)
        rotation = _rotation(totals[0], totals[1], totals[2], True)
        self._turn_columns(p, q, rotation, live)
        return rotation.unsettled & live

    def two_sided(self, p: Size, q: Size, live: Condition, gram: Value) -> Value:
        team, a = self._team, self._team.held
        first, second = a[p, p].real, a[q, q].real
        rotation = _rotation(first, second, a[p, q], gram)
        team.sync()
        self._turn_columns(p, q, rotation, live)
        turn = rotation._replace(sine=k.conj(rotation.sine))
        with k.when(rotation.needed & live):
            for j, pair in [(j, (a[p, j], a[q, j])) for j in self._rows]:
                a[p, j], a[q, j] = turn(*pair)
            # The four elements where the rows and columns cross are known better than they were computed.
            for own, other, value in (p, q, first - rotation.shift), (q, p, second + rotation.shift):
                with k.when((own >= self._rows[0]) & (own <= self._rows[-1])):
                    a[own, own], a[other, own] = k.cast(value, team.type), k.const(0, team.type)
        team.sync()
        return rotation.unsettled & live


def jacobi(
    count: Value, top: Matrices, vectors: Matrices | None, n: Size, sweeps: Value, gram: Value,
    report: Buffer | type[Exception], *, seating: Seating, one_sided: bool,
) -> None:  # fmt: skip
    """Rotates `top`, and leaves the product of the rotations in `vectors`.

    `report` is a flag to raise if there was work to do, or else the exception for work that is left at the end.
    """
    team = Team(seating, count, top)
    sweep, a = _Sweep(team, n, bool(vectors)), team.held
    for i, j in team.cells(sweep.below * (2 if vectors else 1), sweep.below):
        a[i, j] = k.cast(k.where(i == j + sweep.below, 1.0, 0.0), team.type)
    team.sync()
    team.load(top, n, n)
    team.sync()
    unsettled = k.var(False)
    with k.loop(sweeps):
        unsettled.value = False
        for pair in sweep.pairs():
            unsettled.value |= sweep.one_sided(*pair) if one_sided else sweep.two_sided(*pair, gram)
        # Invocations that meet at barriers must all leave the loop in the same sweep.
        together = 1 if team.unrolled else k.group_size()
        k.break_if(~k.group_reduce([unsettled.value], lambda x, y: [x[0] | y[0]], together)[0])
        if isinstance(report, Buffer):
            report[0] = 1
    if not isinstance(report, Buffer):
        with k.when(unsettled.value & team.present):
            k.fault(report, NO_CONVERGENCE, team.index)
        team.store(top, n, n)
    if vectors:
        team.store(vectors, n, n, lambda i, j: a[sweep.below + i, j])


def _seat(target: k.Target, element: k.Element, n: int, vectors: bool = True) -> Seating | None:
    room = capacity(target, max(n, 2))
    tables = power_of_two(room // 2)
    helpers = min(power_of_two(ceil_div(room, _ROWS_A_LANE)), max(1, target.group_size() // tables))
    return in_shared(target, element, room * (1 + vectors), room, tables * helpers) if n <= 2 * PANEL else None


def is_small(target: k.Target, element: k.Element, n: int) -> bool:
    return _seat(target, element, n) is not None


def _launch(
    plan: Plan,
    top: View,
    vectors: View | None,
    sweeps: int,
    gram: bool,
    report: View | type[Exception],
    one_sided: bool,
) -> None:
    n = top.shape[-1]
    seating = in_registers(plan.target, top, 2 * n * n) if n <= _UNROLL_TO else None
    seating = seating or _seat(plan.target, top.element, n, vectors is not None)
    assert seating
    work = min(sweeps, _USUAL_SWEEPS) * n * (8 + 2 * n * n // seating.lanes)
    launch(
        plan, jacobi, seating, work, [top, vectors], [n], sweeps, flag(gram), report, varies=True, one_sided=one_sided
    )


def halves(work: View) -> tuple[View, View | None]:
    n = work.shape[-1]
    return work.narrow(1, 0, n), work.narrow(1, n, n) if work.shape[1] > n else None


def converge(plan: Plan, work: View, one_sided: bool, error: type[Exception]) -> None:
    """For small matrices."""
    if work.numel:
        _launch(plan, *halves(work), MOST_SWEEPS, False, error, one_sided)


@dataclasses.dataclass(frozen=True)
class Tournament:
    """A large matrix's blocks of `width` columns. Those past its edge are zero."""

    width: int
    turns: int

    @classmethod
    def of(cls, target: k.Target, element: k.Element, n: int) -> Tournament:
        width = next(size // 2 for size in (PANEL, PANEL // 2) if is_small(target, element, size))
        return cls(width, (ceil_div(n, width) - 1) | 1)


class _Round(NamedTuple):
    """One turn of a large matrix's tournament, as a kernel's argument."""

    turn: Value
    last: Size
    n: Size
    width: int

    def column(self, table: Value, i: Size) -> tuple[Value, Value]:
        """Where column i of a table's two blocks is, and whether there is one. If not, any that can be read."""
        p, q = _opponents(self.turn, table, self.last)
        column = k.where(i < self.width, p, q) * self.width + i % self.width
        return k.least(column, self.n - 1), column < self.n


def _inner_product(at: Values, row: Value, work: Strided, now: _Round) -> tuple[Value, Value]:
    (i, has_i), (j, has_j) = (now.column(at[1], each) for each in at[2:])
    return k.conj(work.get((at[0], row, i))) * work.get((at[0], row, j)), has_i & has_j


def turn_blocks(
    work: Strided,
    rotations: Buffer,
    now: _Round,
    rows: Value,
    parts: QuickDivisor,
    tables: QuickDivisor,
) -> None:
    """An invocation multiplies one row of a table's two blocks by their rotation, in place.

    The identity's part is added last, so that a small rotation rounds each element only once.
    """
    size = 2 * now.width
    pair, part = divmod(k.group_id(), parts)
    batch, table = divmod(pair, tables)
    rotation = k.shared(work.buffer.type, size * size, 4)
    for cell in steps(k.local_id(), size * size, k.group_size()):
        x = rotations[pair * (size * size) + cell]
        rotation[cell] = x - k.cast(cell % (size + 1) == 0, x.type)
    k.barrier()
    row = part * k.group_size() + k.local_id()
    with k.when(row < rows):
        places = [now.column(table, i) for i in range(size)]
        old = [k.where(inside, work.get((batch, row, column)), 0.0) for column, inside in places]
        with k.loop(size) as j:
            terms = [x * y for x, y in zip(old, rotation.load(j * size, size))]
            column, inside = now.column(table, j)
            with k.when(inside):
                work.put((batch, row, column), sum(terms[1:], terms[0]) + work.get((batch, row, column)))


def orthogonalise(plan: Plan, work: View) -> None:
    """A large matrix's many rotations are no longer quite orthogonal. One step of Newton and Schulz mends that."""
    _, rotations = halves(work)
    assert rotations
    rough, defect = (column_major(plan, rotations.shape, work.element) for _ in range(2))
    copy(plan, rough, rotations)
    subtract_product(plan, identity(plan, defect), conjugated(plan, rough).transpose(), rough)
    matmul(plan, rotations, rough, defect, alpha=0.5, addend=rough)


def restart(plan: Plan, work: View, original: View) -> None:
    """Undoes the rounding that a large matrix has gathered, by applying all its rotations anew in one product."""
    orthogonalise(plan, work)
    top, rotations = halves(work)
    assert rotations
    matmul(plan, top, original, rotations)


def play_round(plan: Plan, work: View, unsettled: View, turn: k.Late) -> None:
    """For large matrices, which always have a second half. Raises the flag if there was work to do."""
    count, _, n = work.shape
    tournament = Tournament.of(plan.target, work.element, n)
    now = _Round(k.passed(k.Scalar(turn, k.i32)), tournament.turns, n, k.Const(tournament.width))
    tables, size = tournament.turns // 2 + 1, 2 * tournament.width
    small, rotations = (column_major(plan, (count, tables, size, size), work.element) for _ in range(2))
    fold(plan, Sum(work.element.type), [small], n, _inner_product, Strided.of(work), now, adjacent=True)
    _launch(plan, small, rotations, _SWEEPS_A_ROUND, True, unsettled, one_sided=False)
    group = plan.target.group_size(128)
    parts = ceil_div(2 * n, group)
    args = Strided.of(work), rotations, now, 2 * n, k.Divisor(parts), k.Divisor(tables)
    plan.launch(turn_blocks, count * tables * parts, group, *args, cost=size * size)
