"""Max, average and adaptive average pooling, in two and three dimensions. PyTorch sends one dimension here too."""

from __future__ import annotations

from typing import Any

from torch_keel import lang as k
from torch_keel.bridge.checks import expect_floats
from torch_keel.bridge.layouts import like_input
from torch_keel.bridge.planning import planned
from torch_keel.kernels.convolution import Window
from torch_keel.kernels.nn import pooling as kernels
from torch_keel.ops.nn.convolution import per_axis
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _axes(plan: Plan, x: View) -> int:
    axes = 3 if "3d" in plan.name else 2
    never_empty = axes if "adaptive" in plan.name else axes + 1  # the others need channels too
    if x.ndim not in (axes + 1, axes + 2) or 0 in x.shape[-never_empty:]:
        raise RuntimeError(
            f"{plan.name}: Expected a {axes + 1}D or {axes + 2}D tensor with no size of 0 but the batch's, "
            f"but got {list(x.shape)}"
        )
    return axes


def _new(plan: Plan, x: View, space: Any, element: k.Element | None = None) -> View:
    shape = (*x.shape[: -len(space)], *space)
    return plan.empty(shape, element or x.element, like_input(shape, x) if x.ndim == len(space) + 2 else None)


def _window(plan: Plan, x: View, taps: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> tuple[Window, Any]:
    """The window, and the output's size."""
    axes, name = _axes(plan, x), plan.name
    options = [per_axis(each, axes) for each in (taps, stride or taps, padding, dilation)]
    if any(len(each) != axes for each in options):
        raise RuntimeError(f"{name}: kernel_size, stride, padding and dilation must each be one int, or {axes} ints")
    window = Window(*options)
    if min(window.taps + window.stride + window.dilation) < 1:
        raise RuntimeError(f"{name}: kernel size, stride and dilation should be greater than zero, but got {window}")
    if any(not 0 <= pad <= size // 2 for pad, size in zip(window.padding, window.taps)):
        raise RuntimeError(f"{name}: pad should be non-negative and at most half of the kernel size, but got {window}")
    space = []
    for size, length, step, pad, gap in zip(x.shape[-axes:], *options):
        count = (size + 2 * pad - gap * (length - 1) - 1 + ceil * (step - 1)) // step + 1
        space.append(count - (ceil and (count - 1) * step >= size + pad))  # the last window starts inside
    if min(space) < 1:
        raise RuntimeError(f"{name}: an input of {list(x.shape)} gives {space}. Output size is too small")
    return window, space


def _check_gradient(plan: Plan, x: View, space: Any, *views: View) -> None:
    shape = (*x.shape[: -len(space)], *space)
    if any(view.shape != shape for view in views) or views[0].element is not x.element:
        raise RuntimeError(f"{plan.name}: Expected a {x.element} gradient of shape {list(shape)}, but got {views}")


@planned("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    plan: Plan, x: View, taps: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil: bool = False
) -> tuple[View, View]:
    window, space = _window(plan, x, taps, stride, padding, dilation, ceil)
    if not x.element.type.is_integer:
        expect_floats(plan.name, x)
    y, indices = _new(plan, x, space), _new(plan, x, space, k.int64)
    kernels.max_pool(plan, y, indices, x, window)
    return y, indices


@planned("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def max_pool_backward(plan: Plan, grad: View, x: View, *options: Any) -> View:
    *geometry, indices = options
    window, space = _window(plan, x, *geometry)
    _check_gradient(plan, x, space, grad, indices)
    out = _new(plan, x, x.shape[-len(space) :])
    kernels.max_pool_gradient(plan, out, grad, indices, window)
    return out


def _counting(plan: Plan, padding_counts: bool, divisor: int | None) -> bool | int:
    if divisor == 0:
        raise RuntimeError(f"{plan.name}: divisor must be not zero")
    return padding_counts if divisor is None else divisor


@planned("avg_pool2d", "avg_pool3d")
def average_pool(
    plan: Plan,
    x: View,
    taps: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil: bool = False,
    padding_counts: bool = True,
    divisor: int | None = None,
) -> View:
    window, space = _window(plan, x, taps, stride, padding, (1,), ceil)
    if x.element is not k.int64:
        expect_floats(plan.name, x)
    if len(space) == 3 and any(size < length for size, length in zip(x.shape[-3:], window.taps)):
        raise RuntimeError(
            f"{plan.name}: input image {list(x.shape[-3:])} smaller than kernel size {list(window.taps)}"
        )
    y = _new(plan, x, space)
    kernels.average_pool(plan, y, x, window, _counting(plan, padding_counts, divisor))
    return y


@planned("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool_backward(
    plan: Plan, grad: View, x: View, taps: Any, stride: Any, padding: Any, ceil: bool, *counting: Any
) -> View:
    window, space = _window(plan, x, taps, stride, padding, (1,), ceil)
    _check_gradient(plan, x, space, grad)
    out = _new(plan, x, x.shape[-len(space) :])
    kernels.average_pool_gradient(plan, out, grad, window, _counting(plan, *counting))
    return out


@planned("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average(plan: Plan, x: View, space: Any) -> View:
    if len(space) != _axes(plan, x) or min(space) < 0:
        raise RuntimeError(f"{plan.name}: output_size must be {_axes(plan, x)} sizes of 0 or more, but got {space}")
    expect_floats(plan.name, x)
    y = _new(plan, x, space)
    kernels.adaptive_average(plan, y, x, len(space), backward=False)
    return y


@planned("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_backward(plan: Plan, grad: View, x: View) -> View:
    axes = _axes(plan, x)
    _check_gradient(plan, x, grad.shape[-axes:], grad)
    out = _new(plan, x, x.shape[-axes:])
    kernels.adaptive_average(plan, out, grad, axes, backward=True)
    return out
