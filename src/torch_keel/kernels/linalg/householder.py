"""QR factorisation by Householder reflections, as LAPACK stores them. Views here have exactly one batch axis."""

from __future__ import annotations

import functools

from torch_keel import lang as k
from torch_keel.kernels.gemm.matmul import matmul
from torch_keel.kernels.general.coordinates import Strided, ceil_div
from torch_keel.kernels.general.elementwise import elementwise, generate
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Extreme, Sum
from torch_keel.kernels.linalg.matrices import PANEL, Matrices, block, column_major, flag, panels, subtract_product
from torch_keel.kernels.linalg.numbers import quotient, rough_size, squared
from torch_keel.kernels.linalg.seating import Seating, launch, seat
from torch_keel.kernels.linalg.team import Held, Team, steps
from torch_keel.kernels.linalg.triangular import solve_triangular
from torch_keel.lang import Size, State, Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def scaled_square(x: Value, largest: Value) -> Value:
    return squared(quotient(x, k.where(largest == 0, 1.0, largest)))


def reflector(head: Value, largest: Value, squares: Value) -> State:
    """The reflection that zeroes a column below its `head`. The norm of that tail is largest * sqrt(squares).

    Gives the new head, LAPACK's tau, and two numbers to divide the tail by. All is scaled to near 1 first, since the
    columns of a rank-deficient matrix become so small that their products would underflow.
    """
    scale = k.maximum(largest, rough_size(head))
    unit = quotient(head, scale)
    new = k.copysign(maths.sqrt(squared(unit) + scaled_square(largest, scale) * squares), -head.real)
    done = (largest == 0) & (head.imag == 0 if isinstance(head, k.Complex) else True)
    reflected = new * scale, quotient(new - unit, new), scale, unit - new
    return k.where(done, (head, 0.0, 1.0, 1.0), reflected)


def divided(x: Value, scale: Value, divisor: Value) -> Value:
    return quotient(x, scale) / divisor


def _by_columns(m: int, n: int) -> bool:
    """Lanes take whole columns if there are enough. Otherwise they share each one, and must add up their parts."""
    return 2 * n >= m


def _reflect(
    team: Team, vectors: Held, j: Size, tau: Value, rows: Size, columns: tuple[Size, Size], by_columns: bool
) -> None:
    """Multiplies a range of columns by I - tau v v^H, where v is 1 at row j and column j of `vectors` below it."""
    a = team.held
    across, down = (team.share, steps) if by_columns else (steps, team.share)
    has_head = by_columns or team.lane == 0
    for c in across(*columns):
        partial = k.var(k.where(has_head, a[j, c], k.const(0, team.type)))
        for i in down(j + 1, rows):
            partial.value = k.fma(k.conj(vectors[i, j]), a[i, c], partial.value)
        weight = -tau * k.group_sum(partial.value, 1 if by_columns else team.lanes)
        for i in down(j + 1, rows):
            a[i, c] = k.fma(vectors[i, j], weight, a[i, c])
        with k.when(has_head):
            a[j, c] += weight
    team.sync()


def qr(
    count: Value, matrices: Matrices, taus: Matrices, m: Size, n: Size, *, seating: Seating, by_columns: bool
) -> None:
    team = Team(seating, count, matrices)
    a = team.held
    team.load(matrices, m, n)
    team.sync()
    for j in steps(0, k.least(m, n)):
        size, squares = k.var(0.0, team.type.real), k.var(0.0, team.type.real)
        for i in team.share(j + 1, m):
            size.value = k.maximum(size.value, rough_size(a[i, j]))
        (largest,) = k.group_reduce([size.value], lambda x, y: [k.maximum(x[0], y[0])], team.lanes)
        for i in team.share(j + 1, m):
            squares.value += scaled_square(a[i, j], largest)
        head, tau, *divisors = reflector(a[j, j], largest, k.group_sum(squares.value, team.lanes))
        team.sync()
        for i in team.share(j + 1, m):
            a[i, j] = divided(a[i, j], *divisors)
        with k.when(team.leader):
            a[j, j], taus.at(team.index)[j, 0] = head, tau
        team.sync()
        _reflect(team, a, j, k.conj(tau), m, (j + 1, n), by_columns)
    team.store(matrices, m, n)


def reflections(
    count: Value,
    matrices: Matrices,
    vectors: Matrices,
    taus: Matrices,
    m: Size,
    n: Size,
    depth: Size,
    *,
    seating: Seating,
    adjoint: bool,
    by_columns: bool,
) -> None:
    team = Team(seating, count, matrices)
    team.load(matrices, m, n)
    team.sync()
    for step in steps(0, depth):
        j = step if adjoint else depth - 1 - step
        tau = taus.at(team.index)[j, 0]
        _reflect(team, vectors.at(team.index), j, k.conj(tau) if adjoint else tau, m, (0, n), by_columns)
    team.store(matrices, m, n)


