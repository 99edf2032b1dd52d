"""Reading by index."""

from __future__ import annotations

import torch

from torch_keel.bridge.ask_cpu import rehearse
from torch_keel.bridge.layouts import with_axis, wrap_axis
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general import lookup as kernels
from torch_keel.kernels.general.elementwise import reshaped
from torch_keel.kernels.general.lookup import Lookup, Rule
from torch_keel.ops.indexing.checks import axis_for_elements, vector
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

aten = torch.ops.aten


@planned("gather")
def gather(plan: Plan, x: View, dim: int, index: View, *, sparse_grad: bool = False) -> View:
    rehearse(aten.gather.default, x, dim, index)
    axis = axis_for_elements(x, dim, index)
    out = plan.empty(index.shape, x.element)
    if index.numel:
        kernels.gather(plan, Lookup.along(with_axis(x), axis, with_axis(index), Rule(RuntimeError)), with_axis(out))
    return out


@planned("index_select")
def index_select(plan: Plan, x: View, dim: int, index: View) -> View:
    axis, index = wrap_axis(dim, x.ndim), vector("index_select", index)
    rehearse(aten.index_select.default, x, dim, index)
    if not x.ndim and index.numel != 1:
        raise RuntimeError(f"index_select(): Index to scalar can have only 1 value, got {index.numel} value(s)")
    # For a bad index on axis 1, the CPU raises a RuntimeError.
    lookup = Lookup.slices(with_axis(x), {axis: index}, Rule(RuntimeError if axis == 1 else IndexError))
    out = kernels.gather(plan, lookup)
    return out if x.ndim else out.view()


@planned("take")
def take(plan: Plan, x: View, index: View) -> View:
    rehearse(aten.take.default, x, index)
    return kernels.gather(plan, Lookup.slices(reshaped(plan, x, x.numel), {0: index}, Rule(wraps=True)))
