"""Bags of embeddings."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.checks import must_repeat
from torch_keel.bridge.planning import planned
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import as_bits, elementwise, fill, generate
from torch_keel.kernels.general.lookup import Lookup, Places, Rule
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import ArgExtreme, Sum, average
from torch_keel.kernels.indexing.scatter import accumulate
from torch_keel.kernels.reducing.search import bisect_cost
from torch_keel.kernels.reducing.segments import Segments, checked_offsets, reduce_segments
from torch_keel.ops.indexing.embeddings import embedding_backward
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_SUM, _MEAN, _MAX = range(3)


class _Words(NamedTuple):
    """Reads, in a kernel, the embedding that each index names, times that index's weight if it has one."""

    places: Places
    scales: Strided | None = None

    @classmethod
    def of(cls, weight: View, indices: View, padding: int, scales: View | None = None) -> _Words:
        lookup = Lookup.slices(weight, {0: indices}, Rule(RuntimeError), padding if padding >= 0 else None)
        return cls(lookup.places(), Strided.of(scales) if scales else None)

    def read(self, position: Any, column: Any) -> tuple[Any, Any]:
        ((offset, valid),) = self.places.find([position, column])
        value = self.places.table.buffer.get(offset, valid)
        return value * self.scales.get([position]) if self.scales else value, valid


def _word(at: Any, words: _Words, *_: Any) -> tuple[Any, Any]:
    return words.read(*at[1:])


def _one(at: Any, indices: Strided, padding: Any) -> tuple[Any, Any]:
    return 1, indices.get([at[1]]) != padding


def _total(at: Any, state: Any, *_: Any) -> Any:
    return state[0]


def _mean(at: Any, state: Any, words: _Words, sizes: Strided, indices: Strided) -> Any:
    return average(state[0], k.greatest(sizes.get([at[1]]), 1))


def _largest(at: Any, state: Any, words: _Words, sizes: Strided, indices: Strided) -> tuple[Any, Any]:
    value, position = state
    found = position < 2**63 - 1
    return k.where(found, value, 0.0), indices.get([k.cast(position, k.index_type())], found)


def _bag_of(at: Any, bags: Segments) -> Any:
    number, found = bags.find(0, at[0])
    return k.where(found, number, -1)


def _check(weight: View, indices: View, offsets: View, mode: int, scales: View | None, has_end: bool) -> None:
    problem = None
    if weight.ndim != 2 or not weight.element.type.is_float:
        problem = f"weight has to be a 2D tensor of floats, but got {weight.element} of shape {list(weight.shape)}"
    elif any(each.ndim != 1 or each.element not in (k.int32, k.int64) for each in (indices, offsets)):
        problem = f"indices and offsets have to be 1D tensors of int32 or int64, but got {indices} and {offsets}"
    elif has_end and not offsets.numel:
        problem = "include_last_offset: number of offset should be at least 1"
    elif scales and (mode != _SUM or scales.element is not weight.element or scales.shape != indices.shape):
        problem = f"per_sample_weights needs mode='sum', the dtype {weight.element} and the shape {list(indices.shape)}"
    if problem:
        raise RuntimeError(f"embedding_bag: {problem}")


