"""Convolutions, plain and transposed. PyTorch has checked the shapes before it calls the overrideable ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch_keel import lang as k
from torch_keel.bridge.layouts import like_input
from torch_keel.bridge.planning import planned
from torch_keel.kernels import convolution as kernels
from torch_keel.kernels.convolution import Window
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Sum
from torch_keel.ops.matmul import is_relaxed, precision
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def per_axis(values: Sequence[int], axes: int) -> tuple[int, ...]:
    return tuple(values) * axes if len(values) == 1 else tuple(values)


def _window(weight: View, *options: Sequence[int]) -> Window:
    return Window(weight.shape[2:], *(per_axis(each, weight.ndim - 2) for each in options))


def _grouped(view: View, axis: int, groups: int) -> View:
    return view.unflatten(axis, (groups, view.shape[axis] // groups))


@planned("convolution_overrideable", state=precision)
def convolution(
    plan: Plan,
    x: View,
    weight: View,
    bias: View | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> View:
    for name, other in (("weight", weight), ("bias", bias)):
        if other and other.element is not x.element:
            raise RuntimeError(
                f"convolution: Input type ({x.element}) and {name} type ({other.element}) should be the same"
            )
    if x.element is k.bool8:
        raise NotImplementedError("convolution: not implemented for 'Bool'")
    window = _window(weight, stride, padding, dilation)
    axes = list(zip(x.shape[2:], window.reach([t - 1 for t in window.taps]), window.stride, window.padding))
    if transposed:
        extra = per_axis(output_padding, len(axes))
        if any(more >= max(s, d) for more, s, d in zip(extra, window.stride, window.dilation)):
            raise RuntimeError("convolution: output padding must be smaller than either stride or dilation")
        space = [(size - 1) * s - 2 * p + reach + 1 + more for (size, reach, s, p), more in zip(axes, extra)]
    else:
        space = [(size + 2 * p - reach - 1) // s + 1 for size, reach, s, p in axes]
    if min(space) < 1 or min(window.dilation) < 1:
        raise RuntimeError(f"convolution: an input of {list(x.shape[2:])} gives {space}. Output size is too small")
    shape = (x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0], *space)
    y = plan.empty(shape, x.element, like_input(shape, x, weight))
    addend = bias and bias.unflatten(0, (groups, shape[1] // groups, *[1] * len(space)))
    method = kernels.input_gradient if transposed else kernels.forward
    views = _grouped(y, 1, groups), _grouped(x, 1, groups), _grouped(weight, 0, groups)
    method(plan, *views, addend, window, is_relaxed())
    return y


@planned("convolution_backward_overrideable", state=precision)
def convolution_backward(
    plan: Plan,
    grad: View,
    x: View,
    weight: View,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[View | None, ...]:
    window = _window(weight, stride, padding, dilation)
    options = window.stride, window.padding, window.dilation
    fits = grad.ndim == x.ndim == weight.ndim > 2 and all(len(each) == x.ndim - 2 for each in options)
    if fits:
        channels = weight.shape[0], weight.shape[1] * groups
        fits = grad.shape[0] == x.shape[0] and (grad.shape[1], x.shape[1]) == channels[:: -1 if transposed else 1]
    if not (fits and min(groups, *window.stride, *window.dilation) > 0):  # only in a direct call of this op
        raise RuntimeError(f"convolution_backward: {grad}, {x} and {weight} do not fit each other or the options")
    above, below, filters = _grouped(grad, 1, groups), _grouped(x, 1, groups), _grouped(weight, 0, groups)
    grad_x = grad_weight = grad_bias = None
    if wanted[0]:
        grad_x = plan.empty(x.shape, x.element, like_input(x.shape, x, weight))
        method = kernels.forward if transposed else kernels.input_gradient
        method(plan, _grouped(grad_x, 1, groups), above, filters, None, window, is_relaxed())
    if wanted[1]:
        grad_weight = plan.empty(weight.shape, x.element, like_input(weight.shape, x, weight))
        images = (below, above) if transposed else (above, below)
        kernels.weight_gradient(plan, _grouped(grad_weight, 0, groups), *images, window, is_relaxed())
    if wanted[2]:
        grad_bias = plan.empty(grad.shape[1:2], x.element)
        reduce(plan, Sum(x.element.type), [grad_bias], [grad], [0, *range(2, grad.ndim)])
    return grad_x, grad_weight, grad_bias
