"""Sums and softmax over the entries of sparse tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_keel.bridge.checks import expect_shape, require
from torch_keel.bridge.layouts import wrap_axis
from torch_keel.ops.sparse import entries
from torch_keel.ops.sparse.entries import places_of, sums, values_at, with_values
from torch_keel.ops.sparse.structure import COMPRESSED, COO, sparse


@sparse("_sparse_sum_backward", layouts=(COO,))
def sum_backward(grad: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    x, dims = x.coalesce(), sorted(wrap_axis(dim, x.dim()) for dim in dims)
    kept = [axis for axis in range(x.sparse_dim()) if axis not in dims]
    require(grad.is_sparse == bool(kept), "_sparse_sum_backward: the gradient must have the layout of the sum")
    values = values_at(grad, places_of(x, kept))[0] if kept else grad[None]
    for dim in dims[x.sparse_dim() - len(kept) :]:
        values = values.unsqueeze(dim - x.sparse_dim() + 1)
    return with_values(x, values.expand(x._values().shape).clone(memory_format=torch.contiguous_format))


def _reduce_matrix(
    is_product: bool, x: Tensor, dims: Sequence[int], keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    require(keepdim, "reduction operations on CSR tensors with keepdim=False is unsupported")
    require(x.dim() == 2, f"reduction operations on CSR tensors need a matrix, but got shape {list(x.shape)}")
    dims, matrix = [wrap_axis(dim, 2) for dim in dims] or [0, 1], entries.as_coo(x)
    values = matrix._values().to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))
    found, groups = places_of(matrix, [axis for axis in range(2) if axis not in dims]).unique(return_inverse=True)
    if is_product:
        totals = values.new_ones(len(found)).scatter_reduce_(0, groups, values, "prod")
    else:
        totals = sums(values, groups, len(found))
    indices = torch.stack([found * (axis not in dims) for axis in range(2)])
    shape = [1 if axis in dims else size for axis, size in enumerate(x.shape)]
    return entries.in_layout_of(x, entries.coo(indices, totals, shape, True))


def _pools(x: Tensor, dim: int) -> Tensor:
    """For each entry of a coalesced tensor, a number below the count of entries, which those along `dim` share."""
    others = places_of(x, [axis for axis in range(x.sparse_dim()) if axis != dim])
    return torch.searchsorted(others.sort().values, others)


def _pooled(values: Tensor, pools: Tensor) -> Tensor:
    return sums(values, pools, len(values))[pools]


def _softmax(is_log: bool, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    require(not half_to_float, "softmax: half to float conversion is not supported for sparse tensors")
    if not x.is_floating_point():
        raise NotImplementedError(f"softmax: not implemented for {x.dtype}")
    x, dim = x.coalesce(), wrap_axis(dim, x.dim())
    values = x._values().to(torch.promote_types(x.dtype, torch.float32))
    if dim >= x.sparse_dim():
        result = (values.log_softmax if is_log else values.softmax)(dim - x.sparse_dim() + 1)
    else:
        pools = _pools(x, dim)
        spread = entries.per_entry(pools, values).expand_as(values)
        values = values - values.scatter_reduce(0, spread, values, "amax", include_self=False)[pools]
        totals = _pooled(values.exp(), pools)
        result = values - totals.log() if is_log else values.exp() / totals
    return with_values(x, result.to(x.dtype))


def _softmax_backward(is_log: bool, grad: Tensor, out: Tensor, dim: int, x: Tensor) -> Tensor:
    expect_shape("softmax_backward", "a gradient", grad, out.shape)
    out, dim = out.coalesce(), wrap_axis(dim, out.dim())
    above, values = values_at(grad, places_of(out))[0], out._values()
    terms = above if is_log else above * values
    if dim >= out.sparse_dim():
        totals = terms.sum(dim - out.sparse_dim() + 1, keepdim=True)
    else:
        totals = _pooled(terms, _pools(out, dim))
    return with_values(out, terms - (values.exp() if is_log else values) * totals)


sparse("_sparse_csr_sum.dim_dtype", layouts=(COMPRESSED,))(functools.partial(_reduce_matrix, False))
sparse("_sparse_csr_prod.dim_dtype", layouts=(COMPRESSED,))(functools.partial(_reduce_matrix, True))
for _name, _is_log in (("_sparse_softmax", False), ("_sparse_log_softmax", True)):
    sparse(_name, layouts=(COO,))(functools.partial(_softmax, _is_log))
    sparse(f"{_name}_backward_data", layouts=(COO,))(functools.partial(_softmax_backward, _is_log))
