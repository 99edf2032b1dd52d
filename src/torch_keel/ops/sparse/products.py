"""Matrix products in which an operand, or the result, is sparse."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_keel.bridge.checks import expect_shape, require
from torch_keel.bridge.planning import operation
from torch_keel.kernels import sparse as kernels
from torch_keel.ops.sparse import arithmetic, entries
from torch_keel.ops.sparse.arithmetic import is_sparse
from torch_keel.ops.sparse.entries import as_coo, coo, places_of, with_values
from torch_keel.ops.sparse.structure import COMPRESSED, COO, sparse

_product = operation(kernels.product, "sparse_mm")
_extreme_product = operation(kernels.extreme_product, "sparse_mm_reduce")
_sampled_product = operation(kernels.sampled_product, "sparse_sampled_mm")


def _check(name: str, a: Tensor, b: Tensor, dims: int = 2) -> None:
    fits = a.dim() == b.dim() == dims and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    require(fits, f"{name}: shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    require(a.dtype == b.dtype, f"{name}: expected matrices of one dtype, but got {a.dtype} and {b.dtype}")
    require(not any(is_sparse(x) and x.dense_dim() for x in (a, b)), f"{name}: a matrix's entries must be numbers")
    if a.dtype == torch.bool:
        raise NotImplementedError(f"{name}: not implemented for torch.bool")


def _rows_and_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of a COO tensor's entries, when its batch is taken as one matrix with a block for each on the diagonal."""
    *batch, row, column = range(x.dim())
    return places_of(x, [*batch, row]), places_of(x, [*batch, column])


def _by_rows(x: Tensor) -> list[Tensor]:
    """CSR's offsets, columns and values. Entries that share a place need no merging for a product."""
    if x.layout == torch.sparse_csr and x.dim() == 2:
        parts = [x.crow_indices(), x.col_indices(), x.values()]
        fits = [part.shape for part in parts] == [(len(x) + 1,), (x._nnz(),), (x._nnz(),)]
        require(fits, f"a CSR matrix of {len(x)} rows cannot have parts of shapes {[list(p.shape) for p in parts]}")
        return parts
    x, count = as_coo(x), math.prod(x.shape[:-1])
    (rows, columns), values = _rows_and_columns(x), x._values()
    if not x.is_coalesced():
        rows, order = (rows.int() if count < 2**31 else rows).sort(stable=True)
        columns, values = columns[order], values[order]
    return [entries.offsets_of_rows(rows, count), columns, values]


def _as_rows(x: Tensor) -> Tensor:
    """The rows of all matrices, side by side in memory. With none, there is one of zeros for bad indices to reach."""
    rows = x.flatten(0, -2).resolve_conj().resolve_neg().contiguous()
    return rows if len(rows) else rows.new_zeros(1, rows.shape[1])


def _of_two_sparse(a: Tensor, b: Tensor) -> Tensor:
    """Each entry of a meets a row of b, and the terms are merged."""
    a, (offsets, columns, values) = as_coo(a), _by_rows(b)
    inner = places_of(a, [1])
    owners, positions = entries.spans(offsets.long()[inner], offsets.diff().long()[inner])
    indices = torch.stack([a._indices()[0, owners], columns[positions]])
    return coo(indices, a._values()[owners] * values[positions], (len(a), b.shape[1])).coalesce()


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    if not is_sparse(b):
        return _product(_by_rows(a), _as_rows(b)).view(*a.shape[:-1], b.shape[-1]) if is_sparse(a) else a @ b
    if not is_sparse(a):
        return _multiply(b.mT, a.mT).mT.contiguous()
    return entries.in_layout_of(a, _of_two_sparse(a, b))


@sparse("mm", "mm.out", "_sparse_sparse_matmul")
def mm(a: Tensor, b: Tensor) -> Tensor:
    _check("mm", a, b)
    return _multiply(a, b)


@sparse("bmm", "bmm.out")
def bmm(a: Tensor, b: Tensor) -> Tensor:
    _check("bmm", a, b, 3)
    require(not is_sparse(b), "bmm_sparse: Tensor 'mat2' must be dense")
    return _multiply(a, b)


@sparse("addmm", "addmm_", "addmm.out")
def addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
    product = mm(a, b)
    require(x.dtype == product.dtype, f"addmm: expected tensors of one dtype, but got {x.dtype} and {product.dtype}")
    product = product if alpha == 1 else (product * alpha).to(x.dtype)
    if is_sparse(x):
        require(is_sparse(product), "addmm: a dense product cannot be added to a sparse tensor")
        return arithmetic.add(product, x if beta else torch.zeros_like(x), alpha=beta)
    x = x.expand(product.shape)
    return product.to_dense().add_(x, alpha=beta) if beta else product.to_dense()


