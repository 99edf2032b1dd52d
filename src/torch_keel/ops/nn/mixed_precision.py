"""Linear layers and convolutions with float32 parameters and a half input, as autocast meets them.

A cast of each parameter, and of its gradient, would cost the host as much as the layer does. Here they are part of the
layer's own plans. The launches and the results are the same.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import tensors
from torch_keel.bridge.layouts import preserved_strides
from torch_keel.bridge.planning import operation
from torch_keel.kernels.general.elementwise import copy
from torch_keel.ops.nn.convolution import convolution, convolution_backward
from torch_keel.ops.nn.linear import linear_backward, plan_linear
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

Gradients = Sequence[View | None]


def _as(plan: Plan, view: View, element: k.Element) -> View:
    if view.element is element:
        return view
    return copy(plan, plan.empty(view.shape, element, preserved_strides(view, None)), view)


def _widened(plan: Plan, gradients: Gradients) -> Gradients:
    return gradients[0], *(each and _as(plan, each, k.float32) for each in gradients[1:])


def _fits(x: View, weight: View, bias: View | None) -> bool:
    return bool(x.numel and weight.numel) and (bias is None or bias.shape == weight.shape[:1])


def _linear(plan: Plan, x: View, weight: View, bias: View | None) -> tuple[View, View] | None:
    if not (weight.ndim == 2 and x.shape[-1:] == weight.shape[1:] and _fits(x, weight, bias)):
        return None
    weight = _as(plan, weight, x.element)
    return plan_linear(plan, x, weight, bias and _as(plan, bias, x.element)), weight


def _linear_backward(plan: Plan, wanted: Sequence[bool], grad: View, x: View, weight: View) -> Gradients:
    return _widened(plan, linear_backward(plan, x, grad, weight, wanted))


def _convolution(axes: int) -> Callable[..., tuple[View, View] | None]:
    def planner(plan: Plan, x: View, weight: View, bias: View | None, *options: Any) -> tuple[View, View] | None:
        stride, padding, dilation, groups = options = _in_full(options)
        is_usual = x.ndim == weight.ndim == axes + 2 and all(len(each) in (1, axes) for each in options[:3])
        is_usual = is_usual and min(*stride, *dilation, groups) > 0 and min(padding) >= 0 and _fits(x, weight, bias)
        if not (is_usual and x.shape[1] == weight.shape[1] * groups and weight.shape[0] % groups == 0):
            return None
        weight, bias = _as(plan, weight, x.element), bias and _as(plan, bias, x.element)
        return convolution(plan, x, weight, bias, stride, padding, dilation, False, [0], groups), weight

    return planner


def _convolution_backward(
    plan: Plan, wanted: Sequence[bool], grad: View, x: View, weight: View, *options: Any
) -> Gradients:
    *window, groups = _in_full(options)
    return _widened(plan, convolution_backward(plan, grad, x, weight, *window, False, [0], groups, wanted))  # type: ignore[call-arg]


def _in_full(options: Sequence[Any]) -> tuple[Any, ...]:
    """PyTorch omits those that have their default."""
    return *options, *([1], [0], [1], 1)[len(options) :]


class Layer:
    """Its forward planner gives the result and the cast weight; or None, for shapes that PyTorch should judge."""

    def __init__(self, name: str, label: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        self.formula = getattr(torch.ops.aten, name).default
        self.forward = operation(forward, f"{label}.mixed")
        self.backward = operation(backward, f"{label}_backward.mixed")

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, options: Sequence[Any], cast: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        """`cast` is what an earlier call made of this weight, if that is at hand."""
        found = self.forward(x, weight if cast is None else cast, bias, *options)
        if found and tensors.are_recorded(x, weight, bias):
            return _record(x, weight, bias, (self, options, *found)), found[1]
        return found  # type: ignore[no-any-return]


class _Node(torch.autograd.Function):
    """Gives a result that has already been computed its place in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rest: tuple[Any, ...]) -> Tensor:
        ctx.layer, ctx.options, result, cast = rest
        ctx.parameters = weight, bias  # not saved: as on the CPU, they may change before the backward pass
        ctx.save_for_backward(x, cast)
        return result  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, cast = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        is_odd = grad._is_zerotensor() or torch._C._functorch.is_legacy_batchedtensor(grad)
        if not (is_odd or torch.is_grad_enabled()) and tensors.are_plain(grad, x, cast):
            return *ctx.layer.backward(wanted, grad, x, cast, *ctx.options), None
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            given = [x.view_as(x), *(None if each is None else each.to(x.dtype) for each in ctx.parameters)]
            inputs = [each for each, is_wanted in zip(given, wanted) if is_wanted and each is not None]
            found = iter(
                torch.autograd.grad(ctx.layer.formula(*given, *ctx.options), inputs, grad, create_graph=is_recorded)
            )
        return *(next(found) if is_wanted else None for is_wanted in wanted), None


_record = super(torch.autograd.Function, _Node).apply  # without the Python around it, which serves transforms alone

LAYERS = {
    "linear": Layer("linear", "linear", _linear, _linear_backward),
    **{f"conv{n}d": Layer(f"conv{n}d", "convolution", _convolution(n), _convolution_backward) for n in (2, 3)},
}
