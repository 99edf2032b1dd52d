"""Symmetric and Hermitian matrices as L D L^T, with the pivots of Bunch and Kaufman, stored as LAPACK does.

D has blocks of one row or two. Both rows of a block of two have the same negative pivot. An interchange leaves the
columns before it alone. Views here have exactly one batch axis.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import for_each, generate
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import ArgExtreme, Extreme
from torch_keel.kernels.linalg.interchanges import interchange
from torch_keel.kernels.linalg.matrices import conjugated, flag
from torch_keel.kernels.linalg.numbers import multiplier, quotient, rough_size
from torch_keel.kernels.linalg.triangular import solve_triangular
from torch_keel.lang import Buffer, Size, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_ALPHA = (1 + 17**0.5) / 8  # it bounds the growth of elements alike for both sizes of block


class _Symmetric(NamedTuple):
    """Matrices that their lower triangles stand for."""

    lower: Strided
    hermitian: Value

    def mirrored(self, x: Value) -> Value:
        return k.where(self.hermitian, k.conj(x), x)

    def get(self, batch: Value, i: Size, j: Size) -> Value:
        x = self.lower.get([batch, k.greatest(i, j), k.least(i, j)])
        return k.where(self.hermitian & (i == j), x.real, k.where(i < j, self.mirrored(x), x))


def _solve_block(a: Value, b: Value, c: Value, d: Value, x: Value, y: Value) -> tuple[Value, Value]:
    """[[a, b], [c, d]]^-1 (x, y), where b and c are the largest."""
    a, x, d, y = a / b, x / b, d / c, y / c
    return (d * x - y) / (a * d - 1.0), (a * y - x) / (a * d - 1.0)


def _below_diagonal(at: Values, i: Value, a: _Symmetric, column: Value) -> Term:
    return k.where(i > column, rough_size(a.get(at[0], i, column)), 0.0), i >= column


def _beside_diagonal(at: Values, j: Value, a: _Symmetric, column: Value, rows: Buffer) -> Term:
    row = k.cast(rows[at[0]], k.index_type())
    return rough_size(a.get(at[0], row, j)), (j >= column) & (j != row)


def _choose(at: Values, a: _Symmetric, column: Value, found: list[Buffer], pivots: Strided, info: Buffer) -> Value:
    """Notes the pivots, and gives the block's size: 0 if this column is done already, or has nothing to eliminate."""
    (batch,), (in_column, row, in_row) = at, (each[at[0]] for each in found)
    row, own = k.cast(row, k.index_type()), rough_size(a.get(batch, column, column))
    is_done = pivots.get([batch, column]) != 0
    is_singular = ((own == 0) & (in_column == 0)) | k.isnan(own)
    is_large = (own >= _ALPHA * in_column) | (own >= _ALPHA * in_column * (in_column / in_row))
    stays = is_singular | is_large | (row == column)
    is_pair = ~stays & ~(rough_size(a.get(batch, row, row)) >= _ALPHA * in_row)
    with k.when(~is_done):
        pivots.put([batch, column], k.where(stays, column + 1, k.where(is_pair, -row - 1, row + 1)))
        with k.when(is_pair):
            pivots.put([batch, column + 1], -row - 1)
        with k.when(is_singular & (info[batch] == 0)):
            info[batch] = column + 1
    return k.where(is_done | is_singular, 0, k.where(is_pair, 2, 1))


def _eliminated(at: Values, a: _Symmetric, column: Value, pivots: Strided, sizes: Buffer) -> Value:
    batch, i, j = at
    size = k.cast(sizes[batch], k.index_type())
    result, last = k.var(a.lower.get(at, i >= j)), column + size - 1
    with k.when((size > 0) & (j >= column) & (i >= j)):
        other = k.cast(abs(pivots.get([batch, column])) - 1, k.index_type())

        def get(*cell: Value) -> Value:
            return a.get(batch, *(k.where(x == last, other, k.where(x == other, last, x)) for x in cell))

        # Row i of L is its part of the block's columns, times the block's inverse.
        corner = get(column, column), get(last, column), get(column, last), get(last, last)
        pair = _solve_block(*corner, get(i, column), get(i, last))
        first, second = k.where(size == 2, pair, (multiplier(get(i, column), corner[0]), 0.0))
        rest = get(i, j) - first * get(column, j) - second * get(last, j)
        rest = k.where(a.hermitian & (i == j), rest.real, rest)
        result.value = k.where(i <= last, get(i, j), k.where(j == column, first, k.where(j == last, second, rest)))
    return result.value


