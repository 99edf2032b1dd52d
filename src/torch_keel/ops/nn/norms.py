"""Batch, layer, group and RMS norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import registry, tensors
from torch_keel.bridge.checks import expect_floats
from torch_keel.bridge.dtypes import DTYPES
from torch_keel.bridge.layouts import like_input
from torch_keel.bridge.planning import operation, planned
from torch_keel.kernels.general.elementwise import copy, reshaped
from torch_keel.kernels.nn import norms as kernels
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

Results = tuple[View | None, ...]


def _parameter_element(plan: Plan, x: View, shape: Sequence[int], *parameters: View | None) -> k.Element:
    """Parameters are of the input's dtype, or all float32 beside halves."""
    expect_floats(plan.name, x)
    given = [each for each in parameters if each]
    element = given[0].element if given else x.element
    if any(each.element is not element for each in given) or element not in (x.element, k.holder(x.element.type)):
        raise RuntimeError(
            f"{plan.name}: expected parameters of dtype {x.element}, but got {[p.element for p in given]}"
        )
    for each in given:
        if each.shape != tuple(shape):
            raise RuntimeError(f"{plan.name}: Expected a parameter of shape {list(shape)}, but got {list(each.shape)}")
    return element


def _only(wanted: Sequence[bool], *results: View | None) -> Results:
    return tuple(result if flag else None for flag, result in zip(wanted, results))


# Batch norm


def _by_channel(x: View, *views: View | None) -> list[Any]:
    return [view and view.unflatten(0, (x.shape[1], *[1] * (x.ndim - 2))).unsqueeze(0) for view in views]


@planned("native_batch_norm", "_native_batch_norm_legit", late=("momentum",))
def batch_norm(
    plan: Plan, x: View, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: Any, epsilon: float
) -> Results:
    return _batch_norm(plan, x, weight, bias, [mean, variance], [mean, variance], training, momentum, epsilon)


def _batch_norm(
    plan: Plan, x: View, weight: Any, bias: Any, old: Any, new: Any, training: bool, momentum: Any, epsilon: float
) -> Results:
    if x.ndim < 2 or bool(old[0]) != bool(old[1]) or not (training or old[0]):
        raise (ValueError if x.ndim > 1 else IndexError)(
            "batch_norm: needs an input with channels, and both running statistics or, in training, neither"
        )
    for name, each in zip(("running_mean", "running_var", "weight", "bias"), (*old, weight, bias)):
        if each and each.numel != x.shape[1]:
            raise RuntimeError(f"batch_norm: {name} should contain {x.shape[1]} elements not {each.numel}")
    element = _parameter_element(plan, x, x.shape[1:2], weight, bias, *old)
    out = plan.empty(x.shape, x.element, like_input(x.shape, x))
    saved = [plan.empty((x.shape[1] if training else 0,), element) for _ in range(2)]
    if not training:
        kernels.standardize_by(plan, out, x, _by_channel(x, weight, bias, *old), epsilon)
    elif not x.numel:
        raise RuntimeError(f"batch_norm: input tensor must have at least one element, but got {list(x.shape)}")
    else:
        running = kernels.Running(old, new, momentum) if old[0] else None
        weight, bias = _by_channel(x, weight, bias)
        kernels.standardize(plan, out, saved, x, weight, bias, [0, *range(2, x.ndim)], epsilon, running)
    return out, *saved


def _plan_evaluation(
    plan: Plan, x: View, weight: Any, bias: Any, mean: View, variance: View, eps: float
) -> View | None:
    return batch_norm(plan, x, weight, bias, mean, variance, False, 0.0, eps)[0]


_evaluate = operation(_plan_evaluation, "batch_norm.evaluation")
_WHOLE = torch.ops.aten.batch_norm.default


