"""Tensors made from a formula. PyTorch builds the other windows from `arange`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import ask_cpu, tangles
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.planning import operation, planned
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.elementwise import elementwise, fill, generate
from torch_keel.kernels.general.triangles import Triangle
from torch_keel.lang import maths
from torch_keel.ops.creating.storages import check_options
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, positions


@planned("eye", "eye.m")
def eye(plan: Plan, *sizes: int, dtype: Any = None, layout: Any = None, pin_memory: Any = None, **_: Any) -> View:
    check_options(layout, pin_memory)
    rows, columns = sizes[0], sizes[-1]
    if min(sizes) < 0:
        raise RuntimeError(f"eye: {'n' if rows < 0 else 'm'} must be greater or equal to 0, got {min(sizes)}")
    out = fill(plan, plan.empty((rows, columns), element_of(dtype or torch.get_default_dtype())), 0)
    fill(plan, out.restride((min(sizes),), (columns + 1,)), 1)
    return out


def _spaced(i: Any, count: Any, start: Any, end: Any, step: Any, base: Any) -> Any:
    """Each half counts from its own end, so that both ends are exact."""
    first = i < (count >> 1)
    with k.exact():
        value = k.where(first, start, end) + step * k.cast(k.where(first, i, i + 1 - count), step.type.real)
    return value if base is None else maths.pow(base, value)


def _plan_spaced(plan: Plan, out: View, start: k.Late, end: k.Late, step: k.Late, base: k.Late | None) -> View:
    type_ = out.element.type
    if type_.is_integer:  # the CPU works these out in float64, and CUDA in float32
        type_ = k.f64 if "float64" in plan.target.features else k.f32
    numbers = [None if x is None else k.Scalar(x, type_) for x in (start, end, step, base)]
    elementwise(plan, _spaced, [out], [positions(out.shape), out.numel, *numbers], cost=4 if base is None else 60)
    return out


_fill_spaced = operation(_plan_spaced, "linspace", late=("start", "end", "step", "base"))


def _space(on_cpu: Callable[..., Tensor], out: Tensor, start: Any, end: Any, count: int, base: float | None) -> Tensor:
    if count < 2 or not out.is_floating_point():
        # With up to two steps, the CPU raises for what it refuses. With one or none, it gives the whole answer.
        rest = () if base is None else (base,)
        few = ask_cpu.on_stand_ins(on_cpu, start, end, min(count, 2), *rest, dtype=out.dtype, device="cpu")
    if out.numel() != count:
        out.resize_(count)
    if count < 2:
        return out.fill_(few.item()) if count else out
    start, end = (torch.full((2,), x, dtype=out.dtype, device="cpu").tolist()[0] for x in (start, end))
    return _fill_spaced(out, start, end, (end - start) / (count - 1), base)  # type: ignore[no-any-return]


@direct("linspace.out")
def linspace(start: Any, end: Any, count: int, *, out: Tensor) -> Tensor:
    return _space(torch.linspace, out, start, end, count, None)


@direct("logspace.out")
def logspace(start: Any, end: Any, count: int, base: float = 10.0, *, out: Tensor) -> Tensor:
    return _space(torch.logspace, out, start, end, count, base)


@direct("range.out", "range.out_")
def closed_range(start: Any, end: Any, step: Any = 1, *, out: Tensor) -> Tensor:
    if any(isinstance(x, complex) or not math.isfinite(x) for x in (start, end, step)):
        raise RuntimeError(f"range: the bounds and the step must be finite real numbers, not {start}, {end} and {step}")
    if not step or (end - start) * step < 0:
        raise RuntimeError(f"range: a step of {step} does not lead from {start} to {end}")
    if not out.is_floating_point():
        start, end, step = int(start), int(end), int(step)
    count = int((end - start) / step) + 1
    stop = start + step * (count - 0.5 if out.is_floating_point() else count)
    return torch.arange(start, stop, step, out=out)


tangles.guard("linspace.out", "logspace.out", "range.out", "range.out_")


@direct("kaiser_window", "kaiser_window.periodic", "kaiser_window.beta")
def kaiser_window(
    length: int, periodic: bool = True, beta: float = 12.0, *, dtype: Any = None, **options: Any
) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if length < 0 or not dtype.is_floating_point:
        raise RuntimeError(
            f"kaiser_window: expected a length >= 0 and a floating-point dtype, got {length} and {dtype}"
        )
    if length < 2:
        return torch.ones(length, dtype=dtype, **options)
    x = torch.linspace(-1, 1, length + periodic, dtype=torch.promote_types(dtype, torch.float32), **options)[:length]
    return (torch.i0(beta * (1 - x * x).abs().sqrt()) / torch.i0(x.new_full((), beta))).to(dtype)


def _place(at: list[Any], triangle: Triangle) -> tuple[Any, Any]:
    return triangle.place(at[0])


def _triangle_indices(
    upper: bool, plan: Plan, rows: int, columns: int, diagonal: int = 0, *, dtype: Any = None, **_: Any
) -> View:
    if min(rows, columns) < 0:
        raise RuntimeError(f"{plan.name}: row and col must be non-negative, got {rows} and {columns}")
    ask_cpu.on_stand_ins(torch.tril_indices, 1, 1, dtype=dtype, device="cpu")  # raises for a dtype that is too narrow
    triangle = Triangle.of(rows, columns, diagonal, upper=upper)
    out = plan.empty((2, k.as_int(triangle.size)), element_of(dtype or torch.int64))
    generate(plan, _place, [out.select(0, 0), out.select(0, 1)], triangle, cost=60)
    return out


planned("tril_indices")(functools.partial(_triangle_indices, False))
planned("triu_indices")(functools.partial(_triangle_indices, True))
