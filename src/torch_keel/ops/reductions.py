"""Reductions."""

from __future__ import annotations

from typing import Any

import torch

from torch_keel.kernels.reduce import reduce
from torch_keel.kernels.reducers import Sum
from torch_keel.ops import inference
from torch_keel.ops.dtypes import element_of
from torch_keel.ops.layouts import wrap_axis
from torch_keel.ops.planning import planned
from torch_keel.runtime.plan import Plan
from torch_keel.runtime.view import View


@planned("sum", "sum.dim_IntList")
def sum_(plan: Plan, x: View, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> View:
    element = element_of(inference.on_stand_ins(torch.ops.aten.sum.dim_IntList, x, dim, keepdim, dtype=dtype).dtype)
    axes = [wrap_axis(axis, x.ndim) for axis in dim] if dim else range(x.ndim)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    output = plan.empty(shape, element)
    reduce(plan, Sum(element.type), [output], [x], axes)
    return output
