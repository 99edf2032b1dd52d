"""Hermitian eigenvalues and singular values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.checks import require
from torch_keel.bridge.planning import operation, planned
from torch_keel.bridge.registry import direct
from torch_keel.kernels.linalg import jacobi, spectral
from torch_keel.kernels.linalg.matrices import column_major, conjugated, identity
from torch_keel.ops.linalg import checks
from torch_keel.ops.linalg.qr import flat
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import Shape, View

_FEW_SWEEPS = 4  # so few gather no rounding that matters


def _plan_turns(plan: Plan, work: View) -> int:
    """The rounds in a sweep, or none if one kernel does all the sweeps."""
    n = work.shape[-1]
    small = not work.numel or jacobi.is_small(plan.target, work.element, n)
    return 0 if small else jacobi.Tournament.of(plan.target, work.element, n).turns


def _plan_guess(plan: Plan, work: View) -> View:
    original = column_major(plan, jacobi.halves(work)[0].shape, work.element)
    spectral.guess_rotations(plan, work, original)
    return original


_turns_of = operation(_plan_turns, "linalg_svd.turns")
_converge = operation(jacobi.converge, "linalg_svd.small")
_guess = operation(_plan_guess, "linalg_svd.guess")
_play_round = operation(jacobi.play_round, "linalg_svd.round", late=["turn"])
_restart = operation(jacobi.restart, "linalg_svd.restart")
_orthogonalise = operation(jacobi.orthogonalise, "linalg_svd.orthogonalise")


def _sweep_until_settled(work: Tensor, turns: int) -> int:
    """Gives the number of sweeps."""
    for sweeps in range(1, jacobi.MOST_SWEEPS + 1):
        unsettled = work.new_zeros((), dtype=torch.int32)
        for turn in range(turns):
            _play_round(work, unsettled, turn)
        if not unsettled.item():
            return sweeps
    raise torch.linalg.LinAlgError(f"linalg_svd: the algorithm failed to converge in {jacobi.MOST_SWEEPS} sweeps")


def _rotate(work: Tensor) -> None:
    if not (turns := _turns_of(work)):
        _converge(work, True, torch.linalg.LinAlgError)
        return
    original = _guess(work)
    if _sweep_until_settled(work, turns) > _FEW_SWEEPS:
        _restart(work, original)
        _sweep_until_settled(work, turns)
    _orthogonalise(work)


def _new_values(plan: Plan, shape: Shape, element: k.Element) -> View:
    return plan.empty((*shape[:-2], min(shape[-2:])), element.part or element)


@planned("_linalg_eigh")
def eigh(plan: Plan, a: View, UPLO: str = "L", compute_v: bool = True) -> tuple[View, View]:
    checks.square("linalg.eigh", a)
    require(UPLO in ("L", "U", "l", "u"), f"linalg.eigh: Expected UPLO argument to be 'L' or 'U', but got {UPLO}")
    values = _new_values(plan, a.shape, a.element)
    basis = column_major(plan, a.shape, a.element) if compute_v else plan.empty((0,), a.element)
    lower = flat(plan, conjugated(plan, a).transpose() if UPLO in "Uu" else a)
    vectors = flat(plan, basis) if compute_v else None
    spectral.eigh(plan, flat(plan, values, 1), vectors, lower, torch.linalg.LinAlgError)
    return values, basis


def _plan_start_svd(plan: Plan, a: View, full: bool, vectors: bool) -> tuple[View, ...]:
    checks.matrix("linalg.svd", a)
    if full and vectors:  # the larger side is made last, but if it cannot fit, say so before the sweeps
        plan.trial().empty((*a.shape[:-2], *[max(a.shape[-2:])] * 2), a.element)
    return spectral.start_svd(plan, flat(plan, a.transpose() if a.shape[-2] < a.shape[-1] else a), vectors)


def _plan_finish_svd(plan: Plan, parts: list[View], shape: Any, full: bool, vectors: bool) -> tuple[View, ...]:
    (*batch, m, n), element = shape, parts[0].element
    values, sides = _new_values(plan, shape, element), None
    if vectors:
        u = column_major(plan, (*batch, m, m if full else min(m, n)), element)
        vh = column_major(plan, (*batch, n if full else min(m, n), n), element)
        sides = (flat(plan, vh).transpose(), flat(plan, u).transpose()) if m < n else (flat(plan, u), flat(plan, vh))
    else:
        u, vh = plan.empty((0,), element), plan.empty((0,), element)
    if sides and not values.numel:
        identity(plan, sides[0])
    else:
        spectral.finish_svd(plan, flat(plan, values, 1), sides, *parts)
    return u, values, vh


_start_svd = operation(_plan_start_svd, "linalg_svd.start")
_finish_svd = operation(_plan_finish_svd, "linalg_svd.finish")


@direct("_linalg_svd")
def svd(a: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None) -> Any:
    """CUDA's drivers all name the same result, so any is taken."""
    known = driver in (None, "gesvd", "gesvdj", "gesvda")
    require(known, f"linalg.svd: unknown svd driver {driver}. Leave `driver` out")
    parts = _start_svd(a, full_matrices, compute_uv)
    _rotate(parts[0])
    return _finish_svd(parts, a.shape, full_matrices, compute_uv)