@planned("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    plan: Plan,
    weight: View,
    indices: View,
    offsets: View,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    scales: View | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> tuple[View, ...]:
    """Also gives each index's bag, each bag's size, and the index that each maximum came from."""
    _check(weight, indices, offsets, mode, scales, has_end)
    count, type_ = offsets.numel - has_end, weight.element.type
    integer = indices.element if indices.element is offsets.element else k.int64
    out, owners = plan.empty((count, weight.shape[1]), weight.element), plan.empty(indices.shape, integer)
    sizes, winners = plan.empty((count,), integer), plan.empty(out.shape if mode == _MAX else (0,), integer)
    if not count:
        return out, fill(plan, owners, -1), sizes, winners
    bags = checked_offsets(plan, offsets.unsqueeze(0), count, indices.numel, True)
    generate(plan, _bag_of, [owners], bags, cost=bisect_cost(count))
    reduce_segments(plan, Sum(k.i64), [sizes.view(1, count, 1)], bags, _one, _total, Strided.of(indices), padding)
    outputs = [view.unsqueeze(0) for view in ((out, winners) if mode == _MAX else (out,))]
    reducer, finish = ArgExtreme(type_, True) if mode == _MAX else Sum(type_), (_total, _mean, _largest)[mode]
    words = _Words.of(weight, indices, padding, scales)
    reduce_segments(plan, reducer, outputs, bags, _word, finish, words, Strided.of(sizes), Strided.of(indices))
    return out, owners, sizes, winners


def _bag(owners: Strided, position: Any, count: Any) -> tuple[Any, Any]:
    bag = owners.get([position])
    return k.cast(bag, k.index_type()), (bag >= 0) & (bag < count)


def _share(at: Any, grad: Strided, owners: Strided, count: Any, sizes: Any, scales: Any) -> Any:
    bag, found = _bag(owners, at[0], count)
    share = grad.get([bag, at[1]], found)
    if sizes:
        share = share / k.cast(k.greatest(sizes.get([bag], found), 1), share.type)
    return share * scales.get(at[:1]) if scales else share


def _unless_empty(grad: Any, size: Any) -> Any:
    return k.where(size > 0, grad, 0.0)


@planned("_embedding_bag_dense_backward", state=must_repeat)
def dense_backward(
    plan: Plan,
    grad: View,
    indices: View,
    owners: View,
    sizes: View,
    winners: View,
    rows: int,
    by_frequency: bool,
    mode: int,
    scales: View | None,
    padding: int = -1,
) -> View:
    count, columns = grad.shape
    if sizes.shape != (count,) or (winners.shape != grad.shape if mode == _MAX else owners.shape != indices.shape):
        raise RuntimeError(f"{plan.name}: a gradient of shape {list(grad.shape)} does not fit the forward pass's bags")
    if mode == _MAX:
        out, shares = plan.empty((rows, columns), grad.element), plan.empty(grad.shape, grad.element)
        fill(plan, as_bits(out), 0)
        elementwise(plan, _unless_empty, [shares], [grad, sizes.unsqueeze(1)])
        accumulate(plan, Lookup.along(out, 0, winners, Rule(RuntimeError)), shares, "sum", must_repeat())
        return out
    shares = plan.empty((indices.numel, columns), grad.element)
    factors = Strided.of(sizes) if mode == _MEAN else None, Strided.of(scales) if scales else None
    generate(plan, _share, [shares], Strided.of(grad), Strided.of(owners), count, *factors)
    return embedding_backward(plan, shares, indices, rows, padding, by_frequency)


@direct("_embedding_bag_backward")
def backward(grad: Tensor, indices: Tensor, offsets: Tensor, owners: Tensor, sizes: Tensor, *args: Any) -> Any:
    winners, rows, by_frequency, mode, sparse, *rest = args
    if sparse:
        given = grad, indices, offsets, owners, sizes, rows, by_frequency, mode
        return torch.ops.aten._embedding_bag_sparse_backward(*given, *rest)
    given = grad, indices, owners, sizes, winners, rows, by_frequency, mode
    return torch.ops.aten._embedding_bag_dense_backward(*given, *rest)


def _product(at: Any, column: Any, grad: Strided, owners: Strided, count: Any, words: _Words) -> tuple[Any, Any]:
    (bag, found), (value, valid) = _bag(owners, at[0], count), words.read(at[0], column)
    return grad.get([bag, column], found) * value, found & valid


@planned("_embedding_bag_per_sample_weights_backward")
def scales_backward(
    plan: Plan, grad: View, weight: View, indices: View, offsets: View, owners: View, mode: int, padding: int = -1
) -> View:
    if mode != _SUM or grad.shape[1:] != weight.shape[1:] or owners.shape != indices.shape:
        raise RuntimeError(f"{plan.name}: needs mode='sum', and the bags of the forward pass")
    out = plan.empty(indices.shape, grad.element)
    arguments = Strided.of(grad), Strided.of(owners), grad.shape[0], _Words.of(weight, indices, padding)
    fold(plan, Sum(grad.element.type), [out], grad.shape[1], _product, *arguments, adjacent=True, cost=32)
    return out
