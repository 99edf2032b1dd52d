"""Softmax, log-softmax and their gradients."""

from __future__ import annotations

import functools
from typing import Any

from torch_keel import lang as k
from torch_keel.bridge.checks import expect_floats
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.layouts import with_axis, wrap_axis
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.elementwise import contiguous
from torch_keel.kernels.nn import softmax as kernels
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _forward(plan: Plan, x: View, dim: int, to_float: bool, form: str) -> View:
    axis, out = wrap_axis(dim, x.ndim), plan.empty(x.shape, k.float32 if to_float else x.element)
    if x.numel:
        expect_floats(plan.name, x)
        kernels.softmax(plan, with_axis(out), with_axis(x), axis, form)
    return out


@planned("_softmax")
def softmax(plan: Plan, x: View, dim: int, half_to_float: bool) -> View:
    return _forward(plan, x, dim, half_to_float, "plain")


@planned("_log_softmax")
def log_softmax(plan: Plan, x: View, dim: int, half_to_float: bool) -> View:
    return _forward(plan, x, dim, half_to_float, "log")


@planned("_safe_softmax")
def safe_softmax(plan: Plan, x: View, dim: int, dtype: Any = None) -> View:
    return _forward(plan, contiguous(plan, x, element_of(dtype)) if dtype else x, dim, False, "safe")


def _backward(log: bool, plan: Plan, grad: View, y: View, dim: int, input_dtype: Any) -> View:
    if grad.shape != y.shape or grad.element is not y.element:
        raise RuntimeError(f"{plan.name}: the gradient, {grad}, does not match the output, {y}")
    axis, out = wrap_axis(dim, y.ndim), plan.empty(y.shape, element_of(input_dtype))
    kernels.softmax_gradient(plan, with_axis(out), with_axis(grad), with_axis(y), axis, log)
    return out


planned("_softmax_backward_data")(functools.partial(_backward, False))
planned("_log_softmax_backward_data")(functools.partial(_backward, True))
