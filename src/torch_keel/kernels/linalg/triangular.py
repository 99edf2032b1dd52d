"""Triangular solves."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.kernels.general.elementwise import for_each
from torch_keel.kernels.linalg.matrices import PANEL, Matrices, Matrix, block, count_of, flag, panels, subtract_product
from torch_keel.kernels.linalg.numbers import quotient
from torch_keel.kernels.linalg.seating import capacity
from torch_keel.kernels.linalg.team import steps
from torch_keel.lang import QuickDivisor, Size, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


class _System(NamedTuple):
    """Triangles of up to `room` rows, and their right-hand sides."""

    triangles: Matrices
    sides: Matrices
    n: Value
    upper: Value
    unit: Value
    room: int

    def lower(self, index: Value, column: Value) -> tuple[Matrix, Matrix]:
        """One triangle and one column of its sides. An upper triangle is a lower one read backwards."""
        a, b = self.triangles.at(index), self.sides.at(index)
        last, sign = k.where(self.upper, self.n - 1, 0), k.where(self.upper, -1, 1)
        a = Matrix(a.buffer, a.start + last * (a.row + a.column), sign * a.row, sign * a.column)
        return a, Matrix(b.buffer, b.start + last * b.row + column * b.column, sign * b.row, 0)

    def solve(self, b: Matrix, column_of: Callable[[Size], Values]) -> None:
        """`column_of` gives a column of the triangle from the diagonal down.

        What is left of `b` moves up a register at each step, so the loop need not be unrolled.
        """
        rest = k.var([b[k.least(i, self.n - 1), 0] for i in range(self.room)])
        for j in steps(0, self.n):
            (pivot, *factors), (head, *tail) = column_of(j), rest.value
            b[j, 0] = x = k.where(self.unit, head, quotient(head, pivot))
            rest.value = [*(k.fma(-factor, x, y) for factor, y in zip(factors, tail)), x]


def _substitute(at: Values, system: _System) -> None:
    """An invocation solves for one column."""
    a, b = system.lower(*at)
    system.solve(b, lambda j: [a[k.least(j + i, system.n - 1), j] for i in range(system.room)])


def substitute_together(system: _System, columns: Value, parts: QuickDivisor) -> None:
    """The same for a workgroup that has one triangle. It is fetched at once, so that no step waits for memory."""
    index, part = divmod(k.group_id(), parts)
    column, last, room = part * k.group_size() + k.local_id(), system.n - 1, system.room
    (a, b), held = system.lower(index, column), k.shared(system.triangles.buffer.type, room * room, 4)
    cells = [k.least(k.local_id() + first, room * room - 1) for first in range(0, room * room, k.group_size())]
    found = [a[k.least(cell // room + cell % room, last), k.least(cell // room, last)] for cell in cells]
    for cell, x in zip(cells, found):
        held[cell] = x
    k.barrier()
    with k.when(column < columns):
        system.solve(b, lambda j: held.load(j * room, room))


def _in_one_kernel(plan: Plan, a: View, b: View, upper: bool, unit: bool) -> None:
    target, (n, columns) = plan.target, b.shape[-2:]
    room, size = capacity(target, n), target.group_size(64)
    flags = k.passed(flag(upper)), k.passed(flag(unit))
    system = _System(Matrices.of(a), Matrices.of(b), k.passed(n), *flags, k.Const(room))
    cost = n * (2 * room + 8)
    if target.emulated or room < 8 or (columns < size // 2 and count_of(b) > 4 * target.parallel):
        for_each(plan, _substitute, (count_of(b), columns), system, cost=cost)
    else:
        parts = ceil_div(columns, size)
        plan.launch(substitute_together, count_of(b) * parts, size, system, columns, k.Divisor(parts), cost=cost)


def solve_triangular(plan: Plan, a: View, b: View, upper: bool, unit: bool = False) -> View:
    """Replaces b by the solution of a x = b. Only one triangle of `a` is read, and it has b's batch shape."""
    n, columns = b.shape[-2:]
    if not b.numel:
        return b
    if n <= PANEL:
        _in_one_kernel(plan, a, b, upper, unit)
        return b
    ranges = panels(n, wide=columns > PANEL)
    for own in reversed(ranges) if upper else ranges:
        known = solve_triangular(plan, block(a, own, own), block(b, own, (0, columns)), upper, unit)
        rest = (0, own[0]) if upper else (own[1], n)
        subtract_product(plan, block(b, rest, (0, columns)), block(a, rest, own), known)
    return b
