"""Finding, merging and rearranging entries. Ops are written for COO, and the other layouts pass through it here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge.checks import require
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels import sparse as kernels
from torch_keel.ops.sparse.structure import COO, sparse

aten = torch.ops.aten

_BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)
_IN_BLOCKS = (torch.sparse_bsr, torch.sparse_bsc)

# Every index that leads to memory passes through this, which raises for one that is out of range.
places = operation(kernels.places, "sparse_indices")
_line_numbers = operation(kernels.line_numbers, "sparse_lines")


def coo(indices: Tensor, values: Tensor, shape: Sequence[int], coalesced: bool = False) -> Tensor:
    options = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device, "is_coalesced": coalesced}
    made: Tensor = aten._sparse_coo_tensor_with_dims_and_tensors(
        len(indices), values.dim() - 1, shape, indices, values, **options
    )
    return made


def of_parts(layout: torch.layout, shape: Sequence[int], *parts: Tensor) -> Tensor:
    options = {"dtype": parts[2].dtype, "layout": layout, "device": parts[2].device}
    made: Tensor = aten._sparse_compressed_tensor_unsafe(*parts, shape, **options)
    return made


def index_tensors(x: Tensor) -> tuple[Tensor, ...]:
    if x.is_sparse:
        return (x._indices(),)
    return (x.ccol_indices(), x.row_indices()) if x.layout in _BY_COLUMN else (x.crow_indices(), x.col_indices())


def values_of(x: Tensor) -> Tensor:
    return x._values() if x.is_sparse else x.values()


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """A tensor with the same entries as x, wherever its values are."""
    indices = [each.to(values.device, copy=True) for each in index_tensors(x)]
    if x.is_sparse:
        return coo(indices[0], values, (*sparse_shape(x), *values.shape[1:]), x.is_coalesced())
    return of_parts(x.layout, x.shape, *indices, values)


def sparse_shape(x: Tensor) -> torch.Size:
    return x.shape[: x.sparse_dim()]


def as_coo(x: Tensor) -> Tensor:
    return x if x.is_sparse else aten._to_sparse.sparse_dim(x, 2)


def places_of(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """The place of each entry of a COO tensor, along all its sparse axes or some."""
    indices, shape = x._indices(), list(sparse_shape(x))
    if axes is not None:
        indices, shape = torch.cat([indices[:0], *(indices[axis, None] for axis in axes)]), [shape[a] for a in axes]
    found: Tensor = places(indices, shape)
    return found


def locate(dense: Tensor, x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """A view of a dense tensor, and the indices into it of a COO tensor's entries."""
    if not x.sparse_dim():
        return dense[None], (places_of(x),)
    return dense, tuple(places(row[None], [x.shape[axis]], axis) for axis, row in enumerate(x._indices()))


def sums(values: Tensor, groups: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, groups, values)


def per_entry(flags: Tensor, values: Tensor) -> Tensor:
    """A number for each entry, in a shape that broadcasts over its values."""
    return flags.view(-1, *[1] * (values.dim() - 1))


