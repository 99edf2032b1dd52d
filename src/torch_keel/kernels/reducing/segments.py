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
from torch_keel.kernels.general.functions import Function, Results, Term
from torch_keel.kernels.general.reducers import Reducer
from torch_keel.kernels.reducing.search import bisect
from torch_keel.lang import Size, State, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_BLOCK = 256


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

    def state(self, level: int, at: Values) -> State:
        if level:
            return tuple(view.get(at) for view in self.levels[level - 1])
        item, counts = self.read(at, *self.args)
        return tuple(k.where(counts, self.reducer.start(item, at[1]), self.reducer.identity()))


def _combine_block(at: Values, out: Sequence[Strided], source: _Source, segments: Segments) -> None:
    (row, block, column), level = at, len(source.levels)
    size = _BLOCK ** (level + 1)
    number, found = segments.find(row, block * size)
    with k.when(found & (segments.offset(row, k.least(number + 1, segments.total)) >= (block + 1) * size)):
        total = k.var(source.reducer.identity())
        with k.loop(_BLOCK) as i:
            total.value = source.reducer.combine(total.value, source.state(level, [row, block * _BLOCK + i, column]))
        for view, value in zip(out, total.value):
            view.put(at, value)


def _combine_segment(at: Values, source: _Source, segments: Segments, finish: Function) -> Results:
    row, number, column = at
    start = segments.offset(row, number)
    end = k.greatest(start, segments.offset(row, number + 1))
    total = k.var(source.reducer.identity())
    for level in range(len(source.levels) + 1):
        # What lies before the first whole block and after the last. The top level has no whole block.
        first = k.least(end, (start + _BLOCK - 1) // _BLOCK * _BLOCK)
        last = k.greatest(first, end // _BLOCK * _BLOCK)
        with k.loop(start, end - (last - first)) as i:
            state = source.state(level, [row, k.where(i < first, i, i + (last - first)), column])
            total.value = source.reducer.combine(total.value, state)
        start, end = first // _BLOCK, last // _BLOCK
    return finish(at, total.value, *source.args)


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
    (rows, _, columns), length = outputs[0].shape, k.as_int(segments.length)
    source, blocks = _Source(reducer, read, args, ()), length
    while blocks := blocks // _BLOCK:
        shape = rows, blocks, columns
        level = [Strided.of(plan.empty(shape, k.holder(type_))) for type_ in reducer.state]
        for_each(plan, _combine_block, shape, level, source, segments, cost=16 * _BLOCK, varies=True)
        source = source._replace(levels=(*source.levels, level))
    # Segments share the items, so where one is far longer than the mean, others are short.
    steps = min(2 * _BLOCK * (len(source.levels) + 1), 4 * length // max(k.as_int(segments.total), 1) + 8)
    generate(plan, _combine_segment, outputs, source, segments, finish, cost=16 * steps, varies=True)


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
