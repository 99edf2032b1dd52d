"""LU of a tall, narrow panel that is spread over the registers of one workgroup.

A large matrix waits for each of its panels in turn, and a panel for each of its columns. Here a column costs a few
barriers, and no trip to memory.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import ceil_div, power_of_two
from torch_keel.kernels.linalg.matrices import PANEL, Matrices, count_of, flag
from torch_keel.kernels.linalg.numbers import first_largest, multiplier, pivot_key
from torch_keel.lang import Value
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_LANES = 512
_MOST_ROWS = 8  # of an invocation
_NARROWEST = 8


class Spread(NamedTuple):
    """How a panel lies in a workgroup: each invocation has `rows` rows, of up to `columns` elements."""

    lanes: int
    rows: int
    columns: int


def spread_of(target: k.Target, a: View) -> Spread | None:
    """None if the panel is too tall, or if there are enough matrices to hide the wait for memory."""
    m = a.shape[-2]
    lanes = target.group_size(_LANES if m > _LANES // 2 else _LANES // 4)
    rows, cells = power_of_two(ceil_div(m, lanes)), power_of_two(target.registers) // a.element.size
    if target.emulated or count_of(a) > 2 * target.parallel or rows > _MOST_ROWS or cells < rows * _NARROWEST:
        return None
    return Spread(lanes, rows, min(PANEL, cells // rows))


def lu_panel(
    matrices: Matrices, pivots: Matrices, m: Value, n: Value, first: Value, pivoting: Value, *, spread: Spread
) -> None:
    """Rows stay in their registers until the end: an interchange swaps only their numbers.

    At each step a row turns by one register, so the column in hand is always first, and the loop need not be unrolled.
    """
    a, width = matrices.at(k.group_id()), spread.columns
    own = [k.local_id() + i * spread.lanes for i in range(spread.rows)]
    held = k.var([[a[k.least(i, m - 1), k.least(c, n - 1)] for c in range(width)] for i in own])
    numbers, chosen = k.var(own), k.shared(a.buffer.type, width)
    with k.loop(n, rolled=True) as j:
        rows, places = held.value, numbers.value
        best: k.State | None = None
        for row, place in zip(rows, places):
            key = k.where(k.where(pivoting, (place >= j) & (place < m), place == j), pivot_key(row[0]), -1), place
            best = first_largest(best, key) if best else key
        assert best
        winner = k.group_reduce(best, first_largest, spread.lanes)[1]
        if spread.lanes <= k.subgroup_size():
            k.barrier()  # the reduction had none, and the last pivot's row may still be being read
        for row, place in zip(rows, places):
            with k.when(place == winner):
                chosen.store(0, [k.where(c + j < width, x, 0.0) for c, x in enumerate(row)])  # less its multipliers
                pivots.at(k.group_id())[j, 0] = first + winner + 1
        k.barrier()
        pivot, *others = chosen.load(0, width)
        numbers.value = places = tuple(k.where(at == winner, j, k.where(at == j, winner, at)) for at in places)
        turned = []
        for (head, *tail), place in zip(rows, places):
            head = k.where(place > j, multiplier(head, pivot), head)
            factor = k.where(place > j, -head, 0.0)
            turned.append([*(k.fma(factor, y, x) for x, y in zip(tail, others)), head])
        held.value = turned
    k.buffer_barrier()
    for row, place in zip(held.value, numbers.value):
        for register, x in enumerate(row):
            with k.when((place < m) & ((column := (register + n) % width) < n)):
                a[place, column] = x


def factor(plan: Plan, a: View, pivots: View, first: int, pivoting: bool, spread: Spread) -> None:
    """In place. The panel is no wider than tall, and starts at row `first` of the matrix that the pivots count in."""
    m, n = a.shape[-2:]
    numbers = (k.Scalar(each, k.i32) for each in (m, n, first))
    arguments = Matrices.of(a), Matrices.of(pivots.unsqueeze(-1)), *numbers, flag(pivoting)
    cost = n * (spread.rows * (spread.columns + 30) + 200)
    plan.launch(lu_panel, count_of(a), spread.lanes, *arguments, cost=cost, spread=spread)