def whole_batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float, _: bool
) -> Any:
    """PyTorch's own version makes three more tensors, which only training needs, and each costs as much as an op."""
    if mean is None or variance is None or not x.numel():
        key = torch._C.DispatchKey.CompositeImplicitAutograd
        return _WHOLE._op_dk(key, x, weight, bias, mean, variance, training, momentum, eps, False)
    if training or tensors.are_recorded(x, weight, bias, mean, variance):
        return torch.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)[0]
    return _evaluate(x, weight, bias, mean, variance, eps)


def _with_autograd(*args: Any) -> Any:
    return (whole_batch_norm if tensors.are_plain(*args[:5]) else _WHOLE.decompose)(*args)


registry.register("batch_norm", whole_batch_norm)
registry.AUTOGRAD_OPS["batch_norm"] = _with_autograd


@planned("_native_batch_norm_legit.no_stats")
def batch_norm_alone(plan: Plan, x: View, weight: Any, bias: Any, *options: Any) -> Results:
    return batch_norm(plan, x, weight, bias, None, None, *options)


@planned("_native_batch_norm_legit_no_training")
def batch_norm_in_eval(
    plan: Plan, x: View, weight: Any, bias: Any, mean: View, variance: View, *options: Any
) -> Results:
    return batch_norm(plan, x, weight, bias, mean, variance, False, *options)


@planned("_native_batch_norm_legit_functional")
def batch_norm_functional(
    plan: Plan, x: View, weight: Any, bias: Any, mean: View, variance: View, *options: Any
) -> Results:
    new = [plan.empty(each.shape, each.element) for each in (mean, variance)]
    if not options[0]:
        new = [copy(plan, target, source) for target, source in zip(new, (mean, variance))]
    return *_batch_norm(plan, x, weight, bias, [mean, variance], new, *options), *new


@planned("native_batch_norm_backward")
def batch_norm_backward(
    plan: Plan,
    grad: View,
    x: View,
    weight: Any,
    running_mean: Any,
    running_variance: Any,
    mean: Any,
    scale: Any,
    training: bool,
    epsilon: float,
    wanted: Sequence[bool],
) -> Results:
    if not training:
        mean, scale = running_mean, kernels.scale_of(plan, running_variance, x.element.type, epsilon)
    operands, axes = [x, grad, *_by_channel(x, weight, mean, scale)], [0, *range(2, x.ndim)]
    out = plan.empty(x.shape, x.element, like_input(x.shape, x)) if wanted[0] else None
    parameters = [plan.empty(x.shape[1:2], (weight or mean).element) for _ in range(2)]
    if out and training:
        kernels.input_gradient(plan, out, operands, axes, parameters)
        return _only(wanted, out, *parameters)
    if out:
        kernels.rescale(plan, out, grad, operands[2], operands[4])
    if any(wanted[1:]):
        kernels.parameter_gradients(plan, parameters, operands, axes)
    return _only(wanted, out, *parameters)


# Layer norm and RMS norm


def _last_axes(plan: Plan, x: View, shape: Sequence[int]) -> tuple[range, tuple[int, ...]]:
    """The axes to normalise, and the shape of a statistic."""
    first = x.ndim - len(shape)
    if not shape or first < 0 or x.shape[first:] != tuple(shape):
        raise RuntimeError(
            f"{plan.name}: Given normalized_shape={list(shape)}, expected input with shape [*, "
            f"{', '.join(map(str, shape))}], but got input of size {list(x.shape)}"
        )
    return range(first, x.ndim), (*x.shape[:first], *[1] * len(shape))


@planned("native_layer_norm")
def layer_norm(plan: Plan, x: View, shape: Any, weight: Any, bias: Any, epsilon: float) -> Results:
    axes, rows = _last_axes(plan, x, shape)
    element = _parameter_element(plan, x, shape, weight, bias)
    out, saved = plan.empty(x.shape, x.element), [plan.empty(rows, element) for _ in range(2)]
    kernels.standardize(plan, out, saved, x, weight, bias, axes, epsilon)
    return out, *saved


