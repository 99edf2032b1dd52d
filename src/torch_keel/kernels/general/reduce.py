"""One reduction kernel for every reducer, layout and length. It always combines in the same order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import (
    Divisors,
    Run,
    Strided,
    ceil_div,
    divisors,
    dot,
    known,
    power_of_two,
    unravel,
)
from torch_keel.kernels.general.elementwise import is_worth_vectors
from torch_keel.kernels.general.functions import Function, Term
from torch_keel.kernels.general.reducers import Abreast, Reducer
from torch_keel.lang import Buffer, QuickDivisor, Size, Sizes, State, Value
from torch_keel.plans.plan import Plan, task
from torch_keel.plans.view import View, merged

_MOST_STEPS = 512  # of one invocation: short sums round better, and a longer run gains no speed
_MOST_UNROLLED = 27
_MOST_STATES = 9  # values in a state; a larger one already keeps enough loads in flight
_ABREAST = 4  # rows in one invocation, where they and not their items are neighbours in memory
_LONG_COLUMN = 256
_SMALL_JOB = 4096  # loads for each core
_LEAST_STEPS = 8  # before a row is split to fill the device

# A source's `row` gives a function from a position in that row to the states of `width` items. A sink's `put` takes
# the state of one split of a row.
Row = Callable[[Size], list[State]]


class _Views(NamedTuple):
    """The source of `reduce`: items are read from views, and then prepared."""

    inputs: Sequence[Any]  # an _Input for each view; other arguments as they are
    kept: Divisors
    reduced: Divisors
    prepare: Function | None

    def row(self, row: Value, reducer: Reducer, width: int) -> Row:
        at = unravel(row, self.kept)
        starts = [dot(at, x.kept) if isinstance(x, _Input) else None for x in self.inputs]

        def states(position: Size) -> list[State]:
            within = unravel(position, self.reduced)
            offsets = [0 if start is None else start + dot(within, x.reduced) for x, start in zip(self.inputs, starts)]
            if not isinstance(reducer, Abreast):
                return [reducer.start(item, position + i) for i, item in enumerate(self._items(offsets, 0, width))]
            return [reducer.start(self._items(offsets, i, reducer.count), position + i) for i in range(width)]

        return states

    def _items(self, offsets: Sequence[Size], skip: int, count: int) -> list[object]:
        """A run of them, from some positions on."""
        columns = [
            x.run.read(offset + skip * x.reduced[-1], count) if isinstance(x, _Input) else [x] * count
            for x, offset in zip(self.inputs, offsets)
        ]
        return [self.prepare(*values) if self.prepare else values[0] for values in zip(*columns)]


class _Input(NamedTuple):
    """A view's strides on the axes that are kept, and on those that are reduced. Its run may lie along either."""

    kept: Sizes
    reduced: Sizes
    run: Run


class _Computed(NamedTuple):
    """The source of `fold`: a function computes each item."""

    function: Callable[..., Term]
    kept: Divisors
    args: Sequence[object]
    order: Sequence[int]

    def row(self, row: Value, reducer: Reducer, width: int) -> Row:
        walked = unravel(row, self.kept)
        at = [walked[self.order.index(axis)] for axis in range(len(self.order))]

        def states(position: Size) -> list[State]:
            item, valid = self.function(at, position, *self.args)
            return [tuple(k.where(valid, reducer.start(item, position), reducer.identity()))]

        return states


class _Partials(NamedTuple):
    """States between two passes, as [row, split]."""

    buffers: Sequence[Buffer]
    splits: Size

    def row(self, row: Value, reducer: Reducer, width: int) -> Row:
        return lambda split: [tuple(buffer[row * self.splits + split] for buffer in self.buffers)]

    def put(self, row: Value, split: Value, state: State) -> None:
        for buffer, value in zip(self.buffers, state):
            buffer[row * self.splits + split] = value


class _Results(NamedTuple):
    """The last sink: it finishes each row's state, and stores the results."""

    outputs: Sequence[Strided]
    kept: Divisors
    finish: Function | None
    args: Sequence[object]
    block: Sequence[int] = k.Static(())  # the shape of the outputs that a row has

    def put(self, row: Value, split: Size, state: State) -> None:
        at = unravel(row, self.kept)
        states = [(value,) for value in state] if self.block else [state]
        for within, each in zip(itertools.product(*map(range, self.block)), states, strict=True):
            self._put([*at, *within], each)

    def _put(self, at: Sizes, state: State) -> None:
        args = [x.view.get(at) if isinstance(x, _PerRow) else x for x in self.args]
        results = self.finish(*state, *args) if self.finish else state
        for output, value in zip(self.outputs, results if isinstance(results, tuple) else (results,)):
            output.put(at, value)


class _PerRow(NamedTuple):
    """An argument of `finish` that has an element for each row."""

    view: Strided


_Source = _Views | _Computed | _Partials


