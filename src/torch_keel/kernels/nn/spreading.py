"""The gradient of sampling an image at points that come from data: each point adds to the pixels that it read."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import copy, elementwise, fill, for_each, generate
from torch_keel.kernels.general.functions import Results
from torch_keel.kernels.general.lookup import Lookup, Rule
from torch_keel.kernels.indexing.scatter import accumulate
from torch_keel.lang import Number, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

Touch = tuple[Value, Number, Value]  # a pixel's number in the whole batch, its weight, and whether it counts
Taps = Callable[..., list[Touch]]


def _add(at: Values, table: Strided, grad: Strided, taps: Taps, args: Sequence[object]) -> None:
    value = grad.get(at)
    for pixel, weight, valid in taps(at[:-1], *args):
        with k.when(valid):
            table.buffer.atomic("add", table.offset([pixel, at[-1]]), value * weight)


def _listed(at: Values, taps: Taps, args: Sequence[object], pixels: Value) -> Results:
    """The number of `pixels` is not read, but it makes indices wide enough to count them."""
    found = taps(at, *args)
    return (*(k.where(valid, pixel, -1) for pixel, _, valid in found), *(weight for _, weight, _ in found))


def _weighted(grad: Value, weight: Value) -> Value:
    return grad * weight


def spread(plan: Plan, out: View, grad: View, taps: Taps, count: int, args: Sequence[object], repeatable: bool) -> None:
    """`out` is [batch, channel, *spatial], and `grad` is [*point, channel].

    `taps(point, *args)` gives the `count` pixels that a point read.
    """
    if not out.numel:
        return
    held, (*points, channels) = k.holder(out.element.type), grad.shape
    table = fill(plan, plan.empty((out.numel // channels, channels), held), 0)
    if plan.target.has_atomic("add", held) and not repeatable:
        arguments = (Strided.of(table), Strided.of(grad), taps, args)
        for_each(plan, _add, grad.shape, *arguments, cost=100 * count, varies=True)
    elif grad.numel:
        pixels, weights = plan.empty((count, *points), k.int64), plan.empty((count, *points), held)
        lists = [view.select(0, i) for view in (pixels, weights) for i in range(count)]
        generate(plan, _listed, lists, taps, args, table.shape[0], cost=20 * count)
        values = plan.empty((count, *grad.shape), held)
        elementwise(plan, _weighted, [values], [grad, weights.unsqueeze(-1)])
        accumulate(plan, Lookup.slices(table, {0: pixels}, Rule(), skipped=-1), values, "sum", repeatable)
    last = out.movedim(1, -1)
    copy(plan, last, table.view(*last.shape))