def _gradients(plan: Plan, operands: list[Any], shape: Any, element: k.Element, wanted: Sequence[bool]) -> Results:
    x = operands[0]
    axes, _ = _last_axes(plan, x, shape)
    out = plan.empty(x.shape, x.element) if wanted[0] else None
    parameters = [plan.empty(shape, element) for _ in wanted[1:] if any(wanted[1:])]
    if out:
        kernels.input_gradient(plan, out, operands, axes)
    if parameters:
        kernels.parameter_gradients(plan, parameters, operands, range(axes.start))
    return _only(wanted, out, *parameters, None, None)


@planned("native_layer_norm_backward")
def layer_norm_backward(
    plan: Plan, grad: View, x: View, shape: Any, mean: View, scale: View, weight: Any, bias: Any, wanted: Any
) -> Results:
    saved = [reshaped(plan, each, *_last_axes(plan, x, shape)[1]) for each in (mean, scale)]
    return _gradients(plan, [x, grad, weight, *saved], shape, (weight or bias or x).element, wanted)


@planned("_fused_rms_norm")
def rms_norm(plan: Plan, x: View, shape: Any, weight: Any, epsilon: float | None) -> Results:
    if x.element.type.is_complex:
        raise k.UnsupportedError("RMS norm of complex numbers has no kernel")
    expect_floats("rms_norm", x)
    axes, rows = _last_axes(plan, x, shape)
    out, scale = plan.empty(x.shape, x.element), plan.empty(rows, k.holder(x.element.type))
    epsilon = torch.finfo(DTYPES[scale.element]).eps if epsilon is None else epsilon
    kernels.rms(plan, out, scale, x, weight, axes, epsilon)
    return out, scale


@planned("_fused_rms_norm_backward")
def rms_norm_backward(plan: Plan, grad: View, x: View, shape: Any, scale: View, weight: Any, wanted: Any) -> Results:
    scale = reshaped(plan, scale, *_last_axes(plan, x, shape)[1])
    return _gradients(plan, [x, grad, weight, None, scale], shape, (weight or x).element, wanted)


# Group norm


def _in_groups(plan: Plan, x: View, groups: int) -> View:
    """[image, group, channel, pixel]"""
    return reshaped(plan, x, x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))


@planned("native_group_norm")
def group_norm(
    plan: Plan, x: View, weight: Any, bias: Any, images: int, channels: int, pixels: int, groups: int, epsilon: float
) -> Results:
    if groups < 1 or x.ndim < 2 or x.shape[1] % groups:
        raise RuntimeError(f"group_norm: the channels of {list(x.shape)} cannot be divided into {groups} groups")
    element = _parameter_element(plan, x, x.shape[1:2], weight, bias)
    out = plan.empty(x.shape, x.element, like_input(x.shape, x))
    saved = [plan.empty((x.shape[0], groups), element) for _ in range(2)]
    weight, bias = (each and each.unflatten(0, (groups, x.shape[1] // groups, 1)) for each in (weight, bias))
    kernels.standardize(
        plan, _in_groups(plan, out, groups), saved, _in_groups(plan, x, groups), weight, bias, (2, 3), epsilon
    )
    return out, *saved


@planned("native_group_norm_backward")
def group_norm_backward(
    plan: Plan, grad: View, x: View, mean: View, scale: View, weight: Any, *options: Any
) -> Results:
    groups, wanted = options[-2:]
    inner = (groups, x.shape[1] // groups, 1)
    operands = [_in_groups(plan, x, groups), _in_groups(plan, grad, groups), weight and weight.unflatten(0, inner)]
    operands += [reshaped(plan, each, x.shape[0], groups, 1, 1) for each in (mean, scale)]
    out = plan.empty(x.shape, x.element, like_input(x.shape, x)) if wanted[0] else None
    parameters = [plan.empty(x.shape[1:2], (weight or mean).element) for _ in range(2)]
    if out:
        kernels.input_gradient(plan, _in_groups(plan, out, groups), operands, (2, 3))
    if any(wanted[1:]):
        kernels.parameter_gradients(plan, parameters, operands, (0, 3))
    return _only(wanted, out, *parameters)
