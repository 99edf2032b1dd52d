"""cat and stack."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from torch_keel.bridge.dtypes import DTYPES, element_of
from torch_keel.bridge.layouts import channels_last, is_channels_last, wrap_axis
from torch_keel.bridge.planning import planned
from torch_keel.kernels.indexing.join import join
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, dense_strides


def _check_shapes(pieces: Sequence[tuple[int, View]], axis: int) -> None:
    first = pieces[0][1].shape
    before, after = first[:axis], first[axis + 1 :]
    for number, piece in pieces:
        shape = piece.shape
        if len(shape) != len(first):
            raise RuntimeError(f"Tensors must have same number of dimensions: got {len(first)} and {len(shape)}")
        if shape[:axis] != before or shape[axis + 1 :] != after:
            wanted, got = next(pair for i, pair in enumerate(zip(first, shape)) if i != axis and pair[0] != pair[1])
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {axis}. "
                f"Expected size {wanted} but got size {got} for tensor number {number} in the list."
            )


@planned("cat")
def cat(plan: Plan, tensors: Sequence[View], dim: int = 0) -> View:
    if not tensors:
        raise ValueError("torch.cat(): expected a non-empty list of Tensors")
    for number, tensor in enumerate(tensors):
        if not tensor.shape:
            raise RuntimeError(f"zero-dimensional tensor (at position {number}) cannot be concatenated")
    element = element_of(functools.reduce(torch.promote_types, {DTYPES[each.element] for each in tensors}))
    # For old programs' sake, a tensor of shape [0] goes with any other.
    pieces = [(number, tensor) for number, tensor in enumerate(tensors) if tensor.shape != (0,)]
    if not pieces:
        return plan.empty((0,), element)
    shape = list(pieces[0][1].shape)
    axis = wrap_axis(dim, len(shape))
    _check_shapes(pieces, axis)
    shape[axis] = sum(piece.shape[axis] for _, piece in pieces)
    order = channels_last(len(shape)) if all(map(is_channels_last, tensors)) else None
    out = plan.empty(shape, element, dense_strides(shape, order))
    join(plan, out, [piece for _, piece in pieces], axis)
    return out


@planned("stack", "_stack")
def stack(plan: Plan, tensors: Sequence[View], dim: int = 0) -> View:
    first = tensors[0].shape
    axis = wrap_axis(dim, len(first) + 1)
    for number, tensor in enumerate(tensors):
        if tensor.shape != first:
            raise RuntimeError(
                f"stack expects each tensor to be equal size, but got {list(first)} at entry 0 "
                f"and {list(tensor.shape)} at entry {number}"
            )
    shape = (*first[:axis], 1, *first[axis:])
    # The stride of the new axis decides whether the result is channels last.
    strides = [
        (*x.strides[:axis], x.strides[axis] * first[axis] if first[axis:] else 1, *x.strides[axis:]) for x in tensors
    ]
    return cat(plan, [tensor.restride(shape, each) for tensor, each in zip(tensors, strides)], axis)