def values_at(x: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's values at some places, and whether it has an entry at each."""
    x = x.coalesce()
    known, values = places_of(x), x._values()
    if not len(known):
        return values.new_zeros(len(wanted), *values.shape[1:]), torch.zeros_like(wanted, dtype=torch.bool)
    nearest = torch.searchsorted(known, wanted).clamp_(max=len(known) - 1)
    found = known[nearest] == wanted
    return values[nearest].masked_fill_(~per_entry(found, values), 0), found


def spans(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """For every position in some ranges: the range's number, and the position."""
    owners = torch.repeat_interleave(counts)
    return owners, torch.arange(len(owners), device=owners.device) + (starts + counts - counts.cumsum(0))[owners]


@sparse("_coalesce", layouts=(COO,))
def coalesce(x: Tensor) -> Tensor:
    found, groups = places_of(x).unique(return_inverse=True)
    indices = x._indices().new_empty(x.sparse_dim(), len(found))
    for axis, size in reversed(list(enumerate(sparse_shape(x)))):
        indices[axis], found = found % size, found // size
    return coo(indices, sums(x._values(), groups, len(found)), x.shape, True)


def compressed(x: Tensor, layout: torch.layout, block: Sequence[int], index_dtype: torch.dtype) -> Tensor:
    """A COO tensor in another layout. Sparse axes before the last two become batch axes."""
    (*batch, rows, columns), (*outer, i, j), values = sparse_shape(x), x._indices(), x._values()
    height, width = block if layout in _IN_BLOCKS else (1, 1)
    require(
        min(height, width) > 0 and not (rows % height or columns % width),
        f"tensor sparse size ({rows},{columns}) must be divisible by given blocksize ({height},{width})",
    )
    order = -1 if layout in _BY_COLUMN else 1
    (lines, length), pair = (rows // height, columns // width)[::order], (i // height, j // width)[::order]
    found, groups = places(torch.stack([*outer, *pair]), [*batch, lines, length]).unique(return_inverse=True)
    blocks = sums(values, (groups * height + i % height) * width + j % width, len(found) * height * width)

    matrices = math.prod(batch)
    firsts = torch.arange(matrices, device=x.device)[:, None] * lines + torch.arange(lines + 1, device=x.device)
    offsets, count = torch.searchsorted(found, firsts * length), len(found) // max(matrices, 1)
    offsets = offsets - offsets[:, :1]
    require(not batch or (offsets[:, -1] == count).all(), "Expect the same number of specified elements per batch.")
    indices = offsets.view(*batch, lines + 1), (found % max(length, 1)).view(*batch, count)
    blocks = blocks.view(*batch, count, *(block if layout in _IN_BLOCKS else ()), *values.shape[1:])
    return of_parts(layout, x.shape, *(each.to(index_dtype) for each in indices), blocks)


def _block_of(x: Tensor) -> Sequence[int]:
    return values_of(x).shape[index_tensors(x)[0].dim() :][:2] if x.layout in _IN_BLOCKS else ()


def in_layout_of(model: Tensor, x: Tensor) -> Tensor:
    return x if model.is_sparse else compressed(x, model.layout, _block_of(model), index_tensors(model)[0].dtype)


@sparse("_to_sparse")
def convert(x: Tensor, *, layout: Any = None, blocksize: Sequence[int] | None = None, dense_dim: Any = None) -> Tensor:
    layout, block = layout or torch.sparse_coo, blocksize or _block_of(x)
    require(dense_dim is None, "to_sparse: dense_dim argument is supported only for dense tensors")
    require(bool(block) if layout in _IN_BLOCKS else not blocksize, f"to_sparse: blocksize {blocksize} for {layout}")
    if layout == torch.sparse_coo:
        return as_coo(x).clone()
    require(x.sparse_dim() == 2, f"to_sparse: {layout} needs 2 sparse dimensions, but got {x.sparse_dim()}")
    return compressed(as_coo(x), layout, block, index_tensors(x)[0].dtype)


sparse("_to_sparse_csr")(lambda x, dense_dim=None: convert(x, layout=torch.sparse_csr, dense_dim=dense_dim))
sparse("_to_sparse_csc")(lambda x, dense_dim=None: convert(x, layout=torch.sparse_csc, dense_dim=dense_dim))
sparse("_to_sparse_bsr")(lambda x, b, dim=None: convert(x, layout=torch.sparse_bsr, blocksize=b, dense_dim=dim))
sparse("_to_sparse_bsc")(lambda x, b, dim=None: convert(x, layout=torch.sparse_bsc, blocksize=b, dense_dim=dim))


def add_into(dense: Tensor, x: Tensor, alpha: Any = 1) -> Tensor:
    x = as_coo(x)
    view, indices = locate(dense, x)
    values = x._values().to(dense.dtype)
    view.index_put_(indices, values if alpha == 1 else values * alpha, accumulate=True)
    return dense


@sparse("_to_dense")
def to_dense(x: Tensor, dtype: torch.dtype | None = None, masked_grad: bool | None = None) -> Tensor:
    require(dtype is None, "dtype argument is not supported by sparse_to_dense")
    return add_into(values_of(x).new_zeros(x.shape), x)


@sparse("_to_copy")
def to_copy(x: Tensor, *, layout: Any = None, memory_format: Any = None, **options: Any) -> Tensor:
    require(layout in (None, x.layout), f"to(options) doesn't support converting {x.layout} to {layout}")
    require(memory_format in (None, torch.preserve_format), f"unsupported memory format option {memory_format}")
    return with_values(x, aten._to_copy(values_of(x), **options))


@direct("_convert_indices_from_coo_to_csr")
def offsets_of_rows(rows: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    firsts = torch.arange(size + 1, device=rows.device)
    return torch.searchsorted(places(rows.reshape(1, -1), [size]), firsts, out_int32=out_int32)


@direct("_convert_indices_from_csr_to_coo")
def indices_of_entries(offsets: Tensor, others: Tensor, *, out_int32: bool = False, transpose: bool = False) -> Tensor:
    require(
        offsets.dim() == others.dim() > 0 and offsets.shape[:-1] == others.shape[:-1] and offsets.shape[-1],
        f"compressed indices of shape {list(offsets.shape)} do not go with plain ones of {list(others.shape)}",
    )
    lines = _line_numbers(offsets.reshape(-1, offsets.shape[-1]), others.shape[-1]).view(others.shape)
    batch = torch.meshgrid([torch.arange(size, device=lines.device) for size in lines.shape], indexing="ij")[:-1]
    pair = (others, lines) if transpose else (lines, others)
    return torch.stack([*batch, *pair]).flatten(1).to(torch.int32 if out_int32 else torch.int64)


@direct("_validate_compressed_sparse_indices")
def validate(is_by_row: bool, offsets: Tensor, others: Tensor, lines: int, length: int, count: int) -> None:
    offsets_name, name = ("crow_indices", "col_indices") if is_by_row else ("ccol_indices", "row_indices")
    rises = (offsets[..., 0] == 0).all() & (offsets[..., -1] == count).all() & (offsets.diff() >= 0).all()
    require(rises, f"`{offsets_name}` must rise from 0 to the number of entries, {count}.")
    require(((others >= 0) & (others < length)).all(), f"`0 <= {name} < {length}` is not satisfied.")
    same_line = indices_of_entries(offsets, others)[-2].view(others.shape).diff() == 0
    require(not (same_line & (others.diff() <= 0)).any(), f"`{name}` must be sorted and distinct in each line.")
