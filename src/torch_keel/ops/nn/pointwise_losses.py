"""Losses that are an expression of each element, summed in the same kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.bridge.checks import expect_floats
from torch_keel.bridge.dtypes import DTYPES, element_of
from torch_keel.bridge.layouts import broadcast, elementwise_strides
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Sum, average
from torch_keel.lang import maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

NONE, MEAN = 0, 1  # of PyTorch's reductions; the third is the sum


@dataclass(frozen=True)
class _Converting:
    """A function whose operands are first brought to one type."""

    function: Callable[..., Any]
    type: k.Type

    def __call__(self, *operands: Any) -> Any:
        return self.function(*(x if x is None else k.cast(x, self.type) for x in operands))


def _operands(plan: Plan, inputs: tuple[Any, ...], element: k.Element | None) -> tuple[list[Any], View]:
    """The inputs in one shape, and the layout of a result for each element."""
    views = [x for x in inputs if isinstance(x, View)]
    element = element or element_of(functools.reduce(torch.promote_types, [DTYPES[x.element] for x in views]))
    shape = broadcast(*(x.shape for x in views))
    like = View(-1, element, shape, elementwise_strides(shape, views))
    expect_floats(plan.name, like)

    def operand(x: Any) -> Any:
        return x.expand(shape) if isinstance(x, View) else x if x is None else k.Scalar(x, element.type)

    return [operand(x) for x in inputs], like


def _loss(
    plan: Plan,
    loss: Callable[..., Any],
    reduction: int,
    *inputs: Any,
    element: k.Element | None = None,
    cost: float = 4,
) -> View:
    operands, like = _operands(plan, inputs, element)
    loss = _Converting(loss, like.element.type)
    if reduction == NONE:
        out = plan.empty(like.shape, like.element, like.strides)
        elementwise(plan, loss, [out], operands, cost=cost)
        return out
    out, type_ = plan.empty((), like.element), like.element.type
    count = k.Scalar(like.numel if reduction == MEAN else 1, type_)
    reduce(plan, Sum(type_), [out], operands, range(like.ndim), loss, average, [count], cost=cost)
    return out


def _chained(grad: Any, share: Any, slope: Callable[..., Any], *inputs: Any) -> Any:
    return slope(*inputs) * k.cast(grad, share.type) * share


def _gradient(
    plan: Plan, slope: Callable[..., Any], reduction: int, grad: View, x: View, *others: Any, cost: float = 4
) -> View:
    (*operands, grad), like = _operands(plan, (x, *others, grad), x.element)
    out = plan.empty(like.shape, like.element, like.strides)
    share = k.Scalar(1 / max(x.numel, 1) if reduction == MEAN else 1, like.element.type)
    elementwise(plan, _chained, [out], [grad, share, _Converting(slope, like.element.type), *operands], cost=cost)
    return out


def _squared_error(x: Any, y: Any) -> Any:
    return (x - y) * (x - y)


def _squared_error_slope(x: Any, y: Any) -> Any:
    return 2 * (x - y)


@planned("mse_loss")
def mse(plan: Plan, x: View, y: View, reduction: int = MEAN) -> View:
    return _loss(plan, _squared_error, reduction, x, y)


@planned("mse_loss_backward")
def mse_backward(plan: Plan, grad: View, x: View, y: View, reduction: int) -> View:
    return _gradient(plan, _squared_error_slope, reduction, grad, x, y)


def _smooth_l1(x: Any, y: Any, beta: Any) -> Any:
    gap = abs(x - y)
    return k.where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta)


def _smooth_l1_slope(x: Any, y: Any, beta: Any) -> Any:
    gap = x - y
    return maths.cases(gap <= -beta, -1.0, gap >= beta, 1.0, gap / beta)


@planned("smooth_l1_loss")
def smooth_l1(plan: Plan, x: View, y: View, reduction: int = MEAN, beta: float = 1.0) -> View:
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss does not support negative values for beta, such as {beta}.")
    return _loss(plan, _smooth_l1, reduction, x, y, beta)


@planned("smooth_l1_loss_backward")
def smooth_l1_backward(plan: Plan, grad: View, x: View, y: View, reduction: int, beta: float) -> View:
    return _gradient(plan, _smooth_l1_slope, reduction, grad, x, y, beta)


def _huber(x: Any, y: Any, delta: Any) -> Any:
    gap = abs(x - y)
    return k.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))


def _huber_slope(x: Any, y: Any, delta: Any) -> Any:
    return maths.clamp(x - y, -delta, delta)


@planned("huber_loss")
def huber(plan: Plan, x: View, y: View, reduction: int = MEAN, delta: float = 1.0) -> View:
    if delta <= 0:
        raise RuntimeError(f"huber_loss does not support non-positive values for delta, such as {delta}.")
    return _loss(plan, _huber, reduction, x, y, delta)


@planned("huber_loss_backward")
def huber_backward(plan: Plan, grad: View, x: View, y: View, reduction: int, delta: float) -> View:
    return _gradient(plan, _huber_slope, reduction, grad, x, y, delta)


def _weighted(value: Any, weight: Any) -> Any:
    return value if weight is None else value * weight


def _cross_entropy(x: Any, y: Any, weight: Any) -> Any:
    for what, value in (("input", x), ("target", y)):
        with k.when((value < 0) | (value > 1) | k.isnan(value)):
            k.fault(RuntimeError, f"all elements of {what} should be between 0 and 1")
    return _weighted((y - 1) * k.maximum(maths.log1p(-x), -100.0) - y * k.maximum(maths.log(x), -100.0), weight)


def _cross_entropy_slope(x: Any, y: Any, weight: Any) -> Any:
    return _weighted((x - y) / k.maximum((1 - x) * x, 9.999999960041972e-13), weight)  # the CPU's floor, a float32


@planned("binary_cross_entropy")
def cross_entropy(plan: Plan, x: View, y: View, weight: View | None = None, reduction: int = MEAN) -> View:
    expect_floats(plan.name, x, y)
    return _loss(plan, _cross_entropy, reduction, x, y, weight, element=x.element, cost=40)


@planned("binary_cross_entropy_backward")
def cross_entropy_backward(
    plan: Plan, grad: View, x: View, y: View, weight: View | None = None, reduction: int = MEAN
) -> View:
    return _gradient(plan, _cross_entropy_slope, reduction, grad, x, y, weight, cost=40)


def _with_logits(x: Any, y: Any, weight: Any, positive: Any) -> Any:
    log_sigmoid = k.minimum(x, 0.0) - maths.log1p(maths.exp(-abs(x)))
    return _weighted((1 - y) * x - _weighted(log_sigmoid, None if positive is None else (positive - 1) * y + 1), weight)


@planned("binary_cross_entropy_with_logits")
def with_logits(plan: Plan, x: View, y: View, weight: Any = None, positive: Any = None, reduction: int = MEAN) -> View:
    if not y.element.type.is_float:
        raise RuntimeError(f"{plan.name}: the target is {y.element}. Convert it to a floating-point dtype.")
    # The result has the target's dtype, as on the CPU, but the logits keep their precision.
    return _loss(plan, _with_logits, reduction, x, y, weight, positive, element=y.element, cost=40)
