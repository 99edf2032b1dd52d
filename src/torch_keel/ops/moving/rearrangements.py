"""flip, roll, tril and triu."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.bridge import ask_cpu
from torch_keel.bridge.layouts import like_input, wrap_axis
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import contiguous
from torch_keel.kernels.general.runs import generate_runs, movable
from torch_keel.ops.creating.fills import empty_like
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, merged

aten = torch.ops.aten


def _flipped(at: Any, x: Strided, start: Any) -> Any:
    return x.buffer[start + x.offset(at)]


@planned("flip")
def flip(plan: Plan, x: View, dims: Sequence[int]) -> View:
    ask_cpu.on_stand_ins(aten.flip.default, x, dims)
    axes, out = [wrap_axis(dim, x.ndim) for dim in dims if x.ndim], empty_like(plan, x)
    start = sum((x.shape[axis] - 1) * x.strides[axis] for axis in axes)
    steps = [-x.strides[axis] if axis in axes else x.strides[axis] for axis in out.order]
    shape, (strides,) = merged([x.shape[axis] for axis in out.order], steps)
    source = Strided(k.passed(movable(x)), strides)
    generate_runs(plan, _flipped, movable(out.permute(out.order).view(*shape)), source, start)
    return out


def _rolled(at: Any, x: Strided, shifts: Any, sizes: Any) -> Any:
    return x.get([k.where(i < shift, i + size, i) - shift for i, shift, size in zip(at, shifts, sizes)])


@planned("roll")
def roll(plan: Plan, x: View, shifts: Sequence[int], dims: Sequence[int] = ()) -> View:
    ask_cpu.on_stand_ins(aten.roll.default, x, shifts, dims)
    out = written = plan.empty(x.shape, x.element, like_input(x.shape, x) if dims else None)
    if not x.numel:
        return out
    if not dims:
        x, written, dims = contiguous(plan, x).view(x.numel), out.view(x.numel), [0]
    totals = [0] * x.ndim
    for shift, dim in zip(shifts, dims):
        totals[dim] = (totals[dim] + shift) % x.shape[dim]
    order = written.order
    x, written = movable(x.permute(order)), movable(written.permute(order))
    generate_runs(plan, _rolled, written, Strided.of(x), [totals[axis] for axis in order], x.shape)
    return out


def _in_triangle(at: Any, x: Strided, lowest: Any, highest: Any) -> Any:
    diagonal = at[-1] - at[-2]
    return x.get(at, (diagonal >= lowest) & (diagonal <= highest))


def _triangle(upper: bool, plan: Plan, x: View, diagonal: int = 0) -> View:
    if x.ndim < 2:
        raise RuntimeError(f"{plan.name}: input tensor must have at least 2 dimensions")
    out, (rows, columns) = plan.empty(x.shape, x.element), x.shape[-2:]
    diagonal = max(-rows, min(diagonal, columns))
    band = (diagonal, columns) if upper else (-rows, diagonal)
    generate_runs(plan, _in_triangle, movable(out), Strided.of(movable(x)), *band)
    return out


planned("tril")(functools.partial(_triangle, False))
planned("triu")(functools.partial(_triangle, True))
