"""Kernels that go by coordinates, with a short run of neighbours for each invocation to keep the memory busy."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Run
from torch_keel.kernels.general.elementwise import as_bits, for_each, is_worth_vectors
from torch_keel.kernels.general.functions import Action
from torch_keel.lang import Number, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def movable(view: View) -> View:
    """The view as integers, where some are as wide as its elements: then one kernel moves every dtype of a size."""
    return as_bits(view) if view.element.size <= 8 else view


def run_width(shape: Sequence[int], element: k.Element) -> int:
    """How many neighbours along the last axis an invocation should take."""
    return k.widest(min(8, 16 // element.size), shape[-1]) if is_worth_vectors(shape) else 1


def _run(at: Values, function: Action, width: int, *args: object) -> None:
    function([*at[:-1], at[-1] * width], int(width), *args)


def for_each_run(
    plan: Plan, function: Action, shape: Sequence[int], width: int, *args: object, cost: float = 8, varies: bool = False
) -> None:
    """Calls function(at, width, *args) at the start of each run. `width` divides the last axis."""
    for_each(
        plan, _run, (*shape[:-1], shape[-1] // width), function, k.Const(width), *args, cost=cost * width, varies=varies
    )


def _fill_run(at: Values, width: int, out: Run, function: Callable[..., Number], *args: object) -> None:
    out.store(at, [function([*at[:-1], at[-1] + i], *args) for i in range(width)])


def generate_runs(plan: Plan, function: Callable[..., Number], out: View, *args: object, cost: float = 8) -> None:
    """out[at] = function(at, *args), like `generate`, for a cheap function and an output whose last axis is inmost."""
    width = run_width(out.shape, out.element)
    for_each_run(plan, _fill_run, out.shape, width, Run.of(out, width), function, *args, cost=cost)
    plan.overwrote(out)
