"""Distinct values, and distinct slices. No NaN equals another."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.layouts import wrap_axis
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.reducing.radix import sort_keys
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

Results = tuple[Tensor, Tensor, Tensor]

_MANY = 2**16


def _starts(rows: Tensor) -> Tensor:
    """Along the first axis, whether each slice differs from the one before."""
    differs = rows[1:] != rows[:-1]
    first = rows.new_ones(min(len(rows), 1), dtype=torch.bool)
    return torch.cat([first, differs.flatten(1).any(1) if rows.dim() > 1 else differs])


def _runs(rows: Tensor, order: Tensor | None, wants_inverse: bool, wants_counts: bool) -> Results:
    """`order` says where the rows were before they were sorted."""
    starts = _starts(rows)
    firsts = starts.nonzero().view(-1)
    inverse = starts.cumsum(0).sub_(1) if wants_inverse else firsts.new_empty(0)
    if wants_inverse and order is not None:
        inverse = torch.empty_like(inverse).scatter_(0, order, inverse)
    counts = firsts.diff(append=firsts.new_full((1,), len(rows))) if wants_counts else firsts.new_empty(0)
    return rows.contiguous()[firsts], inverse, counts


def _above(x: Any, least: Any) -> Any:
    return x - least


def _restored(key: Any, position: Any, least: Any) -> tuple[Any, Any]:
    return k.cast(key, k.i64) + least, position


def _plan_narrow_sort(plan: Plan, x: View, least: k.Late, bits: int) -> list[View]:
    keys, results = plan.empty((1, x.numel), k.uint32), [plan.empty(x.shape, k.int64) for _ in range(2)]
    elementwise(plan, _above, [keys], [x, k.Scalar(least, k.i64)])
    found = [view.view(x.numel) for view in sort_keys(plan, keys, bits)]
    elementwise(plan, _restored, results, [*found, k.Scalar(least, k.i64)])
    return results


_narrow_sort = operation(_plan_narrow_sort, "unique.sort", late=("least",))


def _sorted(flat: Tensor) -> Any:
    """The sorted values, and where they were.

    A radix sort takes fewer passes over fewer bits, and labels and ids seldom span even 32. For a long list, that is
    worth reading its range back.
    """
    if flat.dtype is torch.int64 and len(flat) >= _MANY:
        least, most = torch.stack(flat.aminmax()).tolist()
        if (bits := (most - least).bit_length()) <= 32:
            return _narrow_sort(flat, least, bits)
    return flat.sort()


def _of_values(x: Tensor, sort: bool, wants_inverse: bool, wants_counts: bool) -> Results:
    if x.is_complex():
        raise NotImplementedError(f"unique is not implemented for {x.dtype}")
    flat, order = _sorted(x.reshape(-1)) if sort else (x.reshape(-1), None)
    values, inverse, counts = _runs(flat, order, wants_inverse, wants_counts)
    return values, inverse.view(x.shape) if wants_inverse else inverse, counts


def _lexical_order(keys: Tensor) -> Tensor:
    """`keys` is [column, row]. Each round ranks the rows within columns, and joins the columns in pairs."""
    rows = keys.shape[1]
    while len(keys) > 1:
        values, order = keys.sort()
        ranks = torch.zeros_like(order).scatter_(1, order[:, 1:], (values[:, 1:] != values[:, :-1]).cumsum(1))
        keys = ranks[::2] * rows
        keys[: len(ranks) // 2] += ranks[1::2]
    return keys[0].argsort()


def _of_slices(x: Tensor, dim: int, sort: bool) -> Results:
    if not x.dim():
        raise IndexError(f"unique: Dimension specified as {dim} but tensor has no dimensions")
    rows = x.movedim(wrap_axis(dim, x.dim()), 0)
    if 0 in rows.shape[1:]:
        raise RuntimeError("There are 0 sized dimensions, and they aren't selected, so unique cannot be applied")
    if x.is_complex():
        raise NotImplementedError(f"unique is not implemented for {x.dtype}")
    order = _lexical_order(rows.reshape(len(rows), -1).t()) if sort and len(rows) else None
    # The CPU gives the inverse and the counts, asked or not.
    values, inverse, counts = _runs(rows if order is None else rows[order], order, True, True)
    return values.movedim(0, dim), inverse, counts


@direct("_unique2")
def unique(x: Tensor, in_order: bool = True, wants_inverse: bool = False, wants_counts: bool = False) -> Results:
    return _of_values(x, True, wants_inverse, wants_counts)


@direct("_unique")
def unique_without_counts(x: Tensor, in_order: bool = True, wants_inverse: bool = False) -> tuple[Tensor, Tensor]:
    return _of_values(x, True, wants_inverse, False)[:2]


@direct("unique_dim")
def unique_dim(x: Tensor, dim: int, *wanted: bool) -> Results:
    return _of_slices(x, dim, True)


@direct("unique_dim_consecutive")
def unique_dim_consecutive(x: Tensor, dim: int, *wanted: bool) -> Results:
    return _of_slices(x, dim, False)


@direct("unique_consecutive")
def unique_consecutive(
    x: Tensor, wants_inverse: bool = False, wants_counts: bool = False, dim: int | None = None
) -> Results:
    if dim is None or (dim == 0 and x.dim() == 1):
        return _of_values(x, False, wants_inverse, wants_counts)
    return _of_slices(x, dim, False)
