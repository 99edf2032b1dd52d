"""Swaps rows as LU's pivots say."""

from __future__ import annotations

from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import ceil_div, pieces
from torch_keel.kernels.general.elementwise import for_each
from torch_keel.kernels.linalg.matrices import PANEL, Matrices, count_of, flag
from torch_keel.kernels.linalg.team import steps
from torch_keel.lang import Condition, QuickDivisor, Size, Sizes, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_COLUMNS_A_GROUP = 8
_FEW_SWAPS = 8


class _Swaps(NamedTuple):
    """Row i is swapped with row `pivots[i] - base`, for `length` rows from `start`. Given `rows`, those are checked."""

    pivots: Matrices
    start: Size
    length: Size
    base: Size
    backwards: Condition
    rows: Size | None

    def pair(self, batch: Value, step: Size) -> tuple[Value, Value]:
        i = self.start + k.where(self.backwards, self.length - 1 - step, step)
        pivot = k.cast(self.pivots.at(batch)[i, 0], k.i64)
        other = k.cast(pivot - self.base, k.index_type())
        if self.rows is None:
            return i, other
        with k.when(bad := (pivot < 1) | (pivot > self.rows)):
            message = "pivots must be between 1 and {}, as lu_factor's are, but one is {}"
            k.fault(RuntimeError, message, self.rows, pivot)
        return i, k.where(bad, i, other)


def _past(column: Size, gap: Sizes) -> Value:
    return k.where(column < gap[0], column, column + gap[1])


def _swap_in_turn(at: Values, matrices: Matrices, swaps: _Swaps, gap: Sizes) -> None:
    a, column = matrices.at(at[0]), _past(at[1], gap)
    for step in steps(0, swaps.length):
        i, other = swaps.pair(at[0], step)
        with k.when(other != i):
            a[i, column], a[other, column] = a[other, column], a[i, column]


def swap_at_once(matrices: Matrices, swaps: _Swaps, gap: Sizes, columns: Value, parts: QuickDivisor) -> None:
    """Each invocation has a row that one swap names, and undoes all the swaps to find what ends up there."""
    (batch, part), me = divmod(k.group_id(), parts), k.local_id()
    a, named = matrices.at(batch), k.shared(k.index_type(), k.group_size())
    pair = swaps.pair(batch, k.least(me >> 1, swaps.length - 1))
    named[me] = row = k.where(me & 1 == 0, *pair)
    k.barrier()
    source = k.var(row)
    for step in steps(0, swaps.length):
        i, other = named.load(2 * (swaps.length - 1 - step), 2)
        source.value = k.where(source.value == i, other, k.where(source.value == other, i, source.value))
    mine = [_past(k.least(part * _COLUMNS_A_GROUP + c, columns - 1), gap) for c in range(_COLUMNS_A_GROUP)]
    values = [a[source.value, column] for column in mine]
    k.buffer_barrier()
    with k.when((source.value != row) & (me < 2 * swaps.length)):
        for column, x in zip(mine, values):  # a row that is named twice gets the same value twice
            a[row, column] = x


def interchange(
    plan: Plan,
    a: View,
    pivots: View,
    backwards: bool = False,
    first: int = 0,
    skip: tuple[int, int] = (0, 0),
    trusted: bool = True,
) -> None:
    """Swaps each row i with row `pivots[i] - 1 - first` in turn, but for a range of columns to `skip`."""
    target, count, length = plan.target, count_of(a), pivots.shape[-1]
    rows, columns, gap = a.shape[-2], a.shape[-1] - (skip[1] - skip[0]), (skip[0], skip[1] - skip[0])
    if not a.numel or not columns:
        return
    # Swaps in turn each wait for memory, and only very many columns can hide that.
    at_once = not target.emulated and length > _FEW_SWAPS and count * columns < target.parallel * target.group_size()
    size = target.group_size(2 * PANEL if length <= PANEL else 512)
    ranges = pieces(length, size // 2 if at_once else k.PASS_STEPS)
    for start, some in reversed(ranges) if backwards else ranges:
        order = k.passed(flag(backwards))
        swaps = _Swaps(Matrices.of(pivots.unsqueeze(-1)), start, some, first + 1, order, None if trusted else rows)
        if at_once:
            parts = ceil_div(columns, _COLUMNS_A_GROUP)
            arguments = Matrices.of(a), swaps, gap, columns, k.Divisor(parts)
            plan.launch(swap_at_once, count * parts, size, *arguments, cost=4 * some + 64)
        else:
            for_each(plan, _swap_in_turn, (count, columns), Matrices.of(a), swaps, gap, cost=16 * some)
