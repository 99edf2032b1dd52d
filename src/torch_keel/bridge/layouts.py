"""The shapes and strides that PyTorch gives its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.plans.view import Shape, View, dense_strides

_CHANNELS_LAST = {torch.channels_last: 4, torch.channels_last_3d: 5}


def layout_of(tensor: torch.Tensor) -> View:
    """A view with a tensor's shape and strides and no memory, to ask about its layout."""
    return View(0, k.uint8, tensor.shape, tensor.stride())


def channels_last(ndim: int) -> list[int]:
    return [0, *range(2, ndim), 1]


def strides_for(shape: Sequence[int], memory_format: Any) -> Shape:
    if memory_format in (None, torch.contiguous_format):
        return dense_strides(shape)
    if _CHANNELS_LAST.get(memory_format) != len(shape):
        return torch.empty(shape, device="meta", memory_format=memory_format).stride()  # raises, in PyTorch's words
    return dense_strides(shape, channels_last(len(shape)))


def is_channels_last(view: View) -> bool:
    """As PyTorch's `suggest_memory_format`. Where sizes of 1 make the strides fit both orders, the answer is no."""
    if view.ndim not in (4, 5) or 0 in view.shape or not view.strides[1]:
        return False
    least = view.strides[1]
    for axis in reversed(channels_last(view.ndim)):
        if view.strides[axis] < least or (axis == 0 and least == view.strides[1]):
            return False
        least = view.strides[axis] * view.shape[axis]
    return True


def like_input(shape: Sequence[int], *views: View) -> Shape:
    """Strides for an image op's result: channels last if any of the views is."""
    return dense_strides(shape, channels_last(len(shape)) if any(map(is_channels_last, views)) else None)


def broadcast(*shapes: Sequence[int]) -> Shape:
    ndim = max(map(len, shapes), default=0)
    result = [1] * ndim
    for shape in shapes:
        for axis, size in enumerate(shape, ndim - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise RuntimeError(
                    f"The size of tensor a ({result[axis]}) must match the size of tensor b ({size}) "
                    f"at non-singleton dimension {axis}"
                )
    return tuple(result)


def elementwise_strides(shape: Shape, views: Sequence[View]) -> Shape:
    """The strides of an elementwise result. Its axes lie in the inputs' order; if those differ, the first wins."""
    if all(view.shape == shape for view in views):
        if all(view.is_contiguous for view in views):
            return dense_strides(shape)
        if len(shape) == 4 and all(view.permute(channels_last(4)).is_contiguous for view in views):
            return dense_strides(shape, channels_last(4))
        if all(view.is_dense and view.strides == views[0].strides for view in views):
            return views[0].strides
    strides = [view.expand(shape).strides for view in views]

    def is_outside(a: int, b: int) -> bool | None:
        for each in strides:
            if each[a] and each[b] and (each[a] != each[b] or shape[a] > shape[b]):
                return each[a] >= each[b]
        return None

    inner_first = list(reversed(range(len(shape))))
    for i in range(1, len(shape)):
        moving = i
        for j in reversed(range(i)):
            verdict = is_outside(inner_first[j], inner_first[moving])
            if verdict:
                inner_first[j], inner_first[moving], moving = inner_first[moving], inner_first[j], j
            elif verdict is not None:
                break
    return dense_strides(shape, inner_first[::-1])


def preserved_strides(view: View, memory_format: Any = None) -> Shape:
    """The strides of `empty_like`."""
    if memory_format not in (None, torch.preserve_format):
        return strides_for(view.shape, memory_format)
    return view.strides if view.is_dense else elementwise_strides(view.shape, [view])


def wrap_axis(axis: int, ndim: int) -> int:
    """A 0-dim tensor counts as having one axis."""
    ndim = max(ndim, 1)
    if not -ndim <= axis < ndim:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {axis})")
    return axis % ndim


def with_axis(view: View) -> View:
    """A 0-dim tensor is treated as if it had one element."""
    return view if view.ndim else view.view(1)
