"""Evenly spaced numbers."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import ask_cpu, tangles
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.runs import generate_runs
from torch_keel.ops.creating.storages import check_options
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _term(at: Any, start: Any, step: Any, *scales: Any) -> Any:
    value = start + k.cast(at[0], step.type) * step
    for scale in scales:
        with k.exact():
            value = k.cast(value, k.f32) * scale
    return value


def _plan_arange(plan: Plan, count: int, start: Any, step: Any, scales: Any, *, dtype: Any, device: Any) -> View:
    out = plan.empty((count,), element_of(dtype))
    type_ = k.f64 if dtype is torch.float64 else k.i64
    numbers = [k.Scalar(start, type_), k.Scalar(step, type_), *(k.Scalar(scale, k.f32) for scale in scales)]
    generate_runs(plan, _term, out, *numbers)
    return out


_arange = operation(_plan_arange, "arange.planned", late=("start", "step", "scales"))


@functools.cache
def _cpu_counts_by_fractions() -> bool:
    """Whether an int64 range's length comes from fractional bounds as given. Before 2.16, PyTorch truncates them."""
    return bool(ask_cpu.on_stand_ins(lambda: len(torch.arange(0.5, dtype=torch.int64, device="cpu"))))


def _count(start: Any, end: Any, step: Any, dtype: torch.dtype) -> int:
    if not (step > 0 or step < 0):
        raise RuntimeError("arange: step must be nonzero")
    if not (math.isfinite(start) and math.isfinite(end)):
        raise RuntimeError(f"arange: unsupported range: {start} -> {end}")
    if end < start if step > 0 else end > start:
        raise RuntimeError("arange: upper bound and lower bound inconsistent with step sign")
    if dtype is not torch.int64 or (any(x % 1 for x in (start, end, step)) and _cpu_counts_by_fractions()):
        count = (float(end) - start) / step
    elif abs(step) >= 1:
        count = -((int(start) - int(end)) // int(step))
    else:
        raise ValueError(f"arange: step must be nonzero, and {step} is zero as an int64")
    if count >= 2**63:
        raise RuntimeError("arange: invalid size, possible overflow?")
    return math.ceil(count)


@direct("arange", "arange.start", "arange.start_step")
def arange(*numbers: Any, dtype: Any = None, layout: Any = None, device: Any = None, pin_memory: Any = None) -> Tensor:
    check_options(layout, pin_memory)
    start, end, step = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    dtype = dtype or (torch.int64 if all(isinstance(x, int) for x in numbers) else torch.get_default_dtype())
    if dtype is torch.bool or dtype.is_complex:
        raise NotImplementedError(f"arange is not implemented for {dtype}")
    if any(isinstance(x, complex) for x in numbers):
        raise RuntimeError("arange: the bounds and the step must be real numbers")
    count = _count(start, end, step, dtype)
    if abs(step) >= 2**63:  # the CPU refuses one that is too large for the type that it computes in
        ask_cpu.on_stand_ins(torch.arange, start, start, step, dtype=dtype, device="cpu")
    scales: tuple[float, ...] = ()
    if dtype.is_floating_point and dtype is not torch.float64:
        # The CPU computes in float64. Fixed point with 61 bits is as good, and every device has it.
        shift = 61 - math.frexp(max(abs(start), abs(end)))[1]
        start, step = round(math.ldexp(start, shift)), round(math.ldexp(step, shift)) if count > 1 else 0
        scales = 2.0 ** -(shift // 2), 2.0 ** (shift // 2 - shift)  # one factor could be too small for a float32
    return _arange(count, start, step, scales, dtype=dtype, device=device)  # type: ignore[no-any-return]


@direct("arange.start_out")
def arange_out(start: Any, end: Any, step: Any = 1, *, out: Tensor) -> Tensor:
    values = arange(start, end, step, dtype=out.dtype, device=out.device)
    if out.numel() != values.numel():
        torch.ops.aten._resize_output_(out, values.shape, out.device)
    return out.copy_(values.view(out.shape))


tangles.guard("arange.start_out")