def eliminate(plan: Plan, lower: View, pivots: View, info: View, column: k.Late, hermitian: bool) -> View:
    """The matrices after the step at one column. The pivots and `info` start as zeros."""
    (count, n, _), part = lower.shape, lower.element.type.real
    a, now = _Symmetric(Strided.of(lower), k.passed(flag(hermitian))), k.Scalar(column, k.i32)
    in_column, rows, in_row, sizes = (plan.empty((count,), k.holder(each)) for each in (part, k.i64, part, k.i32))
    fold(plan, ArgExtreme(part, True), [in_column, rows], n, _below_diagonal, a, now)
    fold(plan, Extreme(part, True), [in_row], n, _beside_diagonal, a, now, rows)
    generate(plan, _choose, [sizes], a, now, [in_column, rows, in_row], Strided.of(pivots), info, cost=60)
    result = plan.empty(lower.shape, lower.element)
    generate(plan, _eliminated, [result], a, now, Strided.of(pivots), sizes, cost=100)
    return result


def _unit_triangle(at: Values, factors: Strided, sides: Strided) -> Value:
    batch, i, j = at
    return k.where(i > j + k.cast(sides.get([batch, j]) > 0, j.type), factors.get(at), 0.0)


def _interchange_earlier(at: Values, a: Strided, rows: Strided, sides: Strided, span: Values) -> None:
    """A column of L gets the interchanges of the blocks after its own."""
    (batch, j), (start, stop, n), own = at, span, rows.get(at)
    with k.when((own <= j) | (own > n)):
        k.fault(RuntimeError, "pivot {} is {}, but ldl_factor's lie between their own row and {}", j + 1, own, n)
    with k.loop(k.greatest(start, j + 1 + k.cast(sides.get(at) > 0, j.type)), stop) as i:
        other = k.cast(k.greatest(k.least(rows.get([batch, i]) - 1, n - 1), 0), j.type)
        mine, theirs = a.get([batch, i, j]), a.get([batch, other, j])
        a.put([batch, i, j], theirs)
        a.put([batch, other, j], mine)


def _divided_by_blocks(at: Values, d: _Symmetric, sides: Strided, x: Strided, n: Value) -> Value:
    batch, i, j = at
    partner = k.greatest(k.least(i + k.cast(sides.get([batch, i]), i.type), n - 1), 0)
    block = [d.get(batch, row, column) for row in (i, partner) for column in (i, partner)]
    paired = _solve_block(block[0], block[1], block[2], block[3], x.get(at), x.get([batch, partner, j]))[0]
    return k.where(partner == i, quotient(x.get(at), block[0]), paired)


def substitute(plan: Plan, x: View, factors: View, rows: View, sides: View, hermitian: bool) -> View:
    """The solution for right-hand sides x, which are overwritten.

    `rows` are the interchanges, as LU's pivots. `sides` says where the other row of each block is: 1, -1 or 0 rows on.
    """
    count, n, _ = factors.shape
    lower, result = plan.empty(factors.shape, factors.element), plan.empty(x.shape, x.element)
    generate(plan, _unit_triangle, [lower], Strided.of(factors), Strided.of(sides))
    for start in range(0, n, k.PASS_STEPS):
        span = start, min(n, start + k.PASS_STEPS), n
        arguments = *map(Strided.of, (lower, rows, sides)), span
        for_each(plan, _interchange_earlier, (count, n), *arguments, cost=8 * (span[1] - start))
    interchange(plan, x, rows, trusted=False)
    solve_triangular(plan, lower, x, upper=False, unit=True)
    blocks = _Symmetric(Strided.of(factors), k.passed(flag(hermitian)))
    generate(plan, _divided_by_blocks, [result], blocks, Strided.of(sides), Strided.of(x), n, cost=80)
    solve_triangular(plan, (conjugated(plan, lower) if hermitian else lower).transpose(), result, upper=True, unit=True)
    interchange(plan, result, rows, backwards=True, trusted=False)
    return result
