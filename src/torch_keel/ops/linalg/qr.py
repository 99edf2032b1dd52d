"""QR factorisation, and products with its reflections."""

from __future__ import annotations

from torch_keel.bridge.checks import require
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.elementwise import copy, reshaped
from torch_keel.kernels.linalg import householder
from torch_keel.kernels.linalg.matrices import column_major, conjugated, count_of, identity, stored, triangle
from torch_keel.ops.linalg import checks
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def flat(plan: Plan, view: View, axes: int = 2) -> View:
    """With one batch axis before its last `axes`. New memory never needs a copy for that."""
    return reshaped(plan, view, count_of(view if axes == 2 else view.unsqueeze(-1)), *view.shape[-axes:])


def _multiply(plan: Plan, c: View, vectors: View, taus: View, adjoint: bool = False) -> View:
    householder.multiply(plan, flat(plan, c), flat(plan, vectors), flat(plan, taus, 1), adjoint)
    return c


def _first_columns(plan: Plan, q: View, vectors: View, taus: View) -> View:
    identity(plan, flat(plan, q))
    return _multiply(plan, q, vectors, taus)


@planned("geqrf")
def geqrf(plan: Plan, a: View) -> tuple[View, View]:
    checks.matrix("torch.geqrf", a)
    factors = copy(plan, column_major(plan, a.shape, a.element), a)
    taus = plan.empty((*a.shape[:-2], min(a.shape[-2:])), a.element)
    householder.factor(plan, flat(plan, factors), flat(plan, taus, 1))
    return factors, taus


@planned("linalg_qr")
def qr(plan: Plan, a: View, mode: str = "reduced") -> tuple[View, View]:
    checks.matrix("linalg.qr", a)
    known = mode in ("reduced", "r", "complete")
    require(
        known, f"qr received unrecognized mode '{mode}' but expected one of 'reduced' (default), 'r', or 'complete'"
    )
    *batch, m, n = a.shape
    inner = m if mode == "complete" else min(m, n)
    q = plan.empty((0,), a.element) if mode == "r" else column_major(plan, (*batch, m, inner), a.element)
    r = column_major(plan, (*batch, inner, n), a.element)
    factors, taus = geqrf(plan, a)
    if mode != "r":
        _first_columns(plan, q, factors, taus)
    return q, triangle(plan, r, factors, upper=True)


def _check_reflections(op: str, vectors: View, taus: View) -> None:
    require(vectors.ndim >= 2, f"{op}: input must have at least 2 dimensions.")
    checks.matrix(op, vectors, "input")
    require(
        vectors.ndim - taus.ndim == 1,
        f"{op}: Expected tau to have one dimension less than input, "
        f"but got tau.ndim equal to {taus.ndim} and input.ndim is equal to {vectors.ndim}",
    )
    require(
        taus.shape[:-1] == vectors.shape[:-2],
        f"{op}: Expected batch dimensions of tau to be equal to input.shape[:-2], but got {list(taus.shape[:-1])}",
    )
    checks.same_dtype(op, vectors, taus, "input and tau")


@planned("linalg_householder_product")
def householder_product(plan: Plan, vectors: View, taus: View) -> View:
    op = "torch.linalg.householder_product"
    _check_reflections(op, vectors, taus)
    m, n = vectors.shape[-2:]
    require(m >= n, f"{op}: input.shape[-2] must be greater than or equal to input.shape[-1]")
    require(n >= taus.shape[-1], f"{op}: input.shape[-1] must be greater than or equal to tau.shape[-1]")
    return _first_columns(plan, column_major(plan, vectors.shape, vectors.element), vectors, taus)


@planned("ormqr")
def ormqr(plan: Plan, vectors: View, taus: View, other: View, left: bool = True, transpose: bool = False) -> View:
    op, axis = "torch.ormqr", -2 if left else -1
    _check_reflections(op, vectors, taus)
    checks.matrix(op, other, "other")
    checks.same_dtype(op, vectors, other, "input and other")
    require(other.shape[axis] == vectors.shape[-2], f"{op}: other.shape[{axis}] must be equal to input.shape[-2]")
    require(
        taus.shape[-1] <= min(vectors.shape[-2:]),
        f"{op}: tau.shape[-1] must be equal to min(other.shape[{axis}], input.shape[-1]), but got {taus.shape[-1]}",
    )
    require(
        other.shape[:-2] == vectors.shape[:-2],
        f"{op}: Expected batch dimensions of other to be equal to input.shape[:-2], but got {list(other.shape[:-2])}",
    )
    result, vectors = copy(plan, column_major(plan, other.shape, other.element), other), stored(plan, vectors)
    if left:
        return _multiply(plan, result, vectors, taus, transpose)
    # C Q is the transpose of Q^T C^T, and Q^T is the adjoint of the conjugate reflections' product.
    taus = conjugated(plan, taus.unsqueeze(-1)).select(-1, 0)
    _multiply(plan, result.transpose(), conjugated(plan, vectors), taus, not transpose)
    return result
