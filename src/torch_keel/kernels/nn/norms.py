"""Batch, layer, group and RMS norm are one computation along different axes.

The weight, the bias and the statistics are views that broadcast to the input, or None.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.general.normalize import Stage, normalize
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Moments, Sum
from torch_keel.kernels.nn.softmax import first
from torch_keel.lang import Number, State, Value, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


class Running(NamedTuple):
    """Batch norm's running statistics: where they are read, where they are written, and how fast they move."""

    old: Sequence[View]
    new: Sequence[View]
    momentum: float | k.Late


def _like(value: Value, x: Value) -> Value:
    return k.cast(value, x.type)


def _affine(x: Value, weight: Value | None, bias: Value | None, mean: Value | None, scale: Value) -> Value:
    y = (x if mean is None else x - _like(mean, x)) * _like(scale, x)
    y = y if weight is None else y * _like(weight, x)
    return y if bias is None else y + _like(bias, x)


def _statistics(
    count: Value, mean: Value, squares: Value, epsilon: Value, momentum: Number = 0, *running: Value
) -> State:
    scale = maths.rsqrt(squares / count + epsilon)
    moved = [
        _like(old, mean) * (1 - momentum) + new * momentum for old, new in zip(running, (mean, squares / (count - 1)))
    ]
    return mean, scale, mean, scale, *moved


def standardize(
    plan: Plan,
    out: View,
    saved: Sequence[View],
    x: View,
    weight: View | None,
    bias: View | None,
    axes: Sequence[int],
    epsilon: float,
    running: Running | None = None,
) -> None:
    """Saves the mean, and the reciprocal of the standard deviation."""
    type_ = x.element.type
    args = [k.Scalar(epsilon, type_), *((k.Scalar(running.momentum, type_), *running.old) if running else ())]
    stage = Stage(Moments(type_), first, _statistics, 2, args, [*saved, *(running.new if running else ())])
    normalize(plan, [stage], _affine, [out], [x, weight, bias], axes)


def _with_variance(x: Value, weight: Value, bias: Value, mean: Value, variance: Value, epsilon: Value) -> Value:
    return _affine(x, weight, bias, mean, maths.rsqrt(_like(variance, x) + epsilon))


def standardize_by(plan: Plan, out: View, x: View, given: Sequence[View | None], epsilon: float) -> None:
    """`given` is the weight, the bias, the mean and the variance."""
    elementwise(plan, _with_variance, [out], [x, *given, k.Scalar(epsilon, x.element.type)])


def _square(x: Value, *_: object) -> Value:
    return x * x


def _root_mean(squares: Value, count: Value, epsilon: Value) -> State:
    return (maths.rsqrt(squares / count + epsilon),) * 2


def rms(plan: Plan, out: View, scale: View, x: View, weight: View | None, axes: Sequence[int], epsilon: float) -> None:
    type_ = x.element.type
    stage = Stage(Sum(type_), _square, _root_mean, 1, (_count(x, axes), k.Scalar(epsilon, type_)), [scale])
    normalize(plan, [stage], _affine, [out], [x, weight, None, None], axes)


def _count(x: View, axes: Sequence[int]) -> k.Scalar:
    return k.Scalar(math.prod(x.shape[axis] for axis in axes), x.element.type)


def _sums(x: Value, grad: Value, inner: Value | None, outer: Value | None, mean: Value | None, scale: Value) -> State:
    """The weight is `inner` if it varies along the row, and so belongs inside the sums. Otherwise it is `outer`."""
    grad = grad if inner is None else grad * _like(inner, x)
    return grad * _affine(x, None, None, mean, scale), grad


def _means(projected: Value, plain: Value, count: Value) -> State:
    return projected / count, plain / count, projected, plain


def _input_gradient(
    x: Value,
    grad: Value,
    inner: Value | None,
    outer: Value | None,
    mean: Value | None,
    scale: Value,
    projected: Value,
    plain: Value,
) -> Value:
    rest = _sums(x, grad, inner, outer, mean, scale)[1] - _affine(x, None, None, mean, scale) * projected
    return _affine(rest, outer, None, None if mean is None else plain, scale)


def input_gradient(
    plan: Plan, out: View, operands: Sequence[Any], axes: Sequence[int], parameters: Sequence[View] = ()
) -> None:
    """The operands are the input, the gradient, the weight, the mean and the scale.

    Where the weight is constant along the axes, the same sums are the gradients of its `parameters`, weight and bias.
    """
    x, grad, weight, *saved = operands
    stage = Stage(Sum(x.element.type, 2), _sums, _means, 2, [_count(x, axes)], parameters)
    weights = (None, weight) if parameters else (weight, None)
    normalize(plan, [stage], _input_gradient, [out], [x, grad, *weights, *saved], axes)


def parameter_gradients(plan: Plan, parameters: Sequence[View], operands: Sequence[Any], axes: Sequence[int]) -> None:
    x, grad, _, *saved = operands
    reduce(plan, Sum(x.element.type, 2), parameters, [x, grad, None, None, *saved], axes, _sums)


def _reciprocal_root(variance: Value, epsilon: Value) -> Value:
    return maths.rsqrt(_like(variance, epsilon) + epsilon)


def scale_of(plan: Plan, variance: View, type_: k.Type, epsilon: float) -> View:
    scale = plan.empty(variance.shape, k.holder(type_))
    elementwise(plan, _reciprocal_root, [scale], [variance, k.Scalar(epsilon, type_)])
    return scale


def rescale(plan: Plan, out: View, grad: View, weight: View | None, scale: View) -> None:
    elementwise(plan, _affine, [out], [grad, weight, None, None, scale])
