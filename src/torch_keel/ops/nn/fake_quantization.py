"""Rounding to a quantized grid while staying in floats, for quantization-aware training."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.checks import expect_floats, expect_shape
from torch_keel.bridge.layouts import wrap_axis
from torch_keel.bridge.planning import operation, planned
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.elementwise import contiguous, elementwise
from torch_keel.lang import maths
from torch_keel.ops.creating.fills import empty_like
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_LEAST_SCALE = 6.1e-5  # the CPU's: the smallest normal float16


def _on_grid(x: Any, scale: Any, zero: Any, enabled: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """Also gives whether x was in range, which is where the gradient passes."""
    with k.exact():
        steps = x * k.cast(maths.divide(k.const(1, k.f32), k.cast(scale, k.f32)), x.type)
        scale, offset = k.cast(scale, x.type), k.cast(zero, x.type)
        level = k.native("round", steps + offset) if zero.type.is_float else k.native("round", steps) + offset
        kept = k.where(k.isnan(level), low, maths.clamp(level, low, high))
        return k.where(enabled != 0, (kept - offset) * scale, x), ((kept == level) & ~k.isnan(level)) | (enabled == 0)


def _quantize(plan: Plan, x: View, scale: Any, zero: Any, enabled: Any, low: int, high: int) -> tuple[View, View]:
    expect_floats(plan.name, x)
    if low > high:
        raise RuntimeError(f"{plan.name}: quant_min, {low}, should be less than or equal to quant_max, {high}")
    outputs = empty_like(plan, x), empty_like(plan, x, k.bool8)
    bounds = [k.Scalar(bound, x.element.type) for bound in (low, high)]
    elementwise(plan, _on_grid, outputs, [x, scale, zero, enabled, *bounds], cost=20)
    return outputs


@planned("fake_quantize_per_tensor_affine_cachemask", late=("scale",))
def per_tensor(plan: Plan, x: View, scale: k.Late, zero: int, low: int, high: int) -> tuple[View, View]:
    if not low <= zero <= high:
        raise RuntimeError(f"{plan.name}: zero_point, {zero}, must be between quant_min and quant_max")
    return _quantize(plan, x, k.Scalar(scale, k.f32), zero, 1, low, high)


@planned("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def per_tensor_from_tensors(plan: Plan, x: View, scale: View, zero: View, enabled: View, *bounds: int) -> Any:
    for what, view in (("scale", scale), ("zero_point", zero), ("fake_quant_enabled", enabled)):
        expect_shape(plan.name, what, view, [1] * view.ndim)
    return _quantize(plan, x, scale.view(), zero.view(), enabled.view(), *bounds)


@planned("fake_quantize_per_channel_affine_cachemask")
def per_channel(plan: Plan, x: View, scale: View, zero: View, dim: int, *bounds: int) -> tuple[View, View]:
    axis = wrap_axis(dim, x.ndim)
    for what, view in (("scale", scale), ("zero_point", zero)):
        expect_shape(plan.name, what, view, x.shape[axis : axis + 1])
    shape = (scale.numel, *[1] * (x.ndim - axis - 1))
    return _quantize(plan, x, scale.view(*shape), zero.view(*shape), 1, *bounds)


def _observed(
    seen: Any, most: Any, low: Any, high: Any, scale: Any, zero: Any, observing: Any, enabled: Any, grid: Any
) -> tuple[Any, ...]:
    """The running range, and the grid that covers it and zero."""
    rate, first, last, symmetric = grid
    moved = [k.where(k.isinf(old), new, old + rate * (new - old)) for old, new in ((low, seen), (high, most))]
    low, high = k.where(observing != 0, moved, (low, high))
    below, above, levels = -k.least(low, 0.0), k.greatest(high, 0.0), last - first
    half, centred = maths.floor(levels * 0.5), (below > 0) & (above > 0) & symmetric
    step = k.where(centred, k.greatest(below / (half + 1), above / half) * (2 * half + 1), below + above) / levels
    step = k.where(step == 0, 0.1, step)
    level = k.native("round", k.where(centred, (first + last) * 0.5, first + below / step))
    chosen = k.greatest(step, _LEAST_SCALE), k.cast(maths.clamp(level, first, last), zero.type)
    return low, high, *k.where(enabled != 0, chosen, (scale, zero))


def _plan_observer(plan: Plan, seen: list[View], state: list[View], switches: list[View], grid: list[Any]) -> None:
    *numbers, symmetric = grid
    inputs = [*(contiguous(plan, x, k.float32) for x in seen), *state, *switches, (*map(float, numbers), symmetric)]
    elementwise(plan, _observed, state, inputs, cost=30)


_observe = operation(_plan_observer, "fused_moving_avg_obs_fake_quant")


@direct("_fused_moving_avg_obs_fq_helper")
def observe_and_quantize(
    x: Tensor, observing: Tensor, enabled: Tensor, low: Tensor, high: Tensor, scale: Tensor, zero: Tensor,
    rate: float, first: int, last: int, dim: int, by_channel: bool = False, symmetric: bool = False,
) -> Any:  # fmt: skip
    rows = x.movedim(dim, 0).reshape(x.shape[dim], -1) if by_channel else x.reshape(1, -1)
    if by_channel and not low.numel():
        for each, start in ((low, math.inf), (high, -math.inf), (scale, 1), (zero, 0)):
            each.resize_(len(rows)).fill_(start)
    state = [each.view(len(rows)) for each in (low, high, scale, zero)]
    _observe(list(rows.aminmax(dim=1)), state, [observing, enabled], [rate, first, last, symmetric])
    shape = (-1, *[1] * (x.dim() - 1 - dim % x.dim())) if by_channel else ()
    return _on_given_grid(x, scale.view(shape), zero.view(shape), enabled.view(()), first, last)


_on_given_grid = operation(_quantize, "fused_moving_avg_obs_fake_quant")
