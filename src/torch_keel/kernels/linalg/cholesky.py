"""Cholesky factorisation."""

from __future__ import annotations

import functools
from typing import Any

from torch_keel import lang as k
from torch_keel.kernels.elementwise import fill
from torch_keel.kernels.layout import ceil_div
from torch_keel.kernels.linalg.diagonals import first_failure
from torch_keel.kernels.linalg.matrices import block, conjugated, panels, subtract_product, triangle
from torch_keel.kernels.linalg.numbers import real
from torch_keel.kernels.linalg.seating import Seating, launch, seat
from torch_keel.kernels.linalg.team import Team, less_products, steps
from torch_keel.kernels.linalg.triangular import solve_triangular
from torch_keel.lang import maths
from torch_keel.runtime.plan import Plan
from torch_keel.runtime.view import View


def cholesky(count: Any, source: Any, factor: Any, info: Any, n: Any, *, seating: Seating) -> None:
    """A diagonal element with no root stays as it is, which marks the failure."""
    team = Team(seating, count, source)
    a = team.held
    team.load(source, n, n)
    team.sync()
    failed = k.var(k.const(0, k.i32))
    for j in steps(0, n):
        for i in team.share(j, n):
            a[i, j] = less_products(a[i, j], 0, j, lambda p: (a[i, p], k.conj(a[j, p])))
        team.sync()
        square = real(a[j, j])
        positive = (square > 0) & ~k.isnan(square)
        failed.value = k.where((failed.value == 0) & ~positive, j + 1, failed.value)
        root = k.where(positive, maths.sqrt(square), square)
        inverse = maths.divide(k.const(1, root.type), k.where(positive, root, 1.0))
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
    if seating := seat(plan, a, trips):
        views = [a, target, info and info.unsqueeze(-1).unsqueeze(-1)]
        launch(plan, cholesky, seating, trips(seating.lanes), views, [a.shape[-1]])
    return seating is not None


def _factor_in_place(plan: Plan, a: View) -> None:
    """Leaves rubbish above the diagonal."""
    n = a.shape[-1]
    if _in_one_kernel(plan, a, a, None):
        return
    for start, stop in panels(n, halve=True):
        own, rest = (start, stop), (stop, n)
        _factor_in_place(plan, corner := block(a, own, own))
        if stop < n:
            below = block(a, rest, own)
            solve_triangular(plan, conjugated(plan, corner), below.transpose(), upper=False)
            subtract_product(plan, block(a, rest, rest), below, conjugated(plan, below).transpose())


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
