"""The LDL factorisation of symmetric and Hermitian matrices, and solving with it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torch_keel.bridge.checks import require
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.linalg import ldl
from torch_keel.ops.linalg import checks
from torch_keel.ops.linalg.lu import checked

_eliminate = operation(ldl.eliminate, "linalg_ldl_factor.step", late=["column"])
_substitute = operation(ldl.substitute, "linalg_ldl_solve.planned")


def _by_columns(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.new_empty(*shape[:-2], shape[-1], shape[-2]).mT.copy_(x.view(shape))


@direct("linalg_ldl_factor_ex")
def ldl_factor_ex(a: Tensor, *, hermitian: bool = False, check_errors: bool = False) -> tuple[Tensor, ...]:
    checks.square("torch.linalg.ldl_factor_ex", a)
    count, n = math.prod(a.shape[:-2]), a.shape[-1]
    pivots, info = (a.new_zeros(a.shape[:end], dtype=torch.int32) for end in (-1, -2))
    work = a.reshape(count, n, n).contiguous()
    for column in range(n if count else 0):
        work = _eliminate(work, pivots.view(count, n), info.view(count), column, hermitian)
    return checked((_by_columns(work, a.shape), pivots, info), check_errors, "torch.linalg.ldl_factor_ex")


@direct("linalg_ldl_solve")
def ldl_solve(factors: Tensor, pivots: Tensor, b: Tensor, *, hermitian: bool = False) -> Tensor:
    op = "torch.linalg.ldl_solve"
    shape = checks.system(op, factors, b)
    require(pivots.shape == factors.shape[:-1], f"{op}: Expected LD.shape[:-1] and pivots.shape to be the same")
    is_whole = not (pivots.is_floating_point() or pivots.is_complex() or pivots.dtype == torch.bool)
    require(is_whole, f"{op}: Expected pivots to be integers. Got {pivots.dtype}")
    *batch, n, columns = shape
    count = math.prod(batch)
    x = b.new_empty(shape).copy_(b).view(count, n, columns)
    if x.numel():
        pivots = pivots.expand(*batch, n).reshape(count, n).long()
        sides = (pivots < 0) * ((pivots < 0).cumsum(1) % 2 * 2 - 1)
        rows = torch.where(sides > 0, torch.arange(1, n + 1, device=b.device), pivots.abs())
        x = _substitute(x, factors.expand(*batch, n, n).reshape(count, n, n), rows, sides, hermitian)
    return _by_columns(x, shape)
