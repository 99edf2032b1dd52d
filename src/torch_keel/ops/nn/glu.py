"""The gated linear unit: one half of a tensor times the sigmoid of the other."""

from __future__ import annotations

from typing import Any

from torch_keel.bridge.layouts import elementwise_strides, wrap_axis
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.lang import maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _halves(x: View, axis: int) -> list[View]:
    if not x.ndim:
        raise RuntimeError("glu does not support 0-dimensional tensors")
    axis = wrap_axis(axis, x.ndim)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise RuntimeError(f"glu: Halving dimension must be even, but dimension {axis} is size {x.shape[axis]}")
    if not x.element.type.is_float:
        raise NotImplementedError(f"glu is not implemented for {x.element}: convert to a floating point dtype")
    return [x.narrow(axis, 0, half), x.narrow(axis, half, half)]


def _gated(x: Any, gate: Any) -> Any:
    return x * maths.sigmoid(gate)


def _gated_backward(grad: Any, x: Any, gate: Any) -> Any:
    share = maths.sigmoid(gate)
    return grad * share, grad * x * share * (1 - share)


@planned("glu")
def glu(plan: Plan, x: View, dim: int = -1) -> View:
    halves = _halves(x, dim)
    result = plan.empty(halves[0].shape, x.element, elementwise_strides(halves[0].shape, halves))
    elementwise(plan, _gated, [result], halves, cost=32)
    return result


@planned("glu_backward")
def glu_backward(plan: Plan, grad: View, x: View, dim: int) -> View:
    halves, result = _halves(x, dim), plan.empty(x.shape, x.element)
    if grad.shape != halves[0].shape:
        raise RuntimeError(f"glu_backward: expected a gradient of shape {halves[0].shape}, but got {grad.shape}")
    elementwise(plan, _gated_backward, _halves(result, dim), [grad, *halves], cost=32)
    return result