@sparse("mv", layouts=(COO,))
def mv(a: Tensor, vector: Tensor) -> Tensor:
    return mm(a, vector.unsqueeze(-1))[:, 0]


@sparse("addmv", "addmv.out", layouts=(COMPRESSED,))
def addmv(x: Tensor, a: Tensor, vector: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
    return addmm(x.unsqueeze(-1), a, vector.unsqueeze(-1), beta=beta, alpha=alpha)[:, 0]


@sparse("hspmm", "hspmm.out", layouts=(COO,))
def hspmm(a: Tensor, b: Tensor) -> Tensor:
    """The rows of the product for which a has entries."""
    _check("hspmm", a, b)
    rows, groups = places_of(a, [0]).unique(return_inverse=True)
    packed = coo(torch.stack([groups, a._indices()[1]]), a._values(), (len(rows), a.shape[1]))
    return coo(rows[None], _multiply(packed, b), (len(a), b.shape[1]))


def _sampled(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The elements of a @ b at the entries of a CSR tensor, in the shape of its values."""
    rows, columns = _rows_and_columns(as_coo(x))
    values: Tensor = _sampled_product(rows, _as_rows(a), columns, _as_rows(b.mT))
    return values.view(x.values().shape)


@sparse("sparse_sampled_addmm", "sparse_sampled_addmm.out", layouts=(COMPRESSED,))
def sampled_addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
    _check("sampled_addmm", a, b, max(a.dim(), 2))
    is_csr = x.layout == torch.sparse_csr and not (x.dense_dim() or is_sparse(a) or is_sparse(b))
    require(is_csr and x.dtype == a.dtype, "sampled_addmm: expected a CSR tensor and dense ones, all of one dtype")
    shape = (*a.shape[:-1], b.shape[-1])
    expect_shape("sampled_addmm", "a CSR tensor", x, shape[-2:] if x.dim() == 2 else shape)
    if x.dim() < len(shape):
        parts = (each.expand(*shape[:-2], -1).contiguous() for each in (*entries.index_tensors(x), x.values()))
        x = entries.of_parts(x.layout, shape, *parts)
    values = _sampled(x, a, b).mul_(alpha)
    return with_values(x, values.add_(x.values(), alpha=beta) if beta else values)


def _row_lengths(x: Tensor) -> Tensor:
    return x.crow_indices().diff().clamp_(min=1)[:, None]


@sparse("_sparse_mm_reduce_impl", layouts=(COMPRESSED,))
def mm_reduce(x: Tensor, dense: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    _check("sparse.mm", x, dense)
    require(x.layout == torch.sparse_csr and not is_sparse(dense), "sparse.mm: `reduce` needs CSR times dense")
    require(reduce in ("sum", "mean", "amax", "max", "amin", "min"), f"sparse.mm: reduce cannot be {reduce!r}")
    if not x.is_floating_point():
        raise NotImplementedError(f"sparse.mm: `reduce` is not implemented for {x.dtype}")
    if reduce not in ("sum", "mean"):
        found: tuple[Tensor, Tensor] = _extreme_product(_by_rows(x), _as_rows(dense), "max" in reduce)
        return found
    out = _multiply(x, dense)
    return out.div_(_row_lengths(x)) if reduce == "mean" else out, x.col_indices().new_empty(0)


@sparse("_sparse_mm_reduce_impl_backward", layouts=(COMPRESSED,))
def mm_reduce_backward(
    x: Tensor, grad: Tensor, dense: Tensor, reduce: str, winners: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    if reduce in ("sum", "mean"):
        grad = grad / _row_lengths(x) if reduce == "mean" else grad
        grad_x = with_values(x, _sampled(x, grad, dense.mT)) if wanted[0] else None
        return grad_x, _multiply(x.mT, grad) if wanted[1] else None
    # The winner of an empty row is one past the last entry, so there is one more, which leads to a spare row.
    winners, pad = winners.long(), torch.nn.functional.pad
    rows, values = pad(x.col_indices().long(), (0, 1), value=len(dense))[winners], pad(x.values(), (0, 1))
    dense = pad(dense, (0, 0, 0, 1))
    grad_values = entries.sums((grad * dense.gather(0, rows)).flatten(), winners.flatten(), len(values))
    return with_values(x, grad_values[:-1]), torch.zeros_like(dense).scatter_add_(0, rows, grad * values[winners])[:-1]
