"""Least squares: by QR where full rank is promised, else by singular values. And the tolerances of pinv and rank."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge import registry
from torch_keel.bridge.checks import require
from torch_keel.bridge.registry import direct
from torch_keel.ops.linalg import checks

_OP = "torch.linalg.lstsq"
_DRIVERS = "gels", "gelsy", "gelsd", "gelss"


def _with_full_rank(a: Tensor, b: Tensor) -> Tensor:
    tall = a.shape[-2] >= a.shape[-1]
    q, r = torch.linalg.qr(a if tall else a.mH)
    zero = r.diagonal(dim1=-2, dim2=-1) == 0
    empty = (r == 0).flatten(-2).all(-1)  # LAPACK answers a matrix of zeros with zeros
    failed = zero & ~empty[..., None]
    if failed.any():
        info = (failed.int().argmax(-1) + 1) * failed.any(-1)
        checks.raise_for(info.int(), _OP)
    if tall:
        x = torch.linalg.solve_triangular(r, q.mH @ b, upper=True)
    else:
        x = q @ torch.linalg.solve_triangular(r.mH, b, upper=False)
    return x.masked_fill(empty[..., None, None], 0)


def _with_any_rank(a: Tensor, b: Tensor, rcond: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """The shortest solution, the rank, and the singular values."""
    eps = torch.finfo(a.dtype).eps
    rcond = eps * max(a.shape[-2:]) if rcond is None else eps / 2 if rcond < 0 else rcond
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    dropped = values <= rcond * values[..., :1]
    x = vh.mH @ ((u.mH @ b) / values[..., None]).masked_fill(dropped[..., None], 0)
    return x, (~dropped).sum(-1), values


@direct("linalg_lstsq")
def lstsq(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """The driver chooses the results as on the CPU, where the default is gelsy."""
    require(a.dim() >= 2, f"{_OP}: input must have at least 2 dimensions.")
    require(b.dim() >= 1, f"{_OP}: other must have at least 1 dimension.")
    checks.matrix(_OP, a, "input")
    checks.same_dtype(_OP, a, b, "input and other")
    require(
        0 <= a.dim() - b.dim() <= 1,
        f"{_OP}: input.dim() must be greater or equal to other.dim() and (input.dim() - other.dim()) <= 1",
    )
    driver = (driver or "gelsy").lower()
    require(driver in _DRIVERS, f"{_OP}: parameter `driver` should be one of ({', '.join(_DRIVERS)})")
    vector, (m, n) = checks.is_vector(a, b), a.shape[-2:]
    b = b[..., None] if vector else b
    require(b.shape[-2] == m, f"{_OP}: input.size(-2) should match other.size({-1 if vector else -2})")

    residuals, values = (a.new_empty(0, dtype=a.dtype.to_real()) for _ in range(2))
    if driver == "gels":
        x, rank = _with_full_rank(a, b), a.new_empty(0, dtype=torch.int64)
    else:
        x, rank, found = _with_any_rank(a, b, rcond)
        values = values if driver == "gelsy" else found
    if m > n and driver != "gelsy" and (driver == "gels" or (rank == n).all()):
        residuals = (a @ x - b).abs().square().sum(-2)
    # As LAPACK leaves it: by columns, at the top of a matrix that also had room for b.
    x = x.new_empty((*x.shape[:-2], x.shape[-1], max(m, n))).mT[..., :n, :].copy_(x)
    return x[..., 0] if vector else x, residuals, rank, values


def _without_float64(name: str) -> None:
    """PyTorch turns an op's tolerances into float64 tensors, which not every device has."""

    def kernel(a: Tensor, *, atol: float | None = None, rtol: float | None = None, hermitian: bool = False) -> Any:
        checks.matrix(name.replace("_", ".", 1), a, "input")
        if rtol is None:
            rtol = 0.0 if atol and atol > 0 else torch.finfo(a.dtype).eps * max(a.shape[-2:])
        absolute, relative = (a.new_full((), x, dtype=a.dtype.to_real()) for x in (atol or 0.0, rtol))
        return getattr(torch.ops.aten, name).atol_rtol_tensor(a, atol=absolute, rtol=relative, hermitian=hermitian)

    registry.register(f"{name}.atol_rtol_float", kernel)
    registry.AUTOGRAD_OPS[f"{name}.atol_rtol_float"] = kernel


_without_float64("linalg_pinv")
_without_float64("linalg_matrix_rank")
