"""Reductions over segments of an axis, whose bounds come from data.

An invocation takes one column of one segment. So that a long segment costs it few steps, whole blocks of items are
combined beforehand, then blocks of blocks; only those that lie inside one segment, so each item is read once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import for_each, generate
from torch_keel.kernels.general.functions import Action, Function, Results, Term
from torch_keel.kernels.general.reducers import Reducer
from torch_keel.kernels.reducing.search import bisect
from torch_keel.lang import Size, State, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


class Walk(NamedTuple):
    """How items are gone through: how many make a block, and how many an invocation reads before it combines them."""

    block: int = 256
    together: int = 1


class Segments(NamedTuple):
    """For each row, a `total` of segments over `length` items. Segment i ends at offset i + 1."""

    offsets: Strided
    total: Size
    length: Size

    @classmethod
    def of(cls, offsets: View, length: int) -> Segments:
        return cls(Strided.of(offsets), offsets.shape[1] - 1, length)

    def offset(self, row: Size, number: Size) -> Value:
        given = k.cast(self.offsets.get([row, number]), k.i64)
        return k.cast(k.least(k.greatest(given, 0), self.length), k.index_type())

    def find(self, row: Size, position: Value) -> tuple[Value, Value]:
        """The segment of an item, and whether it has one."""
        number = bisect(self.total + 1, lambda i: self.offset(row, i) <= position) - 1
        return number, (number >= 0) & (number < self.total)


class _Source(NamedTuple):
    """Gives the state of an item at level 0, and of a whole block at each level above."""

    reducer: Reducer
    read: Callable[..., Term]
    args: Sequence[object]
    levels: Sequence[Sequence[Strided]]  # the states of blocks, of blocks of blocks, and so on
    walk: Walk

    def state(self, level: int, at: Values) -> State:
        if level:
            return tuple(view.get(at) for view in self.levels[level - 1])
        item, counts = self.read(at, *self.args)
        return tuple(k.where(counts, self.reducer.start(item, at[1]), self.reducer.identity()))

    def combine(
        self, total: k.Var[State], level: int, at: Values, count: Size, position: Callable[[Value], Value]
    ) -> None:
        """Adds the states at `position(i)`, for i up to `count`, in the row and column of `at`."""
        reducer, together = self.reducer, 1 if level else self.walk.together
        with k.loop(0, count, together) as i:
            steps = [i, *(k.least(i + step, count - 1) for step in range(1, together))]
            states = [self.state(level, [at[0], position(step), at[2]]) for step in steps]
            for step, state in enumerate(states):
                counted = k.where(i + step < count, state, reducer.identity()) if step else state
                total.value = reducer.combine(total.value, tuple(counted))


def _combine_block(at: Values, out: Sequence[Strided], source: _Source, segments: Segments) -> None:
    (row, block, _), level, length = at, len(source.levels), source.walk.block
    size = length ** (level + 1)
    number, found = segments.find(row, block * size)
    with k.when(found & (segments.offset(row, k.least(number + 1, segments.total)) >= (block + 1) * size)):
        total = k.var(source.reducer.identity())
        source.combine(total, level, at, length, lambda i: block * length + i)
        for view, value in zip(out, total.value):
            view.put(at, value)


def _combine_segment(at: Values, source: _Source, segments: Segments, finish: Function) -> Results:
    row, number, _ = at
    start, block = segments.offset(row, number), source.walk.block
    end = k.greatest(start, segments.offset(row, number + 1))
    total = k.var(source.reducer.identity())
    for level in range(len(source.levels) + 1):
        # What lies before the first whole block and after the last. The top level has no whole block.
        first = k.least(end, (start + block - 1) // block * block)
        last = k.greatest(first, end // block * block)

        def position(i: Value, start: Value = start, first: Value = first, last: Value = last) -> Value:
            return start + k.where(start + i < first, i, i + (last - first))

        source.combine(total, level, at, end - start - (last - first), position)
        start, end = first // block, last // block
    return finish(at, total.value, *source.args)


def _with_blocks(plan: Plan, source: _Source, shape: Sequence[int], segments: Segments) -> tuple[_Source, float]:
    """Also gives the cost of a segment."""
    (rows, _, columns), length, block = shape, k.as_int(segments.length), source.walk.block
    source, blocks = source._replace(walk=Walk(*map(k.Const, source.walk))), length
    while blocks := blocks // block:
        shape = rows, blocks, columns
        level = [Strided.of(plan.empty(shape, k.holder(type_))) for type_ in source.reducer.state]
        for_each(plan, _combine_block, shape, level, source, segments, cost=16 * block, varies=True)
        source = source._replace(levels=(*source.levels, level))
    # Segments share the items, so where one is far longer than the mean, others are short.
    return source, 16 * min(2 * block * (len(source.levels) + 1), 4 * length // max(k.as_int(segments.total), 1) + 8)


def reduce_segments(
    plan: Plan,
    reducer: Reducer,
    outputs: Sequence[View],
    segments: Segments,
    read: Callable[..., Term],
    finish: Function,
    *args: object,
) -> None:
    """outputs[at] = finish(at, state, *args), where `at` is [row, segment, column].

    `read([row, position, column], *args)` gives an item, and whether it counts.
    """
    source, cost = _with_blocks(plan, _Source(reducer, read, args, (), Walk()), outputs[0].shape, segments)
    generate(plan, _combine_segment, outputs, source, segments, finish, cost=cost, varies=True)


def visit_segments(
    plan: Plan,
    reducer: Reducer,
    shape: Sequence[int],
    segments: Segments,
    read: Callable[..., Term],
    finish: Action,
    *args: object,
    walk: Walk,
) -> None:
    """`reduce_segments` for a `finish` that does its own stores."""
    source, cost = _with_blocks(plan, _Source(reducer, read, args, (), walk), shape, segments)
    for_each(plan, _combine_segment, shape, source, segments, finish, cost=cost, varies=True)  # type: ignore[arg-type]


def _check_offset(at: Values, offsets: Strided, length: Value, last: Value, from_zero: bool) -> Value:
    row, number = at
    given = k.cast(offsets.get([row, k.least(number, last)]), k.i64)
    before = k.cast(offsets.get([row, k.greatest(number - 1, 0)]), k.i64)
    offset = k.where(number > last, length, given)
    with k.when((offset < before) | (offset < 0) | (offset > length) | ((number == 0) & (offset != 0) & from_zero)):
        message = "offsets must rise from 0 to at most the number of items, {}, but offset {} is {}"
        k.fault(RuntimeError, message, length, number, offset)
    return offset


def checked_offsets(plan: Plan, offsets: View, count: int, length: int, from_zero: bool) -> Segments:
    """`offsets` is [row, number]. If it lacks the end of the last segment, that is the end of the axis."""
    out = plan.empty((offsets.shape[0], count + 1), k.int64)
    generate(plan, _check_offset, [out], Strided.of(offsets), length, offsets.shape[1] - 1, from_zero)
    return Segments.of(out, length)
