"""One scan kernel for every reducer, layout and length.

Workgroups never wait for each other: a long row is cut into chunks, whose totals are found and scanned first.
The order of combining is fixed, but it is not left to right, so a sum of floats that are not negative can step back
by a rounding error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Divisors, Run, ceil_div, divisors, power_of_two, unravel
from torch_keel.kernels.general.functions import Action, Function
from torch_keel.kernels.general.reducers import Reducer
from torch_keel.kernels.general.runs import run_width
from torch_keel.lang import QuickDivisor, State, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, dense_strides, merged

_MOST_STEPS = 256  # of one invocation
_LEAST_STEPS = 4  # before a row is split to fill the device
_SHORT = 32  # rows up to this length get one invocation each
_FAN = 8  # partial results that an invocation reads after each barrier


def group_scan(reducer: Reducer, state: State, lanes: int, stride: int = 1) -> tuple[State, State]:
    """In teams of `lanes` invocations, `stride` apart: the states of earlier lanes combined, and those of all.

    Both are powers of two, and the whole workgroup must call it.
    """
    me, distance, end = k.local_id(), stride, lanes * stride
    before, total = reducer.identity(), tuple(state)
    while distance < min(end, k.subgroup_size()):
        other = tuple(k.shuffle_xor(x, distance) for x in total)
        before = k.where((me & distance) != 0, reducer.combine(other, before), before)
        total, distance = reducer.combine(other, total), distance * 2
    if distance < end:
        k.barrier()  # in a loop, the last iteration may still be reading
    while distance < end:
        fan, run = min(_FAN, end // distance), me // distance
        arrays = [k.shared(type_, k.group_size() // distance * stride) for type_ in reducer.state]
        with k.when(me % distance < stride):
            for array, x in zip(arrays, total):
                array[run * stride + me % stride] = x
        k.barrier()
        parts = [tuple(array[(run // fan * fan + i) * stride + me % stride] for array in arrays) for i in range(fan)]
        earlier, total = reducer.identity(), parts[0]
        for i in range(1, fan):
            earlier, total = k.where(run % fan == i, total, earlier), reducer.combine(total, parts[i])
        before, distance = reducer.combine(earlier, before), distance * fan
    return before, total


# A source gives the states of `width` neighbours in a row. A sink takes the states of the row up to each of them.


class _Reader(NamedTuple):
    """The source of `scan_with`: a function gives each item."""

    function: Function
    args: Sequence[object]

    def read(self, at: Values, position: Value, reducer: Reducer, width: int) -> list[State]:
        return [reducer.start(self.function(at, position, *self.args), position)]


class _Writer(NamedTuple):
    """The sink of `scan_with`: a function takes each state."""

    function: Action
    args: Sequence[object]

    def write(self, at: Values, position: Value, states: Sequence[State]) -> None:
        self.function(at, position, states[0], *self.args)


class _Items(NamedTuple):
    """The source of `scan`: items are read from a view, and then prepared."""

    run: Run
    prepare: Callable[[Value], Value] | None

    def read(self, at: Values, position: Value, reducer: Reducer, width: int) -> list[State]:
        items = self.run.load([*at, position], width)
        return [reducer.start(self.prepare(x) if self.prepare else x, position + i) for i, x in enumerate(items)]


class _States(NamedTuple):
    """A view for each value of the state, or of what `finish` makes of it."""

    runs: Sequence[Run]
    finish: Callable[..., Value] | None = None

    def read(self, at: Values, position: Value, reducer: Reducer, width: int) -> list[State]:
        return list(zip(*(run.load([*at, position], width) for run in self.runs)))

    def write(self, at: Values, position: Value, states: Sequence[State]) -> None:
        results = [(self.finish(*state),) for state in states] if self.finish else states
        for run, values in zip(self.runs, zip(*results)):
            run.store([*at, position], values)


_Source = _Reader | _Items | _States
_Sink = _Writer | _States


def scanning(
    source: _Source,
    sink: _Sink | None,
    totals: _States | None,
    rows: Value,
    sizes: Divisors,
    length: Value,
    chunk: Value,
    blocks: QuickDivisor,
    *,
    reducer: Reducer,
    lanes: int,
    width: int,
    runs: int,
    adjacent: bool,
) -> None:
    """Without a sink, writes each chunk's total. With one, starts from the total of the chunks before, if any."""
    teams, me = k.group_size() // lanes, k.local_id()
    team, lane, stride = (me // lanes, me % lanes, 1) if adjacent else (me % teams, me // teams, teams)
    split, block = divmod(k.group_id(), blocks)
    row = block * teams + team
    at, start = unravel(k.least(row, rows - 1), sizes), split * chunk
    end = k.least(length, start + chunk)
    carry = k.var(reducer.identity())
    if sink and totals:
        carry.value = k.where(split > 0, totals.read(at, k.greatest(split - 1, 0), reducer, 1)[0], carry.value)
    with k.loop(start, end, lanes * runs * width) as first:
        positions = [first + (lane * runs + i) * width for i in range(runs)]
        states: list[State] = []
        for position in positions:
            # Past the end, read the first again: with no branch, all the loads are in flight together.
            found = source.read(at, k.where(position < end, position, first), reducer, width)
            states += [k.where(position < end, state, reducer.identity()) for state in found]
        if not sink:
            carry.value = reducer.combine(carry.value, reducer.combine_all(states))
        else:
            for i in range(1, len(states)):
                states[i] = reducer.combine(states[i - 1], states[i])
            before, total = carry.value, states[-1]
            if lanes > 1:
                earlier, total = group_scan(reducer, total, lanes, stride)
                before = reducer.combine(before, earlier)
            carry.value = reducer.combine(carry.value, total)
            for i, position in enumerate(positions):
                with k.when((position < end) & (row < rows)):
                    sink.write(at, position, [reducer.combine(before, x) for x in states[i * width : (i + 1) * width]])
    if totals and not sink:
        total = k.group_reduce(carry.value, reducer.combine, lanes, stride)
        with k.when((lane == 0) & (row < rows)):
            totals.write(at, split, [total])


def _launch(
    plan: Plan,
    reducer: Reducer,
    source: _Source,
    sink: _Sink,
    shape: Sequence[int],
    width: int,
    adjacent: bool,
    cost: float,
) -> None:
    """The last axis of the shape is scanned."""
    *kept, length = shape
    rows, target, size = math.prod(kept), plan.target, plan.target.group_size()
    if not rows or not length:
        return
    runs = 1 if target.emulated or length <= _SHORT else max(1, 8 // width if adjacent else 4)
    # Few team sizes, so that few kernels are compiled.
    if length <= _SHORT:
        lanes = 1
    elif adjacent or rows == 1:
        with k.preference():
            lanes = 32 if length <= 64 * runs * width or rows >= 32 * target.parallel else size
    else:
        lanes = 1 if rows >= size else size // min(32, power_of_two(max(rows, 4)))
    blocks, steps = ceil_div(rows, size // lanes), ceil_div(length, lanes * runs * width)
    # Splitting reads everything twice, so a device that is half full is left so.
    wanted = ceil_div(8 * target.parallel, blocks) if blocks < 2 * target.parallel and length > _SHORT else 1
    steps = ceil_div(steps, max(ceil_div(steps, _MOST_STEPS), min(wanted, steps // _LEAST_STEPS), 1))
    chunk = steps * lanes * runs * width
    splits = ceil_div(length, chunk)

    def launch(into: _Sink | None, totals: _States | None) -> None:
        arguments = source, into, totals, rows, divisors(kept), length, chunk, k.Divisor(blocks)
        options: dict[str, Any] = {
            "lanes": lanes,
            "width": width,
            "runs": runs,
            "adjacent": adjacent or rows == 1 or lanes == 1,
        }
        work = steps * (runs * width * cost + 16)
        plan.launch(scanning, blocks * splits, size, *arguments, cost=work, reducer=reducer, **options)

    totals = None
    if splits > 1:
        order = None if adjacent else [len(kept), *range(len(kept))]
        between = (*kept, splits)
        views = [plan.empty(between, k.holder(type_), dense_strides(between, order)) for type_ in reducer.state]
        totals = _States([Run.of(view, 1) for view in views])
        launch(None, totals)
        _launch(plan, reducer, totals, totals, between, 1, adjacent, 4)
    launch(sink, totals)


def scan(
    plan: Plan,
    reducer: Reducer,
    outputs: Sequence[View],
    x: View,
    axis: int,
    prepare: Callable[[Value], Value] | None = None,
    finish: Callable[..., Value] | None = None,
    cost: float = 8,
) -> None:
    """outputs = finish(*state), where the state combines prepare(item) up to and including each item on an axis.

    The outputs have the shape of `x`, and may be `x` itself. With no `finish`, they take the state's first values.
    """
    views, axis = [view if view.ndim else view.view(1) for view in (x, *outputs)], axis % max(x.ndim, 1)
    kept = [each for each in views[0].order if each != axis]
    outer, strides = merged([views[0].shape[a] for a in kept], *([view.strides[a] for a in kept] for view in views))
    shape = (*outer, views[0].shape[axis])
    first, *rest = [view.restride(shape, (*each, view.strides[axis])) for view, each in zip(views, strides)]
    adjacent = outer == (1,) or first.strides[-1] <= first.strides[-2] or not first.strides[-2]
    width = min(run_width(shape, first.element), first.width(-1, 8)) if adjacent and shape[-1] > _SHORT else 1
    sink = _States([Run.of(view, width) for view in rest], finish)
    _launch(plan, reducer, _Items(Run.of(first, width), prepare), sink, shape, width, adjacent, cost)


def scan_with(
    plan: Plan,
    reducer: Reducer,
    shape: Sequence[int],
    read: Function,
    write: Action,
    *args: object,
    adjacent: bool = True,
    cost: float = 24,
) -> None:
    """Scans the items `read(at, position, *args)` along a shape's last axis; calls `write(at, position, state, *args)`.

    `at` has the other coordinates, of which there is at least one. An item may be read twice, so `write` must not
    change one. Say `adjacent` if neighbouring positions, not neighbouring rows, are neighbours in memory.
    """
    _launch(plan, reducer, _Reader(read, args), _Writer(write, args), shape, 1, adjacent, cost)
