"""Eigenvalues and eigenvectors of general matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import outputs
from torch_keel.bridge.checks import require
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.linalg import schur
from torch_keel.ops.linalg import checks

_advance = operation(schur.advance, "linalg_eig.advance")
_values = operation(schur.values, "linalg_eig.values")
_rotations = operation(schur.rotations, "linalg_eig.rotations")
_triangular_vectors = operation(schur.triangular_vectors, "linalg_eig.vectors")

_MOST_BALANCING_ROUNDS = 64
_WIDEST_BALANCE = 40  # powers of two, either way


def _sizes(x: Tensor) -> Tensor:
    return torch.view_as_real(x).abs().amax(-1) if x.is_complex() else x.abs()


def _power_of_two_below(x: Tensor) -> Tensor:
    """Kept where it has a reciprocal."""
    limit = torch.finfo(x.dtype).tiny
    return x.clamp(limit, 1 / limit).log2().floor().exp2()


def _isolating_order(a: Tensor) -> tuple[Tensor, Tensor]:
    """An order of the rows and columns that makes each matrix as nearly triangular as it can be, and which are not.

    The eigenvalues of the triangular parts are then exact, which matters most where they are repeated.
    """
    n = a.shape[-1]
    links = (a != 0) & ~torch.eye(n, dtype=torch.bool, device=a.device)
    places = a.new_zeros(a.shape[:2], dtype=torch.int32)
    for distance in range(n, 0, -1):
        left = places == 0
        goes_last = left & ~(links & left[:, None, :]).any(2)
        goes_first = left & ~(links & left[:, :, None]).any(1)
        if not (goes_last | goes_first).any():
            break
        places.masked_fill_(goes_first, -distance).masked_fill_(goes_last, distance)
    return places.argsort(dim=1, stable=True), places == 0


def _balance(sizes: Tensor, is_coupled: Tensor) -> Tensor:
    """Powers of two D for which each row of D^-1 A D is about as large as its column, so that rounding spares both.

    All rows move at once, so each goes only half as far as it would alone.
    """
    sizes, powers = sizes * (is_coupled[:, None, :] & is_coupled[:, :, None]), torch.zeros_like(sizes[:, 0])
    for _ in range(_MOST_BALANCING_ROUNDS):
        now = sizes * (powers[:, None, :] - powers[:, :, None]).exp2()
        moves = ((now.sum(2).log2() - now.sum(1).log2()) / 4).nan_to_num(0, 0, 0).trunc()
        before, powers = powers, (powers + moves).clamp(-_WIDEST_BALANCE, _WIDEST_BALANCE)
        if powers.equal(before):
            break
    return powers.exp2()


def _normalised(vectors: Tensor, values: Tensor, is_real: bool) -> Tensor:
    """As LAPACK leaves them: of length 1, and with the largest component real. Real or paired, if the values are."""
    vectors = vectors / _power_of_two_below(_sizes(vectors).amax(1, keepdim=True))
    rows = torch.arange(vectors.shape[1], device=vectors.device)[:, None]
    largest = vectors.abs().argmax(1, keepdim=True)
    turned = vectors * vectors.gather(1, largest).conj()
    turned.imag.masked_fill_(rows == largest, 0)
    if is_real:
        side = values.imag[:, None, :]
        turned = torch.where(side == 0, vectors.real, torch.where(side < 0, turned.roll(1, 2).conj(), turned))
    return turned / torch.linalg.vector_norm(turned, dim=1, keepdim=True)


def _decompose(a: Tensor, with_vectors: bool) -> tuple[Tensor, Tensor | None]:
    """For a batch with one axis, and some elements."""
    count, n, _ = a.shape
    require(a.isfinite().all(), "torch.linalg.eig: input tensor should not contain infs or NaNs.")
    order, is_coupled = _isolating_order(a)
    outer_scale = _power_of_two_below(_sizes(a).amax((1, 2), keepdim=True))
    balance = _balance(_sizes(a) / outer_scale, is_coupled)
    forms = a / outer_scale * (balance[:, None, :] / balance[:, :, None])
    forms = forms.gather(1, order[:, :, None].expand_as(a)).gather(2, order[:, None, :].expand_as(a))
    scale = _power_of_two_below(_sizes(forms).amax((1, 2), keepdim=True))
    forms /= scale

    bases = torch.eye(n, dtype=a.dtype, device=a.device)[order].mT.contiguous() if with_vectors else None
    notes, unfinished = a.new_zeros(count, schur.PROGRESS, dtype=torch.int32), a.new_ones((), dtype=torch.int32)
    while unfinished.item():
        _advance(forms, bases, notes, unfinished.zero_(), torch.linalg.LinAlgError)
    roots = _values(forms)
    values = roots * scale[:, 0] * outer_scale[:, 0]
    if bases is None:
        return values, None
    triangles, bases = forms.to(roots.dtype), bases.to(roots.dtype)
    if not a.is_complex():
        rotations = _rotations(forms)
        triangles, bases = rotations.mH @ triangles @ rotations, bases @ rotations
    vectors = bases @ _triangular_vectors(triangles, roots) * balance[:, :, None]
    return values, _normalised(vectors, roots, not a.is_complex())


def _eig(a: Tensor, with_vectors: bool) -> tuple[Tensor, Tensor]:
    checks.square("linalg.eig", a)
    n, dtype = a.shape[-1], torch.promote_types(a.dtype, torch.complex64)
    if n > k.PASS_STEPS:
        raise k.UnsupportedError(f"Keel's kernel takes up to {k.PASS_STEPS} rows")
    values, vectors = a.new_empty(a.shape[:-1], dtype=dtype), a.new_empty(a.shape if with_vectors else 0, dtype=dtype)
    vectors = vectors.mT if with_vectors else vectors
    if a.numel():
        found, basis = _decompose(a.reshape(-1, n, n), with_vectors)
        values.copy_(found.view(values.shape))
        if basis is not None:
            vectors.copy_(basis.view(a.shape))
    return values, vectors


@direct("linalg_eig")
def eig(a: Tensor) -> tuple[Tensor, Tensor]:
    return _eig(a, with_vectors=True)


@direct("_linalg_eigvals")
def eigvals(a: Tensor) -> Tensor:
    return _eig(a, with_vectors=False)[0]


@direct("linalg_eigvals.out")
def eigvals_into(a: Tensor, *, out: Tensor) -> Tensor:
    delivered: Tensor = outputs.deliver(torch.ops.aten.linalg_eigvals.out, [a], {"out": out}, ["out"], eigvals(a))
    return delivered