def reduction(
    source: _Source,
    sink: _Partials | _Results,
    rows: Value,
    length: Value,
    chunk: Value,
    splits: QuickDivisor,
    *,
    reducer: Reducer,
    lanes: int,
    width: int,
    unroll: int,
    adjacent: bool,
) -> None:
    """`lanes` invocations share a row's chunk. They are neighbours if items are; otherwise rows are neighbours."""
    teams, me = k.group_size() // lanes, k.local_id()
    team, lane = (me // lanes, me % lanes) if adjacent else (me % teams, me // teams)
    block, split = divmod(k.group_id(), splits)
    row = (block * teams + team) * (reducer.count if isinstance(reducer, Abreast) else 1)
    total = k.var(reducer.identity())
    with k.when(row < rows):
        states = source.row(row, reducer, width)
        end = k.least(length, split * chunk + chunk)
        with k.loop(split * chunk + lane * width, end, lanes * width * unroll) as first:
            found = [reducer.combine_all(states(first))]
            for i in range(1, unroll):
                # Past the end, read the first again: with no branch, all the loads are in flight together.
                position = first + i * lanes * width
                state = reducer.combine_all(states(k.where(position < end, position, first)))
                found.append(k.where(position < end, state, reducer.identity()))
            total.value = reducer.combine(total.value, reducer.combine_all(found))
    result = k.group_reduce(total.value, reducer.combine, lanes, 1 if adjacent else teams)
    with k.when((row < rows) & (lane == 0)):
        for i, state in enumerate(reducer.apart(result) if isinstance(reducer, Abreast) else [result]):
            sink.put(row + i, split, state)


def _launch(
    plan: Plan,
    reducer: Reducer,
    source: _Source,
    sink: _Results,
    rows: int,
    length: int,
    width: int,
    adjacent: bool,
    cost: float,
) -> None:
    target, size = plan.target, plan.target.group_size()
    runs = ceil_div(length, width)
    each, abreast = (reducer.each, reducer.count) if isinstance(reducer, Abreast) else (reducer, 1)
    teams = rows // abreast
    # Few team sizes, so that few kernels are compiled.
    with k.preference():
        if adjacent:
            lanes = 1 if runs <= 8 else 32 if runs <= 512 and (rows >= 8 or runs <= 64) else size
        elif runs <= 32 or teams >= target.parallel * 1024:
            lanes = 1
        else:
            # A small job is bound by its longest chain of loads, so it takes more lanes for fewer rows.
            together = 8 if teams * runs <= _SMALL_JOB * target.parallel else 32
            lanes = size // k.preferred(min(together, power_of_two(max(teams, 4))))
        is_busy = target.emulated or len(reducer.state) > _MOST_STATES  # then unrolling the loop would gain nothing
        unroll = 1 if is_busy or runs < 4 * lanes else 4 if width == 1 else 2
    blocks = ceil_div(teams, size // lanes)
    steps = k.through(max, 1, ceil_div(runs, lanes * unroll))
    filling = k.through(min, ceil_div(8 * target.parallel, blocks), steps // _LEAST_STEPS)
    with k.preference():
        is_split = steps > _MOST_STEPS or filling > 1
    if is_split:
        steps = ceil_div(steps, k.through(max, ceil_div(steps, _MOST_STEPS), filling))
    k.note(steps <= _MOST_STEPS)
    chunk = steps * lanes * unroll * width
    splits = k.through(max, 1, ceil_div(length, chunk)) if is_split else 1
    between = _Partials([k.passed(plan.empty((rows, splits), k.holder(t))) for t in each.state if is_split], splits)
    plan.launch(
        reduction,
        blocks * splits,
        size,
        *(source, between if is_split else sink, rows, length, chunk, k.Divisor(splits)),
        cost=steps * unroll * width * abreast * cost,
        reducer=reducer,
        lanes=lanes,
        width=width,
        unroll=unroll,
        adjacent=adjacent or lanes == 1,
    )
    if is_split:
        _launch(plan, each, between, sink, rows, splits, 1, True, 4)


def _suits_abreast(target: k.Target, reducer: Reducer, view: View, axis: int, length: int) -> bool:
    """Whether a job is large, and its states leave room for several rows in an invocation and in shared memory."""
    with k.preference():
        is_large = length >= _LONG_COLUMN and view.numel >= _LONG_COLUMN * target.parallel * 32
    is_small = sum(type_.bits for type_ in reducer.state) <= 96
    return is_large and is_small and not target.emulated and view.has_width(_ABREAST, axis)


@task
def reduce(
    plan: Plan,
    reducer: Reducer,
    outputs: Sequence[View],
    inputs: Sequence[Any],
    axes: Sequence[int],
    prepare: Function | None = None,
    finish: Function | None = None,
    args: Sequence[object] = (),
    cost: float = 4,
) -> None:
    """outputs = finish(*state, *args), where the state combines prepare(*inputs) over some axes.

    The first input is a view, and gives the shape; other views are broadcast to it, and the rest are kernel
    arguments. Outputs, and views among `args`, have the shape of the axes that are kept, give or take axes of size 1.
    With no `finish`, the outputs take the state's first values. Positions count along `axes`, in row-major order.
    """
    shape = inputs[0].shape
    axes = sorted(axis % len(shape) for axis in axes) if shape else []
    kept = [axis for axis in inputs[0].order if axis not in axes]
    if k.i64 not in reducer.state[1:]:  # no position is kept, so any order will do
        axes = [axis for axis in inputs[0].order if axis in axes]
    rows, length = math.prod(shape[axis] for axis in kept), math.prod(shape[axis] for axis in axes)
    if not rows:
        return
    views = [x.expand(shape) for x in inputs if isinstance(x, View)]
    whole = [1 if axis in axes else size for axis, size in enumerate(shape)]
    per_row = [x.view(*whole) for x in (*outputs, *args) if isinstance(x, View)]
    outer, outer_strides = merged([shape[a] for a in kept], *([v.strides[a] for a in kept] for v in views + per_row))
    inner, inner_strides = merged([shape[a] for a in axes], *([v.strides[a] for a in axes] for v in views))

    first = views[0].restride(outer + inner, outer_strides[0] + inner_strides[0])
    with k.preference():
        is_long = length > 8
    width = first.width(-1, 8) if is_long and is_worth_vectors((rows, length)) else 1
    adjacent = rows == 1 or inner_strides[0][-1] <= outer_strides[0][-1] or not outer_strides[0][-1]
    axis, run = -1, width
    if not adjacent and _suits_abreast(plan.target, reducer, first, len(outer) - 1, length):
        reducer, axis, run = Abreast(reducer.type, reducer, _ABREAST), len(outer) - 1, _ABREAST
        width = k.widest(_ABREAST, inner[-1]) if len(reducer.state) > _MOST_STATES else 1  # in place of unrolling
    walked = []
    for view, across, along in zip(views, outer_strides, inner_strides):
        whole_run = Run.of(view.restride(outer + inner, across + along).movedim(axis, -1), run)
        step = whole_run.strides[-1]
        walked.append(_Input(across, (*along[:-1], known(along[-1])), whole_run._replace(strides=(step,))))
    read, written = (
        iter(walked),
        iter([Strided(k.passed(v), each) for v, each in zip(per_row, outer_strides[len(views) :])]),
    )
    source = _Views(
        [next(read) if isinstance(x, View) else x for x in inputs], divisors(outer), divisors(inner), prepare
    )
    results = [next(written) for _ in outputs]
    sink = _Results(
        results, divisors(outer), finish, [_PerRow(next(written)) if isinstance(x, View) else x for x in args]
    )
    _launch(plan, reducer, source, sink, rows, length, width, adjacent, cost + len(views))


@task
def fold(
    plan: Plan,
    reducer: Reducer,
    outputs: Sequence[View],
    length: int,
    function: Callable[..., Term],
    *args: object,
    finish: Function | None = None,
    finish_args: Sequence[object] = (),
    adjacent: bool = False,
    cost: float = 12,
    together: int = 0,
    order: Sequence[int] | None = None,
) -> None:
    """outputs[at] = finish(*state, *finish_args) over `function(at, position, *args)` for positions up to `length`.

    The function gives an item, and whether it counts. This is the way to write a loop of any length: windows, bags,
    distances. Say `adjacent` if neighbouring positions, not neighbouring outputs, read neighbouring memory.
    A short length given as a Const is unrolled, and its positions are then Python's integers.

    The last few axes may be computed `together`, to share loads. `at` then lacks them, and an item and the state have
    a value for each of their elements. The other axes are walked in `order`, by default that of the first output.
    """
    shape = outputs[0].shape
    if 0 in shape:
        return
    apart = len(shape) - together
    order = [axis for axis in order or outputs[0].order if axis < apart]
    sizes, rows = divisors([shape[axis] for axis in order]), math.prod(shape[:apart])

    def walked(view: View) -> Strided:
        return Strided.of(view.expand(shape).permute([*order, *range(apart, len(shape))]))

    extra = [_PerRow(walked(x)) if isinstance(x, View) else x for x in finish_args]
    sink = _Results([walked(view) for view in outputs], sizes, finish, extra, k.Static(shape[apart:]))
    source = _Computed(function, sizes, args, k.Static(order))
    if isinstance(length, k.Const) and 0 < length <= _MOST_UNROLLED:
        size = plan.target.group_size()
        plan.launch(
            short_fold, ceil_div(rows, size), size, source, sink, rows, length, cost=length * cost, reducer=reducer
        )
    else:
        _launch(plan, reducer, source, sink, rows, length, 1, adjacent, cost)


def short_fold(source: _Computed, sink: _Results, rows: Value, length: int, *, reducer: Reducer) -> None:
    row = k.global_id()
    with k.when(row < rows):
        states = source.row(row, reducer, 1)
        sink.put(row, 0, reducer.combine_all([states(position)[0] for position in range(length)]))
