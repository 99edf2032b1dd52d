"""Ops that are elementwise but for their shapes: the squared error, and the gated linear unit."""

from __future__ import annotations

import math
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.kernels.elementwise import elementwise
from torch_keel.kernels.reduce import reduce
from torch_keel.kernels.reducers import Sum
from torch_keel.lang import maths
from torch_keel.ops import inference
from torch_keel.ops.dtypes import element_of
from torch_keel.ops.layouts import broadcast, elementwise_strides, wrap_axis
from torch_keel.ops.planning import planned
from torch_keel.runtime.plan import Plan
from torch_keel.runtime.view import View

aten = torch.ops.aten
_NONE, _MEAN = 0, 1


def _error(x: Any, target: Any, type_: k.Type) -> Any:
    return k.cast(x, type_) - k.cast(target, type_)


def _squared_error(x: Any, target: Any, type_: k.Type) -> Any:
    return _error(x, target, type_) * _error(x, target, type_)


def _squared_error_backward(grad: Any, x: Any, target: Any, scale: Any) -> Any:
    return scale * _error(x, target, scale.type) * k.cast(grad, scale.type)


@planned("mse_loss")
def mse_loss(plan: Plan, x: View, target: View, reduction: int = _MEAN) -> View:
    shape = broadcast(x.shape, target.shape)
    element = element_of(inference.on_stand_ins(aten.mse_loss, x, target, reduction).dtype)
    inputs = [x.expand(shape), target, element.type]
    if reduction == _NONE:
        result = plan.empty(shape, element, elementwise_strides(shape, [x, target]))
        elementwise(plan, _squared_error, [result], inputs)
        return result
    result, count = plan.empty((), element), k.Scalar(math.prod(shape) if reduction == _MEAN else 1, element.type)
    reduce(plan, Sum(element.type), [result], inputs, range(len(shape)), _squared_error, maths.divide, [count])
    return result


@planned("mse_loss_backward")
def mse_loss_backward(plan: Plan, grad: View, x: View, target: View, reduction: int) -> View:
    shape = broadcast(grad.shape, x.shape, target.shape)
    result = plan.empty(shape, x.element)
    scale = k.Scalar(2 / max(x.numel, 1) if reduction == _MEAN else 2, x.element.type)
    elementwise(plan, _squared_error_backward, [result], [grad, x, target, scale])
    return result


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
