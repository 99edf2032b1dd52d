"""Triangular solves, and Cholesky factorisation with its solve and inverse."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.planning import operation, planned
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import copy, generate
from torch_keel.kernels.linalg import cholesky, triangular
from torch_keel.kernels.linalg.diagonals import first_failure
from torch_keel.kernels.linalg.matrices import column_major, count_of, identity, stored
from torch_keel.ops.linalg import checks
from torch_keel.ops.linalg.lu import checked, new_info
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _plan_solve(plan: Plan, a: View, b: View, upper: bool, left: bool, unit: bool) -> View:
    shape = checks.system("linalg.solve_triangular", a, b, left)
    x, a = copy(plan, column_major(plan, shape, b.element), b), stored(plan, a).expand((*shape[:-2], *a.shape[-2:]))
    if left:
        return triangular.solve_triangular(plan, a, x, upper, unit)
    triangular.solve_triangular(plan, a.transpose(), x.transpose(), not upper, unit)
    return x


_solve = operation(_plan_solve, "linalg_solve_triangular.planned")


@direct("linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    """PyTorch leaves lazy conjugates and negations to this op."""
    return _solve(a.resolve_conj().resolve_neg(), b.resolve_conj().resolve_neg(), upper, left, unitriangular)


@planned("triangular_solve")
def triangular_solve(
    plan: Plan, b: View, a: View, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[View, View]:
    checks.system("triangular_solve", a, b)
    x = _plan_solve(plan, a.transpose() if transpose else a, b, upper != transpose, True, unitriangular)
    return x, copy(plan, column_major(plan, (*x.shape[:-2], *a.shape[-2:]), a.element), a)


def _plan_cholesky(plan: Plan, a: View, upper: bool) -> tuple[View, View]:
    checks.square("linalg.cholesky", a)
    result, info = column_major(plan, a.shape, a.element), new_info(plan, a)
    cholesky.factor(plan, *((result.transpose(), a.transpose()) if upper else (result, a)), info)
    return result, info


_cholesky = operation(_plan_cholesky, "linalg_cholesky.planned")


@direct("linalg_cholesky_ex")
def cholesky_ex(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    return checked(_cholesky(a, upper), check_errors, "linalg.cholesky_ex")


@direct("cholesky")
def old_cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return checked(_cholesky(a, upper), True, "cholesky")[0]


@planned("cholesky_solve", "_cholesky_solve_helper")
def cholesky_solve(plan: Plan, b: View, factor: View, upper: bool = False) -> View:
    x = column_major(plan, checks.system("cholesky_solve", factor, b), b.element)
    return cholesky.substitute(plan, stored(plan, factor), copy(plan, x, b), upper)


def _hermitian_part(at: Any, a: Strided) -> Any:
    batch, i, j = at
    x = a.get(at) * 0.5 + k.conj(a.get((batch, j, i))) * 0.5
    return k.where(i == j, x.real, x)


def _plan_inverse(plan: Plan, factor: View, upper: bool) -> tuple[View, View]:
    checks.square("cholesky_inverse", factor)
    rough, result = (column_major(plan, factor.shape, factor.element) for _ in range(2))
    flat = count_of(factor), *factor.shape[-2:]
    identity(plan, rough.view(*flat))
    cholesky.substitute(plan, factor, rough, upper)
    generate(plan, _hermitian_part, [result.view(*flat)], Strided.of(rough.view(*flat)))
    return result, first_failure(plan, new_info(plan, factor), factor)


_inverse = operation(_plan_inverse, "cholesky_inverse.planned")


@direct("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return checked(_inverse(factor, upper), True, "cholesky_inverse")[0]
