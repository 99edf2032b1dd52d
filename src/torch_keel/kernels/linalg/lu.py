"""LU factorisation with partial pivoting, and solving with it."""

from __future__ import annotations

import functools

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.kernels.general.elementwise import copy, elementwise, fill
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import ArgExtreme
from torch_keel.kernels.linalg import lu_panel, matrices
from torch_keel.kernels.linalg.diagonals import first_failure
from torch_keel.kernels.linalg.interchanges import interchange
from torch_keel.kernels.linalg.matrices import Matrices, block, column_major, flag, panels, subtract_product
from torch_keel.kernels.linalg.numbers import first_largest, multiplier, pivot_key, quotient, rough_size
from torch_keel.kernels.linalg.seating import Seating, launch, seat
from torch_keel.kernels.linalg.subgroups import lu_by_rows
from torch_keel.kernels.linalg.team import Team, less_products, steps
from torch_keel.kernels.linalg.triangular import solve_triangular
from torch_keel.lang import Size, Value
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _eliminate(team: Team, j: Size, rows: Size, columns: Size, pivoting: Value) -> tuple[Value, Value]:
    """A step of Crout's method, which writes each element once. Gives the pivot's row and the pivot."""
    a, bits = team.held, k.signed(team.type.real)
    best = k.var((k.const(-1, bits), k.cast(j, k.i32)))
    for i in team.share(j, rows):
        a[i, j] = x = less_products(a[i, j], 0, j, lambda p: (a[i, p], a[p, j]))
        size = pivot_key(x)
        best.value = k.where(size > best.value[0], (size, k.cast(i, k.i32)), best.value)
    row = k.where(pivoting, k.group_reduce(best.value, first_largest, team.lanes)[1], j)
    team.swap_rows(j, row, rows, columns)
    pivot = a[j, j]
    for i in team.share(j + 1, rows):
        a[i, j] = multiplier(a[i, j], pivot)
    for c in team.share(j + 1, columns):
        a[j, c] = less_products(a[j, c], 0, j, lambda p: (a[j, p], a[p, c]))
    team.sync()
    return row, pivot


def lu(
    count: Value, source: Matrices, factors: Matrices | None, pivots: Matrices | None, info: Matrices | None,
    sides: Matrices | None, solution: Matrices | None, m: Size, n: Size, extra: Size, first: Value, pivoting: Value,
    *, seating: Seating,
) -> None:  # fmt: skip
    """Right-hand sides, or else the identity, ride along as `extra` columns. Any output may be None."""
    team = Team(seating, count, source)
    a = team.held
    team.load(source, m, n)
    if sides:
        team.load(sides, n, extra, left=n)
    elif solution:
        for i, j in team.cells(n, n):
            a[i, n + j] = k.cast(k.where(i == j, 1.0, 0.0), team.type)
    team.sync()
    failed = k.var(k.const(0, k.i32))
    for j in steps(0, k.least(m, n)):
        row, pivot = _eliminate(team, j, m, n + extra, pivoting)
        failed.value = k.where((failed.value == 0) & (pivot == 0), j + 1, failed.value)
        if pivots:
            with k.when(team.leader):
                pivots.at(team.index)[j, 0] = first + row + 1
    if info:
        with k.when(team.leader):
            info.at(team.index)[0, 0] = failed.value
    if factors:
        team.store(factors, m, n)
    if solution:
        for c in team.share(n, n + extra):
            for step in steps(0, n):
                i = n - 1 - step
                rest = less_products(a[i, c], i + 1, n, lambda p: (a[i, p], a[p, c]))
                a[i, c] = quotient(rest, a[i, i])
        team.sync()
        team.store(solution, n, extra, lambda i, j: a[i, n + j])


