"""Triangular solves."""

from __future__ import annotations

from torch_keel import lang as k
from torch_keel.kernels.general.elementwise import for_each
from torch_keel.kernels.linalg.matrices import PANEL, Matrices, Matrix, block, count_of, flag, panels, subtract_product
from torch_keel.kernels.linalg.numbers import quotient
from torch_keel.kernels.linalg.seating import capacity
from torch_keel.kernels.linalg.team import steps
from torch_keel.lang import Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _substitute(
    at: Values, triangles: Matrices, sides: Matrices, n: Value, upper: Value, unit: Value, room: int
) -> None:
    """An invocation solves for one column. An upper triangle is a lower one read backwards.

    What is left of the column moves up a register at each step, so the loop need not be unrolled.
    """
    a, b = triangles.at(at[0]), sides.at(at[0])
    last, sign = k.where(upper, n - 1, 0), k.where(upper, -1, 1)
    a = Matrix(a.buffer, a.start + last * (a.row + a.column), sign * a.row, sign * a.column)
    b = Matrix(b.buffer, b.start + last * b.row + at[1] * b.column, sign * b.row, 0)
    rest = k.var([b[k.least(i, n - 1), 0] for i in range(room)])
    for j in steps(0, n):
        column = [a[k.least(j + i, n - 1), j] for i in range(room)]
        head, *tail = rest.value
        b[j, 0] = x = k.where(unit, head, quotient(head, column[0]))
        rest.value = [*(k.fma(-factor, x, y) for factor, y in zip(column[1:], tail)), x]


def solve_triangular(plan: Plan, a: View, b: View, upper: bool, unit: bool = False) -> View:
    """Replaces b by the solution of a x = b. Only one triangle of `a` is read, and it has b's batch shape."""
    n, columns = b.shape[-2:]
    if not b.numel:
        return b
    if n <= PANEL:
        room = capacity(plan.target, n)
        args = Matrices.of(a), Matrices.of(b), n, flag(upper), flag(unit), k.Const(room)
        for_each(plan, _substitute, (count_of(b), columns), *args, cost=n * (2 * room + 8))
        return b
    ranges = panels(n, wide=columns > PANEL)
    for own in reversed(ranges) if upper else ranges:
        known = solve_triangular(plan, block(a, own, own), block(b, own, (0, columns)), upper, unit)
        rest = (0, own[0]) if upper else (own[1], n)
        subtract_product(plan, block(b, rest, (0, columns)), block(a, rest, own), known)
    return b