def _trips(m: int, n: int, depth: int, lanes: int) -> int:
    if _by_columns(m, n):
        return depth * (ceil_div(n, lanes) * (2 * m - depth + 3) + 3 * ceil_div(m, lanes) + 4)
    return depth * (n + 2) * (2 * ceil_div(m, lanes) + 3)


def _spelled_out(at: Values, vectors: Strided, taus: Strided, adjoint: Value) -> tuple[Value, Value]:
    batch, i, j = at
    v = k.where(i > j, vectors.get(at), k.where(i == j, k.const(1, vectors.buffer.type), 0.0))
    tau = taus.get((batch, j))
    return v, k.where(adjoint, k.conj(tau), tau) * k.conj(v)


def _new_scratch(plan: Plan, c: View, depth: int) -> list[View]:
    """Enough to multiply c, or any block of it, by some reflections."""
    (count, m, n), width = c.shape, min(depth, PANEL)
    shapes = (m, width), (m, width), (width, width), (width, n)
    return [column_major(plan, (count, *shape), c.element) for shape in shapes]


def multiply(
    plan: Plan, c: View, vectors: View, taus: View, adjoint: bool = False, scratch: list[View] | None = None
) -> View:
    """Replaces c by Q c, or by Q^H c."""
    (_, m, n), depth = c.shape, taus.shape[-1]
    if not c.numel or not depth:
        return c
    trips = functools.partial(_trips, m, n, depth)
    if seating := seat(plan, c, trips):
        views: list[View | None] = [c, vectors, taus.unsqueeze(-1)]
        launch(
            plan,
            reflections,
            seating,
            trips(seating.lanes),
            views,
            [m, n, depth],
            adjoint=adjoint,
            by_columns=_by_columns(m, n),
        )
        return c
    width, scratch = min(depth, PANEL), scratch or _new_scratch(plan, c, depth)
    starts = range(0, depth, width)
    for start in starts if adjoint else reversed(starts):
        # A panel's reflections together are I - V T^-1 Z, where Z = diag(tau) V^H, and T is a unit triangle of Z V.
        own, rows = (0, min(width, depth - start)), (0, m - start)
        v, z, t, weights = map(block, scratch, (rows, rows, own, own), (own, own, own, (0, n)))
        given = (
            Strided.of(block(vectors, (start, m), (start, start + own[1]))),
            Strided.of(taus.narrow(1, start, own[1])),
        )
        generate(plan, _spelled_out, [v, z], *given, flag(adjoint))
        part = block(c, (start, m), (0, n))
        matmul(plan, t, z.transpose(), v)
        matmul(plan, weights, z.transpose(), part)
        subtract_product(plan, part, v, solve_triangular(plan, t, weights, upper=not adjoint, unit=True))
    return c


def _factor_column(plan: Plan, a: View, taus: View) -> None:
    """A column too long for one workgroup."""
    (count, m, _), part = a.shape, a.element.type.real
    head, tail = a.narrow(1, 0, 1), a.narrow(1, 1, m - 1)
    largest, squares, scale = (plan.empty((count, 1, 1), k.holder(part)) for _ in range(3))
    divisor = plan.empty((count, 1, 1), a.element)
    reduce(plan, Extreme(part, True), [largest], [tail], [1], prepare=rough_size)
    reduce(plan, Sum(part), [squares], [tail, largest], [1], prepare=scaled_square)
    elementwise(plan, reflector, [head, taus.unsqueeze(-1), scale, divisor], [head, largest, squares], cost=40)
    elementwise(plan, divided, [tail], [tail, scale, divisor])


def factor(plan: Plan, a: View, taus: View, scratch: list[View] | None = None) -> None:
    """Leaves R on and above a's diagonal, and the reflections' vectors below it."""
    m, n = a.shape[1:]
    if not a.numel:
        return
    trips = functools.partial(_trips, m, n, min(m, n))
    if seating := seat(plan, a, trips, in_place=True):
        launch(plan, qr, seating, trips(seating.lanes), [a, taus.unsqueeze(-1)], [m, n], by_columns=_by_columns(m, n))
    elif n == 1:
        _factor_column(plan, a, taus)
    else:
        ranges = panels(min(m, n), halve=n <= m)
        scratch = scratch or _new_scratch(plan, a, ranges[0][1])
        for start, stop in ranges:
            panel, own = block(a, (start, m), (start, stop)), taus.narrow(1, start, stop - start)
            factor(plan, panel, own, scratch)
            multiply(plan, block(a, (start, m), (stop, n)), panel, own, adjoint=True, scratch=scratch)