def _trips(m: int, n: int, extra: int, lanes: int) -> int:
    depth = min(m, n)
    return depth * (depth // 2 + 4) * sum(ceil_div(size, lanes) for size in (m, n + extra, extra))


def _in_one_kernel(
    plan: Plan, a: View, factors: View | None, pivots: View | None, info: View | None,
    sides: View | None = None, solution: View | None = None, first: int = 0, pivoting: bool = True,
) -> bool:  # fmt: skip
    """Does the work, if the matrices are small enough."""
    (m, n), extra = a.shape[-2:], solution.shape[-1] if solution else 0
    trips = functools.partial(_trips, m, n, extra)
    seating = seat(plan, a, trips, extra, in_place=a is factors, by_rows=True)
    if seating:
        views = [
            a,
            factors,
            pivots and pivots.unsqueeze(-1),
            info and info.unsqueeze(-1).unsqueeze(-1),
            sides,
            solution,
        ]
        kernel = lu_by_rows if seating.home == "subgroup" else lu
        launch(
            plan, kernel, seating, trips(seating.lanes), views, [m, n, extra], k.Scalar(first, k.i32), flag(pivoting)
        )
    return seating is not None


def _pivot_number(size: Value, row: Value, first: Value) -> Value:
    return k.cast(row + first + 1, k.i32)


def _factor_column(plan: Plan, a: View, pivots: View, first: int, pivoting: bool) -> None:
    """A column too long for one workgroup."""
    if pivoting:
        reducer = ArgExtreme(a.element.type.real, True)
        reduce(plan, reducer, [pivots], [a], [-2], prepare=rough_size, finish=_pivot_number, args=[first])
        interchange(plan, a, pivots, first=first)
    else:
        fill(plan, pivots, first + 1)
    below = a.narrow(-2, 1, a.shape[-2] - 1)
    elementwise(plan, multiplier, [below], [below, a.narrow(-2, 0, 1)])


def _factor_in_place(plan: Plan, a: View, pivots: View, first: int, pivoting: bool) -> None:
    """`a` starts at row `first` of the matrix that the pivots count in."""
    m, n = a.shape[-2:]
    spread = lu_panel.spread_of(plan.target, a) if n <= m else None
    if spread and n <= spread.columns:
        lu_panel.factor(plan, a, pivots, first, pivoting, spread)
        return
    if not spread and _in_one_kernel(plan, a, a, pivots, None, first=first, pivoting=pivoting):
        return
    if n == 1:
        _factor_column(plan, a, pivots, first, pivoting)
        return
    for start, stop in panels(min(m, n), halve=n <= m):
        own, below, right = (start, stop), (stop, m), (stop, n)
        chosen = pivots.narrow(-1, start, stop - start)
        _factor_in_place(plan, block(a, (start, m), own), chosen, first + start, pivoting)
        interchange(plan, block(a, (start, m), (0, n)), chosen, first=first + start, skip=own)
        solve_triangular(plan, block(a, own, own), block(a, own, right), upper=False, unit=True)
        subtract_product(plan, block(a, below, right), block(a, below, own), block(a, own, right))


def _outputs(plan: Plan, a: View) -> tuple[View, View]:
    return column_major(plan, a.shape, a.element), plan.empty((*a.shape[:-2], min(a.shape[-2:])), k.int32)


def factor(plan: Plan, a: View, info: View | None = None, pivoting: bool = True) -> tuple[View, View]:
    """Gives L and U in one matrix, and the pivots, as LAPACK does."""
    factors, pivots = _outputs(plan, a)
    if not a.numel:
        if info:
            fill(plan, info, 0)
    elif not _in_one_kernel(plan, a, factors, pivots, info, pivoting=pivoting):
        _factor_in_place(plan, copy(plan, factors, a), pivots, 0, pivoting)
        if info:
            first_failure(plan, info, factors)
    return factors, pivots


def substitute(
    plan: Plan, factors: View, pivots: View, x: View, transposed: bool = False, trusted: bool = True
) -> View:
    """Replaces x by the solution with the factorised matrix, or with its transpose. Batches broadcast to x's."""
    batch, n = x.shape[:-2], x.shape[-2]
    factors, pivots = factors.expand((*batch, n, n)), pivots.expand((*batch, n))
    if transposed:
        solve_triangular(plan, factors.transpose(), x, upper=False)
        solve_triangular(plan, factors.transpose(), x, upper=True, unit=True)
        interchange(plan, x, pivots, backwards=True, trusted=trusted)
    else:
        interchange(plan, x, pivots, trusted=trusted)
        solve_triangular(plan, factors, x, upper=False, unit=True)
        solve_triangular(plan, factors, x, upper=True)
    return x


def solve(plan: Plan, x: View, a: View, b: View | None, info: View, keep: bool = False) -> tuple[View, ...]:
    """Solves a x = b, or inverts `a` if there is no b. Gives the factors and pivots if they are to be kept."""
    n, columns = x.shape[-2:]
    b = b and b.expand(x.shape)
    if x.numel and a.shape[:-2] == x.shape[:-2] and columns <= max(n, 4):
        if seat(plan, a, functools.partial(_trips, n, n, columns), columns, by_rows=True):
            kept = _outputs(plan, a) if keep else ()
            _in_one_kernel(plan, a, kept[0] if kept else None, kept[1] if kept else None, info, b, x)
            return kept
    factors, pivots = factor(plan, a, info)
    if b:
        copy(plan, x, b)
    elif x.numel:
        matrices.identity(plan, x.view(matrices.count_of(x), n, n))
    substitute(plan, factors, pivots, x)
    return (factors, pivots) if keep else ()
