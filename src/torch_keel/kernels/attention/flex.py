"""What flex attention adds: a program's own functions of each score, and blocks of scores that are skipped."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided, ceil_div, dot
from torch_keel.kernels.general.elementwise import fill, for_each
from torch_keel.kernels.general.reducers import Sum
from torch_keel.kernels.general.scan import scan_with
from torch_keel.lang import Buffer, Number, Size, Sizes, State, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

SKIPPED, PARTIAL, FULL = range(3)  # a block's state. The mask is asked about the scores of partial blocks alone


class Captured(NamedTuple):
    """A tensor that a modifier reads."""

    buffer: Buffer
    strides: Sizes
    shape: Sizes


class Reader:
    """Reads captured tensors for a tile of scores: each place once, with no branch, and bad indices reported last."""

    def __init__(self, captured: Sequence[Captured]) -> None:
        self._captured = captured
        self._found: dict[tuple[int, ...], tuple[Value, Values]] = {}
        self._bad: list[Value] = []

    def read(self, number: int, indices: Values) -> Value:
        key, (buffer, strides, shape) = (number, *map(id, indices)), self._captured[number]
        if key not in self._found:
            wrapped = [k.where(i < 0, i + size, i) for i, size in zip(indices, shape)]
            inside = [(i >= 0) & (i < size) for i, size in zip(wrapped, shape)]
            self._bad += [~each for each in inside]
            safe = [k.cast(k.where(good, i, 0), k.index_type()) for i, good in zip(wrapped, inside)]
            self._found[key] = buffer[dot(safe, strides)], indices
        return self._found[key][0]

    def report(self) -> None:
        if self._bad:
            with k.when(functools.reduce(operator.or_, self._bad)):
                k.fault(IndexError, "score_mod or mask_mod has an index that is out of bounds for a captured tensor")


@dataclass(frozen=True)
class Modifier:
    """A function of numbers, as steps. A step is a function, or the number of a captured tensor to read.

    Its arguments, and the result, are places in a list of the inputs followed by what each step gave.
    """

    steps: tuple[tuple[Callable[..., Value] | int, tuple[int, ...]], ...]
    result: int

    def __call__(self, reader: Reader, *inputs: Value) -> Value:
        values = list(inputs)
        for step, places in self.steps:
            args = [values[place] for place in places]
            values.append(reader.read(step, args) if isinstance(step, int) else step(*args))
        return values[self.result]


class Flex(NamedTuple):
    """A position is an image, a head, a query and a key."""

    score: Modifier  # of a score and its position
    slope: Modifier | None  # of those and the gradient of its result: the gradient of the score
    mask: Modifier  # of a position
    captured: Sequence[View]
    states: View | None  # [image, head, block of queries, block of keys]. With none, every block is partial
    block: tuple[int, int]


class Modifiers(NamedTuple):
    """A Flex as a kernel's argument."""

    score: Modifier
    slope: Modifier | None
    mask: Modifier
    captured: Sequence[Captured]
    states: Strided | None
    block: tuple[int, int]

    @classmethod
    def of(cls, flex: Flex) -> Modifiers:
        captured = [Captured(k.passed(view), view.strides, view.shape) for view in flex.captured]
        states, (height, width) = Strided.of(flex.states) if flex.states else None, flex.block
        return cls(flex.score, flex.slope, flex.mask, captured, states, (k.Const(height), k.Const(width)))

    def modified(self, reader: Reader, position: Values, score: Value) -> Value:
        return self.score(reader, score, *position)

    def masked(self, reader: Reader, position: Values, score: Value) -> Value:
        counts = self.mask(reader, *position)
        if self.states:  # a tile may cover blocks in different states
            image, head, query, key = position
            state = self.states.get([image, head, query // self.block[0], key // self.block[1]])
            counts = (state == FULL) | ((state == PARTIAL) & counts)
        return k.where(counts, score, -math.inf)


def _mark(at: Values, states: Strided, counts: Strided, indices: Strided, size: Value, state: int) -> None:
    with k.when(at[3] < counts.get(at[:3])):
        index = indices.get(at)
        with k.when((index >= 0) & (index < size)):
            states.put([*at[:3], k.cast(index, k.index_type())], state)
        with k.otherwise():
            k.fault(IndexError, "the block mask names block {}, but the keys have {}", index, size)


def block_states(plan: Plan, shape: Sequence[int], lists: Sequence[View | None]) -> View:
    """From a BlockMask's counts and indices of partial blocks, and those of full ones if it has them."""
    states = fill(plan, plan.empty(shape, k.int32), SKIPPED)
    for (counts, indices), state in ((lists[:2], PARTIAL), (lists[2:], FULL)):
        if counts and indices:
            given = states, counts.expand(shape[:3]), indices.expand((*shape[:3], indices.shape[3]))
            for_each(plan, _mark, given[2].shape, *map(Strided.of, given), shape[3], k.Const(state))
    return states


class _Tiling(NamedTuple):
    """How a launch's tiles lie over the blocks. A row of queries is a position and then a head of its group."""

    states: Strided
    block: tuple[int, int]
    tile: tuple[int, int]  # rows of queries, and keys
    owns_keys: bool
    group: Size
    heads: Size  # of a group, that have states of their own
    queries: Size
    keys: Size

    def state(self, at: Values, streamed: Value) -> Number:
        """The state of a whole tile: partial, unless all its blocks agree."""
        image, head, owned = at
        row, key = (i * size for i, size in zip((streamed, owned) if self.owns_keys else (owned, streamed), self.tile))
        last_row, last_key = k.least(row + self.tile[0], self.queries) - 1, k.least(key + self.tile[1], self.keys) - 1
        rows = self.group * self.block[0]
        low, high = k.var(FULL, k.i32), k.var(SKIPPED, k.i32)
        with k.loop(self.heads) as member, k.loop(row // rows, last_row // rows + 1) as i:
            with k.loop(key // self.block[1], last_key // self.block[1] + 1) as j:
                state = self.states.get([image, head * self.group + member, i, j])
                low.value, high.value = k.least(low.value, state), k.greatest(high.value, state)
        return k.where(low.value == high.value, low.value, PARTIAL)


def _is_visited(at: Values, streamed: Value, tiling: _Tiling, visits: Strided) -> Value:
    return k.cast(tiling.state(at, streamed) != SKIPPED, k.i32)


def _note_visit(at: Values, streamed: Value, so_far: State, tiling: _Tiling, visits: Strided) -> None:
    state = tiling.state(at, streamed)
    with k.when(state != SKIPPED):
        visits.put([*at, so_far[0]], 2 * streamed + k.cast(state == PARTIAL, k.i32))
    with k.when((streamed + 1) * tiling.tile[not tiling.owns_keys] >= (tiling.keys, tiling.queries)[tiling.owns_keys]):
        visits.put([*at, 0], so_far[0])


def visits(plan: Plan, flex: Flex, scores: Sequence[int], rows: int, columns: int, owns_keys: bool) -> Strided | None:
    """For each image, key head and tile of owned rows, a list of the streamed tiles that are not skipped.

    It begins with their count. Each is then twice the tile's number, plus one if the tile needs the mask.
    """
    if flex.states is None:
        return None
    images, heads, group, length, keys = scores
    by_image, by_head = flex.states.strides[:2]
    owned, streamed = (keys, group * length) if owns_keys else (group * length, keys)
    shape = images if by_image else 1, heads if by_head else 1, ceil_div(owned, rows), ceil_div(streamed, columns)
    lists = plan.empty((*shape[:3], shape[3] + 1), k.int32)
    height, width = (columns, rows) if owns_keys else (rows, columns)
    sizes = (k.Const(flex.block[0]), k.Const(flex.block[1])), (k.Const(height), k.Const(width))
    tiling = _Tiling(Strided.of(flex.states), *sizes, owns_keys, group, group if by_head else 1, group * length, keys)
    cost = 48 + 16 * (group if by_head else 1) * (height // flex.block[0] + 2) * (width // flex.block[1] + 2)
    scan_with(plan, Sum(k.i32), shape, _is_visited, _note_visit, tiling, Strided.of(lists), cost=cost)
    return Strided.of(lists.expand((images, heads, *lists.shape[2:])))
