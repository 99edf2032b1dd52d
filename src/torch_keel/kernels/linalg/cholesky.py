"""Cholesky factorisation."""

from __future__ import annotations

import functools

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.kernels.general.elementwise import fill
from torch_keel.kernels.linalg.diagonals import first_failure
from torch_keel.kernels.linalg.matrices import (
    PANEL,
    WIDE_FROM,
    Matrices,
    block,
    conjugated,
    count_of,
    panels,
    subtract_product,
    triangle,
)
from torch_keel.kernels.linalg.numbers import root_and_inverse
from torch_keel.kernels.linalg.seating import Seating, in_subgroup, launch, seat
from torch_keel.kernels.linalg.subgroups import cholesky_by_rows, cholesky_panel
from torch_keel.kernels.linalg.team import Team, less_products, steps
from torch_keel.kernels.linalg.triangular import solve_triangular
from torch_keel.lang import Size, Value
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def cholesky(
    count: Value, source: Matrices, factor: Matrices, info: Matrices | None, n: Size, *, seating: Seating
) -> None:
    team = Team(seating, count, source)
    a = team.held
    team.load(source, n, n)
    team.sync()
    failed = k.var(k.const(0, k.i32))
    for j in steps(0, n):
        for i in team.share(j, n):
            a[i, j] = less_products(a[i, j], 0, j, lambda p: (a[i, p], k.conj(a[j, p])))
        team.sync()
        root, inverse, positive = root_and_inverse(a[j, j])
        failed.value = k.where((failed.value == 0) & ~positive, j + 1, failed.value)
        team.sync()
        for i in team.share(j, n):
            a[i, j] = k.cast(k.where(i == j, root, a[i, j] * inverse), team.type)
        team.sync()
    team.store(factor, n, n, lambda i, j: k.where(i >= j, a[i, j], k.const(0, team.type)))
    if info:
        with k.when(team.leader):
            info.at(team.index)[0, 0] = failed.value


def _trips(n: int, lanes: int) -> int:
    return n * (n // 2 + 6) * ceil_div(n, lanes)


def _in_one_kernel(plan: Plan, target: View, a: View, info: View | None) -> bool:
    trips = functools.partial(_trips, a.shape[-1])
    if seating := seat(plan, a, trips, by_rows=True):
        views = [a, target, info and info.unsqueeze(-1).unsqueeze(-1)]
        kernel = cholesky_by_rows if seating.home == "subgroup" else cholesky
        launch(plan, kernel, seating, trips(seating.lanes), views, [a.shape[-1]])
    return seating is not None


def _update(plan: Plan, a: View, below: View) -> None:
    rest = a.shape[-1] - below.shape[-2], a.shape[-1]
    subtract_product(plan, block(a, rest, rest), below, conjugated(plan, below).transpose())


def _factor_by_subgroups(plan: Plan, a: View, seating: Seating) -> None:
    """Two launches for each panel, not three: its corner is left alone, and all corners are factorised at the end."""
    n, width = a.shape[-1], seating.lanes
    last = (n - 1) // width * width
    for start in range(0, last, width):
        own = start, start + width
        below = block(a, (start + width, n), own)
        parts = ceil_div(below.shape[-2], width)
        count = count_of(a) * parts
        args = count, Matrices.of(block(a, own, own)), Matrices.of(below), below.shape[-2], k.Divisor(parts)
        groups = ceil_div(count, seating.teams)
        plan.launch(cholesky_panel, groups, seating.size, *args, cost=2 * width * width, seating=seating)
        _update(plan, a, below)
    *batch, row, column = a.strides
    corners = a.restride((*a.shape[:-2], last // width, width, width), (*batch, width * (row + column), row, column))
    _factor_in_place(plan, corners)
    _factor_in_place(plan, block(a, (last, n), (last, n)))


def _factor_in_place(plan: Plan, a: View) -> None:
    """Leaves rubbish above the diagonal."""
    n, width = a.shape[-1], min(PANEL, plan.target.subgroup_size)
    if _in_one_kernel(plan, a, a, None):
        return
    if width < n <= WIDE_FROM and (seating := in_subgroup(plan.target, a.element, width, 2 * width)):
        _factor_by_subgroups(plan, a, seating)
        return
    for start, stop in panels(n, halve=True):
        own = start, stop
        _factor_in_place(plan, corner := block(a, own, own))
        if stop < n:
            below = block(a, (stop, n), own)
            solve_triangular(plan, conjugated(plan, corner), below.transpose(), upper=False)
            _update(plan, a, below)


def factor(plan: Plan, target: View, a: View, info: View) -> None:
    """The lower factor, from a's lower triangle."""
    if not a.numel:
        fill(plan, info, 0)
    elif not _in_one_kernel(plan, target, a, info):
        _factor_in_place(plan, triangle(plan, target, a, upper=False))
        triangle(plan, target, target, upper=False)
        first_failure(plan, info, target, positive=True)


def substitute(plan: Plan, factor: View, x: View, upper: bool) -> View:
    """Replaces x by the solution with the factorised matrix. Batches broadcast to x's."""
    shape = (*x.shape[:-2], *factor.shape[-2:])
    plain, adjoint = factor.expand(shape), conjugated(plan, factor).transpose().expand(shape)
    solve_triangular(plan, adjoint if upper else plain, x, upper=False)
    return solve_triangular(plan, plain if upper else adjoint, x, upper=True)
