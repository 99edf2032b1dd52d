"""Arithmetic, masks and selection on sparse tensors."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge import registry
from torch_keel.bridge.checks import expect_shape, require
from torch_keel.bridge.layouts import wrap_axis
from torch_keel.ops.sparse import entries
from torch_keel.ops.sparse.entries import as_coo, coo, in_layout_of, places_of, values_at, values_of, with_values
from torch_keel.ops.sparse.structure import COMPRESSED, COO, assign, sparse

Operand = Tensor | complex  # PyTorch hands a kernel the number that it had wrapped in a tensor


def is_sparse(x: Operand) -> bool:
    return isinstance(x, Tensor) and x.layout != torch.strided


def _is_number(x: Operand) -> bool:
    return not isinstance(x, Tensor) or not (x.dim() or is_sparse(x))


def _expect_alike(name: str, a: Tensor, b: Tensor) -> None:
    require(a.layout == b.layout, f"{name}: expected sparse tensors of one layout, but got {a.layout} and {b.layout}")
    require(a.sparse_dim() == b.sparse_dim(), f"{name}: got {a.sparse_dim()} and {b.sparse_dim()} sparse dimensions")
    expect_shape(name, "another tensor", b, a.shape)


def _sum_dtype(a: Any, b: Any, alpha: complex) -> torch.dtype:
    """Also refuses an alpha that does not suit it, as the CPU does."""
    both = isinstance(a, Tensor) and isinstance(b, Tensor) and is_sparse(b)
    require(both, "add(sparse, dense) is not supported. Use add(dense, sparse) instead.")
    expect_shape("add", "another tensor", b, a.shape)
    return torch.add(*(torch.empty(0, dtype=x.dtype, device="cpu") for x in (a, b)), alpha=alpha).dtype


@sparse("add.Tensor", "add.out")
def add(a: Tensor, b: Tensor, *, alpha: complex = 1) -> Tensor:
    if is_sparse(a) and not a.is_sparse and not (is_sparse(b) or _is_number(b)):
        return entries.add_into(torch.mul(b, alpha).to(_sum_dtype(b, a, alpha)), a)
    dtype = _sum_dtype(a, b, alpha)
    if not is_sparse(a):
        return entries.add_into(a.to(dtype, copy=True), b, alpha)
    _expect_alike("add", a, b)
    x, y = as_coo(a), as_coo(b)
    values = [x._values().to(dtype), (y._values().to(dtype) * alpha).to(dtype)]
    total = coo(torch.cat([x._indices(), y._indices()], 1), torch.cat(values), a.shape)
    # Merging waits for the device, so it is put off, but not for so long that a running sum could grow without end.
    is_due = (x.is_coalesced() and y.is_coalesced()) or total._nnz() > math.prod(entries.sparse_shape(x))
    return in_layout_of(a, total.coalesce() if is_due and a.is_sparse else total)


def add_in_place(a: Tensor, b: Tensor, *, alpha: complex = 1) -> Tensor:
    """A dense tensor, such as a table of embeddings, is touched only at the entries."""
    if not is_sparse(a) and _sum_dtype(a, b, alpha) == a.dtype:
        return entries.add_into(a, b, alpha)
    return assign(a, add(a, b, alpha=alpha))


registry.register_for(COO, "add_.Tensor", add_in_place)
registry.register_for(COMPRESSED, "add_.Tensor", add_in_place)
registry.borrow(COO, ["sub.Tensor", "sub_.Tensor", "sub.out"])


def _dense_at(dense: Tensor, x: Tensor) -> Tensor:
    view, indices = entries.locate(dense.expand(x.shape), x)
    return view[indices]


def _broadcast(x: Tensor, shape: torch.Size) -> Tensor:
    return x if x.shape == shape else torch._sparse_broadcast_to(x, shape)


@sparse("mul.Tensor", "mul_.Tensor", "mul.out")
def mul(a: Any, b: Any) -> Tensor:
    a, b = (a, b) if is_sparse(a) and (a.dim() or not is_sparse(b)) else (b, a)
    if is_sparse(b) and not b.dim():
        b = b.to_dense()
    if _is_number(b):
        return with_values(a, (values_of(a) * b).to(torch.result_type(a, b)))
    shape = torch.broadcast_shapes(a.shape, b.shape)
    x = _broadcast(as_coo(a), shape)
    if not is_sparse(b):
        return in_layout_of(a, with_values(x, (x._values() * _dense_at(b, x)).to(torch.result_type(a, b))))
    x, y = x.coalesce(), _broadcast(as_coo(b), shape)
    _expect_alike("mul", x, y)
    others, found = values_at(y, places_of(x))
    kept = found.nonzero()[:, 0]
    return in_layout_of(a, coo(x._indices()[:, kept], (x._values() * others)[kept], shape, True))


@sparse("div.Tensor", "div_.Tensor", "div.out", "div.Tensor_mode", "div_.Tensor_mode", "div.out_mode", layouts=(COO,))
def div(a: Tensor, b: Any, *, rounding_mode: str | None = None) -> Tensor:
    require(_is_number(b), "Sparse division requires a scalar or zero-dim dense tensor divisor")
    a = a.coalesce() if rounding_mode else a
    return with_values(a, torch.div(a._values(), b, rounding_mode=rounding_mode))


@sparse("floor_divide", "floor_divide_.Tensor", "floor_divide.out", layouts=(COO,))
def floor_divide(a: Tensor, b: Operand) -> Tensor:
    return div(a, b, rounding_mode="floor")


@sparse("sparse_mask")
def sparse_mask(x: Tensor, mask: Tensor) -> Tensor:
    require(is_sparse(mask), f"sparse_mask: expected a sparse mask, but got {mask.layout}")
    expect_shape("sparse_mask", "a mask", mask, x.shape)
    wanted = as_coo(mask)
    if is_sparse(x):
        _expect_alike("sparse_mask", as_coo(x), wanted)
    values = values_at(as_coo(x), places_of(wanted))[0] if is_sparse(x) else _dense_at(x, wanted)
    return in_layout_of(mask, with_values(wanted, values))


@sparse("_sparse_mask_projection", layouts=(COO,))
def project(x: Tensor, mask: Tensor, accumulate_matches: bool = False) -> Tensor:
    """The entries of x, with zeros where the mask has none."""
    _expect_alike("_sparse_mask_projection", x, mask)
    matches, found = values_at(with_values(mask, mask._indices().new_ones(mask._nnz())), places_of(x))
    values = x._values()
    if accumulate_matches:
        values = (values * entries.per_entry(matches, values)).to(x.dtype)
    return with_values(x, values.masked_fill(~entries.per_entry(found, values), 0))


@sparse("index_select", layouts=(COO,))
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.dim() or index.dim() != 1 or index.dtype != torch.int64 or is_sparse(index):
        raise IndexError("index_select() needs a tensor with some dimensions, and a 1-D strided index of int64")
    dim = wrap_axis(dim, x.dim())
    if dim >= x.sparse_dim():
        return with_values(x, x._values().index_select(dim - x.sparse_dim() + 1, index))
    size = x.shape[dim]
    wanted = entries.places(torch.where(index < 0, index + size, index)[None], [size], dim)
    known, order = places_of(x, [dim]).sort(stable=True)
    starts = torch.searchsorted(known, wanted)
    owners, positions = entries.spans(starts, torch.searchsorted(known, wanted, right=True) - starts)
    chosen = order[positions]
    indices = x._indices()[:, chosen]
    indices[dim] = owners
    return coo(indices, x._values()[chosen], (*x.shape[:dim], len(index), *x.shape[dim + 1 :]))
