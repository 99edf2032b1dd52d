"""LU factorisation and what rests on it: solve, inv and determinants."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_keel import lang as k
from torch_keel.bridge import registry, tensors
from torch_keel.bridge.ask_cpu import on_stand_ins
from torch_keel.bridge.checks import require
from torch_keel.bridge.planning import operation, planned
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.elementwise import copy
from torch_keel.kernels.linalg import diagonals, lu, matrices
from torch_keel.kernels.linalg.interchanges import interchange
from torch_keel.kernels.linalg.matrices import column_major, conjugated, count_of, stored, triangle
from torch_keel.ops.linalg import checks
from torch_keel.ops.linalg.checks import raise_for
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import Shape, View

aten = torch.ops.aten


def new_info(plan: Plan, a: View) -> View:
    return plan.empty(a.shape[:-2], k.int32)


@functools.cache
def _factors_transposes(name: str) -> bool:
    """Whether the CPU's op hands its gradient the factors of a contiguous matrix's transpose. It varies by version."""

    def probe() -> bool:
        a = torch.tensor([[2.0, 1.0], [0.0, 1.0]], dtype=torch.float32, device="cpu")
        results = aten._linalg_solve_ex(a, a) if name == "solve" else getattr(aten, f"_linalg_{name}")(a)
        return bool(results[2 if name == "slogdet" else 1][0, 1] == 0)

    return on_stand_ins(probe)  # type: ignore[no-any-return]


def _is_transposed(name: str, a: View) -> bool:
    return a.is_contiguous and not a.element.type.is_complex and _factors_transposes(name)


def _new_solution(plan: Plan, shape: Shape, element: k.Element, left: bool) -> View:
    return column_major(plan, shape, element) if left and len(shape) > 1 else plan.empty(shape, element)


def _plan_factor(plan: Plan, a: View, pivot: bool) -> tuple[View, ...]:
    checks.matrix("torch.lu_factor", a)
    info = new_info(plan, a)
    return *lu.factor(plan, a, info, pivot), info


def _plan_solve(plan: Plan, a: View, b: View, left: bool, keep: bool) -> tuple[View, ...]:
    checks.square("linalg.solve", a)
    vector = checks.is_vector(a, b)
    require(
        left or not vector, "linalg.solve: Vector broadcasting of the left hand side is not supported for left=False"
    )
    b = b.unsqueeze(-1) if vector else b
    shape, info = checks.system("linalg.solve", a, b, left), new_info(plan, a)
    result = _new_solution(plan, shape[:-1] if vector else shape, a.element, left)
    x, b = (result.unsqueeze(-1) if vector else result, b) if left else (result.transpose(), b.transpose())
    transposed = _is_transposed("solve", a) if keep else not left
    if transposed != left:
        kept = lu.solve(plan, x, a.transpose() if transposed else a, b, info, keep)
    else:
        kept = lu.factor(plan, a.transpose() if transposed else a, info)
        lu.substitute(plan, *kept, copy(plan, x, b), transposed=True)
    return result, *kept, info


def _plan_inverse(plan: Plan, a: View) -> tuple[View, View]:
    checks.square("linalg.inv", a)
    result, info = column_major(plan, a.shape, a.element), new_info(plan, a)
    lu.solve(plan, result, a, None, info)
    return result, info


_factor = operation(_plan_factor, "linalg_lu_factor.planned")
_solve = operation(_plan_solve, "linalg_solve.planned")
_inverse = operation(_plan_inverse, "linalg_inv.planned")


def checked(results: tuple[Tensor, ...], check: bool, op: str) -> tuple[Tensor, ...]:
    if check:
        raise_for(results[-1], op)
    return results


@direct("linalg_lu_factor_ex")
def lu_factor_ex(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    return checked(_factor(a, pivot), check_errors, "torch.linalg.lu_factor_ex")


@direct("linalg_inv_ex")
def inv_ex(a: Tensor, *, check_errors: bool = False) -> Any:
    return checked(_inverse(a), check_errors, "linalg.inv_ex")


@direct("_linalg_solve_ex")
def solve_with_factors(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    return checked(_solve(a, b, left, True), check_errors, "torch.linalg.solve_ex")


@direct("linalg_solve_ex")
def solve_ex(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    return checked(_solve(a, b, left, False), check_errors, "torch.linalg.solve_ex")


def _solve_under_autograd(a: Tensor, b: Tensor, **options: bool) -> Any:
    """Only a gradient needs the factors, which take as much memory and time to write as the matrices do to read."""
    if tensors.are_recorded(a, b) or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        result, _, _, info = aten._linalg_solve_ex.default(a, b, **options)
        return result, info
    with torch._C._AutoDispatchBelowAutograd():
        return aten.linalg_solve_ex.default(a, b, **options)


registry.AUTOGRAD_OPS["linalg_solve_ex"] = _solve_under_autograd


def _check_pivots(op: str, factors: View, pivots: View) -> None:
    advice = "Did you properly pass the result of lu_factor?"
    require(pivots.element is k.int32, f"{op}: pivots should be a Tensor of scalar type torch.int32. {advice}")
    shape = (*factors.shape[:-2], min(factors.shape[-2:]))
    require(pivots.shape == shape, f"{op}: Expected pivots of shape {list(shape)}, not {list(pivots.shape)}. {advice}")


@planned("linalg_lu_solve")
def lu_solve(plan: Plan, factors: View, pivots: View, b: View, *, left: bool = True, adjoint: bool = False) -> View:
    result = _new_solution(plan, checks.system("linalg.lu_solve", factors, b, left), b.element, left)
    _check_pivots("linalg.lu_solve", factors, pivots)
    copy(plan, result, b)
    factors = conjugated(plan, factors) if adjoint else factors
    factors = stored(plan, factors)
    lu.substitute(plan, factors, pivots, result if left else result.transpose(), left == adjoint, trusted=False)
    return result


def _new_parts(plan: Plan, a: View, with_data: bool, with_pivots: bool) -> tuple[View, ...]:
    """P, L and U. Those that are not wanted are empty."""
    *batch, m, n = a.shape
    shapes, wanted = ((m, m), (m, min(m, n)), (min(m, n), n)), (with_pivots, with_data, with_data)
    return tuple(plan.empty((*batch, *shape) if want else (0,), a.element) for shape, want in zip(shapes, wanted))


def _unpack(plan: Plan, parts: tuple[View, ...], factors: View, pivots: View, trusted: bool) -> tuple[View, ...]:
    p, lower, upper = parts
    if p.numel:
        matrices.identity(plan, p.view(count_of(p), *p.shape[-2:]))
        interchange(plan, p, pivots, backwards=True, trusted=trusted)
    if lower.numel:
        triangle(plan, lower, factors, upper=False, unit=True)
        triangle(plan, upper, factors, upper=True)
    return parts


@planned("lu_unpack")
def lu_unpack(
    plan: Plan, factors: View, pivots: View, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[View, ...]:
    require(factors.ndim >= 2, f"torch.lu_unpack: Expected tensor with 2 or more dimensions. Got {list(factors.shape)}")
    if unpack_pivots:
        _check_pivots("torch.lu_unpack", factors, pivots)
    return _unpack(plan, _new_parts(plan, factors, unpack_data, unpack_pivots), factors, pivots, trusted=False)


@planned("linalg_lu")
def lu_in_parts(plan: Plan, a: View, *, pivot: bool = True) -> tuple[View, ...]:
    checks.matrix("linalg.lu", a)
    return _unpack(plan, _new_parts(plan, a, True, pivot), *lu.factor(plan, a, pivoting=pivot), trusted=True)


def _determinant(plan: Plan, name: str, a: View, elements: list[k.Element]) -> tuple[View, ...]:
    checks.square(f"linalg.{name}", a)
    factors = lu.factor(plan, a.transpose() if _is_transposed(name, a) else a)
    outputs = [plan.empty(a.shape[:-2], element) for element in elements]
    diagonals.determinant(plan, outputs, *factors)
    return *outputs, *factors


@planned("_linalg_det")
def det(plan: Plan, a: View) -> tuple[View, ...]:
    return _determinant(plan, "det", a, [a.element])


@planned("_linalg_slogdet")
def slogdet(plan: Plan, a: View) -> tuple[View, ...]:
    return _determinant(plan, "slogdet", a, [a.element, a.element.part or a.element])
