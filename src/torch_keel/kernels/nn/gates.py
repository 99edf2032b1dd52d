"""Elementwise work on contiguous matrices whose rows hold several gates side by side, with one address for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.lang import Buffer, QuickDivisor, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_Gated = Sequence[tuple[Buffer, int]]  # matrices, each with its number of gates


def gatewise(
    outputs: _Gated, inputs: _Gated, count: Value, width: QuickDivisor, *, function: Callable[..., Values]
) -> None:
    with k.when(k.global_id() < count):
        row, column = divmod(k.global_id(), width)

        def places(operands: _Gated) -> list[tuple[Buffer, Value]]:
            return [(x, (row * gates + i) * k.size_of(width) + column) for x, gates in operands for i in range(gates)]

        results = function(*(x[at] for x, at in places(inputs)))
        for (x, at), result in zip(places(outputs), results, strict=True):
            x[at] = result


def by_gates(
    plan: Plan,
    function: Callable[..., Values],
    width: int,
    outputs: Sequence[View],
    inputs: Sequence[View],
    cost: float,
) -> None:
    """The function takes each gate of each input, and gives each gate of each output. A gate has `width` columns."""
    operands = [[(x, k.Const(x.shape[1] // width)) for x in views] for views in (outputs, inputs)]
    count, size = outputs[0].shape[0] * width, plan.target.group_size()
    plan.launch(gatewise, ceil_div(count, size), size, *operands, count, k.Divisor(width), cost=cost, function=function)
