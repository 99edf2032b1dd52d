"""Embedding tables."""

from __future__ import annotations

from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.bridge.ask_cpu import rehearse
from torch_keel.bridge.checks import must_repeat
from torch_keel.bridge.overlap import refuse_self_overlap
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.elementwise import as_bits, elementwise, fill, reshaped
from torch_keel.kernels.general.lookup import Lookup, Rule, gather
from torch_keel.kernels.general.reducers import average
from torch_keel.kernels.indexing.scatter import accumulate, store
from torch_keel.ops.reducing.statistics import vector_norm
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

aten = torch.ops.aten


@planned("embedding")
def embedding(plan: Plan, weight: View, indices: View, *gradient_options: Any) -> View:
    rehearse(aten.embedding.default, weight, indices)
    return gather(plan, Lookup.slices(weight, {0: indices}, Rule()))


def _per_use(total: Any, uses: Any) -> Any:
    return average(total, k.greatest(uses, 1))


@planned("embedding_dense_backward", state=must_repeat)
def embedding_backward(plan: Plan, grad: View, indices: View, rows: int, padding: int, by_frequency: bool) -> View:
    if indices.element not in (k.int32, k.int64):
        raise RuntimeError(f"embedding_backward: the indices must be int32 or int64, not {indices.element}")
    if not grad.ndim or grad.numel != indices.numel * grad.shape[-1]:
        raise RuntimeError(f"embedding_backward: {list(grad.shape)} is no gradient for indices {list(indices.shape)}")
    out = plan.empty((rows, grad.shape[-1]), grad.element)
    fill(plan, as_bits(out), 0)
    lookup = Lookup.slices(out, {0: indices}, Rule(), padding)
    accumulate(plan, lookup, reshaped(plan, grad, *lookup.shape), "sum", must_repeat())
    if by_frequency:
        uses = fill(plan, plan.empty((rows,), k.int64), 0)
        accumulate(plan, Lookup.slices(uses, {0: indices}, Rule(), padding), 1, "sum", must_repeat())
        elementwise(plan, _per_use, [out], [out, uses.unsqueeze(1)])
    return out


def _shrunk(x: Any, norm: Any, most: Any) -> Any:
    return k.where(norm > most, x * (most / (norm + 1e-7)), x)


@planned("embedding_renorm_")
def embedding_renorm_(plan: Plan, weight: View, indices: View, most: float, order: float) -> View:
    rehearse(aten.embedding_renorm_.default, weight, indices, most, order)
    refuse_self_overlap(weight)
    lookup, real = Lookup.slices(weight, {0: indices}, Rule(wraps=True)), weight.element.type.real
    rows = gather(plan, lookup)
    norms = vector_norm(plan, plan.empty((*indices.shape, 1), k.holder(real)), rows, order, [indices.ndim])
    elementwise(plan, _shrunk, [rows], [rows, norms, k.Scalar(most, real)])
    store(plan, lookup, rows, False)
    return weight
