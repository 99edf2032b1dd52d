"""Hermitian eigenvalues and singular values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.checks import require
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.linalg import jacobi, spectral
from torch_keel.kernels.linalg.matrices import column_major, conjugated, identity
from torch_keel.ops.linalg import checks
from torch_keel.ops.linalg.qr import flat
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import Shape, View


def _plan_turns(plan: Plan, work: View) -> int:
    """The rounds in a sweep, or none if one kernel does all the sweeps."""
    n = work.shape[-1]
    small = not work.numel or jacobi.is_small(plan.target, work.element, n)
    return 0 if small else jacobi.Tournament.of(plan.target, work.element, n).turns


def _diagonalise(op: str, one_sided: bool) -> Any:
    turns_of = operation(_plan_turns, f"{op}.turns")
    converge = operation(jacobi.converge, f"{op}.small")
    play_round = operation(jacobi.play_round, f"{op}.round", late=["turn"])
    restart = operation(jacobi.restart, f"{op}.restart")
    orthogonalise = operation(jacobi.orthogonalise, f"{op}.orthogonalise")

    def sweep_until_settled(work: Tensor, turns: int) -> None:
        for _ in range(jacobi.MOST_SWEEPS):
            unsettled = work.new_zeros((), dtype=torch.int32)
            for turn in range(turns):
                play_round(work, unsettled, turn, one_sided)
            if not unsettled.item():
                return
        raise torch.linalg.LinAlgError(f"{op}: the algorithm failed to converge in {jacobi.MOST_SWEEPS} sweeps")

    def run(work: Tensor) -> None:
        if not (turns := turns_of(work)):
            converge(work, one_sided, torch.linalg.LinAlgError)
            return
        original = work[:, : work.shape[-1]].clone()
        sweep_until_settled(work, turns)
        restart(work, original, one_sided)
        sweep_until_settled(work, turns)
        orthogonalise(work)

    return run


def _new_values(plan: Plan, shape: Shape, element: k.Element) -> View:
    return plan.empty((*shape[:-2], min(shape[-2:])), element.part or element)


def _plan_start_eigh(plan: Plan, a: View, uplo: str, vectors: bool) -> tuple[View, ...]:
    checks.square("linalg.eigh", a)
    require(uplo in ("L", "U", "l", "u"), f"linalg.eigh: Expected UPLO argument to be 'L' or 'U', but got {uplo}")
    return spectral.start_eigh(plan, flat(plan, conjugated(plan, a).transpose() if uplo in "Uu" else a), vectors)


def _plan_finish_eigh(plan: Plan, work: View, scales: View, shape: Any, vectors: bool) -> tuple[View, View]:
    values = _new_values(plan, shape, work.element)
    basis = column_major(plan, shape, work.element) if vectors else plan.empty((0,), work.element)
    spectral.finish_eigh(plan, flat(plan, values, 1), flat(plan, basis) if vectors else None, work, scales)
    return values, basis


_start_eigh = operation(_plan_start_eigh, "linalg_eigh.start")
_rotate_both_sides = _diagonalise("linalg_eigh", one_sided=False)
_finish_eigh = operation(_plan_finish_eigh, "linalg_eigh.finish")


@direct("_linalg_eigh")
def eigh(a: Tensor, UPLO: str = "L", compute_v: bool = True) -> Any:
    work, scales = _start_eigh(a, UPLO, compute_v)
    _rotate_both_sides(work)
    return _finish_eigh(work, scales, a.shape, compute_v)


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
_rotate_one_side = _diagonalise("linalg_svd", one_sided=True)
_finish_svd = operation(_plan_finish_svd, "linalg_svd.finish")


@direct("_linalg_svd")
def svd(a: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None) -> Any:
    """CUDA's drivers all name the same result, so any is taken."""
    known = driver in (None, "gesvd", "gesvdj", "gesvda")
    require(known, f"linalg.svd: unknown svd driver {driver}. Leave `driver` out")
    parts = _start_svd(a, full_matrices, compute_uv)
    _rotate_one_side(parts[0])
    return _finish_svd(parts, a.shape, full_matrices, compute_uv)
