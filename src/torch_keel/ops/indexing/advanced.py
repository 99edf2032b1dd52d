"""x[indices], where the indices are tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import tensors
from torch_keel.bridge.checks import must_repeat
from torch_keel.bridge.layouts import broadcast, elementwise_strides
from torch_keel.bridge.overlap import refuse_sharing, share_storage
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.lookup import Lookup, Rule, gather
from torch_keel.kernels.indexing.scatter import accumulate, store
from torch_keel.ops.indexing.masks import masked_select
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View
from torch_keel.warn import warn

_MASKS = (torch.bool, torch.uint8)


def _check_mask(x: Tensor, mask: Tensor, axis: int) -> None:
    if mask.dtype is torch.uint8:
        warn("indexing with dtype torch.uint8 is now deprecated, please use a dtype torch.bool instead.")
    if mask.shape != x.shape[axis : axis + mask.dim()]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed tensor "
            f"{list(x.shape)} from dimension {axis}"
        )


def _positions(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Integer indices on the tensor's device, in place of masks and of indices on the CPU."""
    device = x.device
    result: list[Tensor | None] = []
    for given in indices:
        if given is None:
            result.append(None)
            continue
        if given.device != device and not given.is_cpu:
            raise RuntimeError(
                f"indices should be either on cpu or on the same device as the indexed tensor ({device})"
            )
        if given.dtype in _MASKS:
            _check_mask(x, given, len(result))
            result += given.nonzero().to(device).unbind(1)
        else:
            result.append(given.to(device) if given.is_cpu else given)
    return result


def _lookup(x: View, indices: Sequence[View | None]) -> Lookup:
    given = {axis: index for axis, index in enumerate(indices) if index}
    if len(indices) > x.ndim:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim} (got {len(indices)})")
    if not given:
        raise IndexError("at least one index must be provided")
    if any(index.element not in (k.int32, k.int64) for index in given.values()):
        raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    try:
        shape = broadcast(*(index.shape for index in given.values()))
    except RuntimeError:
        shapes = ", ".join(str(list(index.shape)) for index in given.values())
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
        ) from None
    if 0 not in shape and not all(x.shape[axis] for axis in given):
        raise IndexError("index is out of bounds for dimension with size 0")
    return Lookup.slices(x, {axis: index.expand(shape) for axis, index in given.items()}, Rule(wraps=True))


def _plan_index(plan: Plan, x: View, indices: Sequence[View | None]) -> View:
    lookup = _lookup(x, indices)
    operands = [x.restride(lookup.shape, lookup.strides), *(key.indices for key in lookup.keys)]
    return gather(plan, lookup, plan.empty(lookup.shape, x.element, elementwise_strides(lookup.shape, operands)))


def _plan_put(plan: Plan, x: View, indices: Sequence[View | None], values: Any, add: bool) -> View:
    lookup = _lookup(x, indices)
    if isinstance(values, View):
        sizes = zip(reversed(values.shape), reversed(lookup.shape))
        if values.ndim > len(lookup.shape) or any(size not in (1, wanted) for size, wanted in sizes):
            raise RuntimeError(
                f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to indexing result "
                f"of shape {list(lookup.shape)}"
            )
    if add:
        accumulate(plan, lookup, values, "sum", must_repeat())
    else:
        store(plan, lookup, values, must_repeat())
    return x


_index = operation(_plan_index, "index.planned")
_put = operation(_plan_put, "index_put_.planned", late=("values",), state=must_repeat)


@direct("index.Tensor", "_unsafe_index.Tensor")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype is torch.bool and mask.shape == x.shape and mask.device == x.device:
        return masked_select(x, mask)
    return _index(x, _positions(x, indices))  # type: ignore[no-any-return]


@direct("index_put_", "_index_put_impl_")
def index_put_(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, add: bool = False, unsafe: bool = False
) -> Tensor:
    if values.dtype != x.dtype:
        raise RuntimeError(
            "Index put requires the source and destination dtypes match, "
            f"got {x.dtype} for the destination and {values.dtype} for the source."
        )
    *before, mask = indices or [None]
    one_value = not add and values.numel() == 1 and tensors.is_ours(x)
    if one_value and mask is not None and mask.dtype is torch.bool and all(each is None for each in before):
        # One value through one mask needs no count, so the host does not wait.
        _check_mask(x, mask, len(before))
        after = [1] * (x.dim() - len(before) - mask.dim())
        return x.masked_fill_(mask.to(x.device).view(*mask.shape, *after), values.view(()) if values.dim() else values)
    refuse_sharing("index_put_", x, [values, *indices])
    positions = [
        each.clone() if each is not None and share_storage(x, each) else each for each in _positions(x, indices)
    ]
    return _put(x, positions, values, add)  # type: ignore[no-any-return]


@direct("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(x: Tensor, *args: Any) -> Tensor:
    return index_put_(x.clone(), *args)
