"""Kernels that go by coordinates, with a short run of neighbours for each invocation to keep the memory busy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Run
from torch_keel.kernels.general.elementwise import VECTOR_FROM, as_bits, for_each
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def movable(view: View) -> View:
    """The view as integers, where some are as wide as its elements: then one kernel moves every dtype of a size."""
    return as_bits(view) if view.element.size <= 8 else view


def run_width(shape: Sequence[int], element: k.Element) -> int:
    """How many neighbours along the last axis an invocation should take."""
    return math.gcd(min(8, 16 // element.size), shape[-1]) if math.prod(shape) >= VECTOR_FROM else 1


def _run(at: Any, function: Any, width: int, *args: Any) -> None:
    function([*at[:-1], at[-1] * width], int(width), *args)


def for_each_run(
    plan: Plan, function: Callable[..., Any], shape: Sequence[int], width: int, *args: Any, cost: float = 8, **more: Any
) -> None:
    """Calls function(at, width, *args) at the start of each run. `width` divides the last axis."""
    for_each(plan, _run, (*shape[:-1], shape[-1] // width), function, k.Const(width), *args, cost=cost * width, **more)


def _fill_run(at: Any, width: int, out: Run, function: Any, *args: Any) -> None:
    out.store(at, [function([*at[:-1], at[-1] + i], *args) for i in range(width)])


def generate_runs(plan: Plan, function: Callable[..., Any], out: View, *args: Any, cost: float = 8) -> None:
    """out[at] = function(at, *args), like `generate`, for a cheap function and an output whose last axis is inmost."""
    width = run_width(out.shape, out.element)
    for_each_run(plan, _fill_run, out.shape, width, Run.of(out, width), function, *args, cost=cost)
    plan.overwrote(out)
