"""Rounding to a quantized grid while staying in floats, for quantization-aware training."""

from __future__ import annotations

from typing import Any

from torch_keel import lang as k
from torch_keel.kernels.elementwise import elementwise
from torch_keel.lang import maths
from torch_keel.ops.fills import empty_like
from torch_keel.ops.images import expect_floats, expect_shape
from torch_keel.ops.layouts import wrap_axis
from torch_keel.ops.planning import planned
from torch_keel.runtime.plan import Plan
from torch_keel.runtime.view import View


def _on_grid(x: Any, scale: Any, zero: Any, enabled: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """Also gives whether x was in range, which is where the gradient passes."""
    with k.exact():
        steps = x * k.cast(maths.divide(k.const(1, k.f32), k.cast(scale, k.f32)), x.type)
        scale, offset = k.cast(scale, x.type), k.cast(zero, x.type)
        level = k.native("round", steps + offset) if zero.type.is_float else k.native("round", steps) + offset
        kept = k.where(k.isnan(level), low, maths.clamp(level, low, high))
        return k.where(enabled != 0, (kept - offset) * scale, x), (kept == level) & ~k.isnan(level) | (enabled == 0)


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
