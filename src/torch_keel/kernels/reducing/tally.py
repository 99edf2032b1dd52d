"""Counts items by bin in shared memory, where collisions are cheap."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Sum
from torch_keel.lang import Buffer, Condition, QuickDivisor, Value
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

MOST_BINS = 4096  # as many counters as every device has shared memory for
_COPIES = 8  # of each bin where there is room, so that neighbours with the same item seldom meet
_MOST_STEPS = 256


Binning = Callable[..., tuple[Value, Condition]]  # an item's bin, and whether it counts


def counter_for(most: int) -> k.Element:
    return k.int32 if most < 2**31 else k.int64


def tallying(
    counts: Buffer,
    length: Value,
    chunk: Value,
    chunks: QuickDivisor,
    bins: Value,
    copies: Value,
    args: Sequence[object],
    *,
    function: Binning,
    unroll: int,
) -> None:
    counters, me, size = k.shared(k.i32, MOST_BINS), k.local_id(), k.group_size()
    row, part = divmod(k.group_id(), chunks)
    with k.loop(me, bins * copies, size) as i:
        counters[i] = 0
    k.barrier()
    end = k.least(length, part * chunk + chunk)
    with k.loop(part * chunk + me, end, size * unroll) as first:
        positions = [first + i * size for i in range(unroll)]
        found = [function(row, k.least(position, end - 1), *args) for position in positions]
        for position, (bin_, counted) in zip(positions, found):
            with k.when((position < end) & counted):
                counters.atomic("add", k.cast(bin_, k.i32) * copies + (me & (copies - 1)), 1)
    k.barrier()
    with k.loop(me, bins, size) as bin_:
        total = k.var(0, k.i32)
        with k.loop(copies) as copy:
            total.value += counters[bin_ * copies + ((copy + me) & (copies - 1))]
        counts[(row * bins + bin_) * k.size_of(chunks) + part] = total.value


def tally_chunks(
    plan: Plan, rows: int, length: int, chunk: int, bins: int, function: Binning, *args: object, cost: float = 8
) -> View:
    """Counts as [row, bin, chunk]. `function(row, position, *args)` gives an item's bin, and whether it counts."""
    size, chunks = plan.target.group_size(), max(1, ceil_div(length, chunk))
    counts = plan.empty((rows, bins, chunks), counter_for(length))
    copies = min(_COPIES, 1 << ((MOST_BINS // bins).bit_length() - 1))
    arguments = counts, length, chunk, k.Divisor(chunks), bins, copies, args
    work = ceil_div(chunk, size) * (cost + 8) + 2 * bins * copies / size
    unroll = 1 if plan.target.emulated else 4
    plan.launch(tallying, rows * chunks, size, *arguments, cost=work, function=function, unroll=unroll)
    return counts


def tally(plan: Plan, rows: int, length: int, bins: int, function: Binning, *args: object, cost: float = 8) -> View:
    """Counts as [row, bin]."""
    size = plan.target.group_size()
    steps = ceil_div(length, size * ceil_div(8 * plan.target.parallel, rows))
    chunk = size * min(max(steps, 32), _MOST_STEPS)
    counts = tally_chunks(plan, rows, length, chunk, bins, function, *args, cost=cost)
    if counts.shape[2] == 1:
        return counts.select(2, 0)
    totals = plan.empty((rows, bins), counts.element)
    reduce(plan, Sum(totals.element.type), [totals], [counts], [2])
    return totals
