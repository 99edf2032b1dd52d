"""Packed weights as a product's right operand. They are decoded on their way into a tile, or into a register."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.gemm.formats import Format
from torch_keel.kernels.gemm.operands import Fetcher, Loader, Matrix, Operand, Result
from torch_keel.kernels.general.coordinates import Run, ceil_div, power_of_two
from torch_keel.lang import Condition, QuickDivisor, Size, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_MOST_TOKENS = 4  # rows of the left operand that an invocation takes together
FEW_TOKENS = 8  # with more, the weights are worth a tile in shared memory
# 32 neighbouring invocations take four runs each from eight rows. That reads whole lines of every format's memory.
_RUNS_TOGETHER, _ROWS_TOGETHER = 4, 8
_LEAST_TILED_RUN = 8


class Packed(NamedTuple):
    """A format as a right operand, whose outer axis is its rows."""

    format: Format
    along_depth: bool = True

    @property
    def width(self) -> int:
        return self.format.width

    def at_outer(self, batch: Value, outer: Value) -> Value:
        return outer


class _Decoder(Fetcher):
    """Gives the weights as the left operand's elements."""

    def __init__(self, weights: Packed, element: k.Element, first: Value, count: Size, tile: tuple[int, int]) -> None:
        super().__init__(weights, first, first, count, tile, min(max(weights.width, _LEAST_TILED_RUN), tile[1]))
        self._format, self._element = weights.format.opened(), element

    def _load(self, outer: Value, at: Value, end: Value | None) -> list[Value]:
        """Past the end it takes the last run again, since the left operand is zero there."""
        return self._format.fetch(outer, at if end is None else k.least(at, end - self._width), self._width)

    def values(self, fetched: Values) -> list[Value]:
        each = len(fetched) // len(self._steps)
        runs = [self._format.decode(fetched[i : i + each], self._width) for i in range(0, len(fetched), each)]
        return [k.cast(x, self._element.type) for run in runs for x in run.weights]

    def pairs(self, fetched: Values) -> list[Value]:
        return k.encode(self.values(fetched), self._element)


Right = Operand | Packed


def fetcher_of(
    x: Right, element: k.Element, batch: Value, first: Value, count: Size, tile: tuple[int, int], run: int
) -> Fetcher:
    if isinstance(x, Packed):
        return _Decoder(x, element, first, count, tile)
    return Loader(x, batch, first, count, tile, run)


class Share(NamedTuple):
    """How the product for a few tokens is cut up."""

    size: int  # of a workgroup
    tokens: int
    rows: int  # of the weights, for each invocation
    unroll: int  # runs of each row that are on their way at once


def _dot(left: Values, weights: Format, fetched: Values) -> Value:
    levels, scale, zero = weights.decode(fetched, len(left))
    chains = [k.const(0, left[0].type)] * min(2, len(left))  # two, so that neither waits for its last sum
    for i, (x, level) in enumerate(zip(left, levels)):
        chains[i % 2] = k.fma(x, k.cast(level, x.type), chains[i % 2])
    total = sum(chains[1:], chains[0])
    total = total if scale is None else total * scale
    return total if zero is None else k.fma(zero, sum(left[1:], left[0]), total)


def product_for_few(
    left: Matrix, weights: Format, result: Result, tokens: Value, rows: Value, depth: Value, turns: QuickDivisor,
    *, share: Share,
) -> None:  # fmt: skip
    """Bound by reading the weights. A workgroup has a few of their rows, and its lanes take turns along each."""
    weights, me, zero = weights.opened(), k.local_id(), k.const(0, k.index_type())
    run, lanes = weights.width, share.size // _ROWS_TOGETHER
    block, turn = divmod(k.group_id(), turns)
    first_token, first_row = turn * share.tokens, block * (share.rows * _ROWS_TOGETHER)
    seat = me // _RUNS_TOGETHER % _ROWS_TOGETHER
    lane = me % _RUNS_TOGETHER + me // (_RUNS_TOGETHER * _ROWS_TOGETHER) * _RUNS_TOGETHER
    # Past an end, the last token, row or run is read again, so that no load is behind a branch.
    my_rows = [k.least(first_row + i * _ROWS_TOGETHER + seat, rows - 1) for i in range(share.rows)]
    starts = [left.at_outer(zero, k.least(first_token + i, tokens - 1)) for i in range(share.tokens)]

    def read(start: Size, at: Value) -> list[Value]:
        width = min(run, left.width)
        return [x for i in range(0, run, width) for x in left.buffer.load(start + left.at_depth(at + i), width)]

    sums = k.var([0] * (share.tokens * share.rows), left.buffer.type)
    with k.loop(lane * run, depth, lanes * run * share.unroll) as first:
        counts: list[Condition] = [True, *(first + i * lanes * run < depth for i in range(1, share.unroll))]
        places = [k.where(inside, first + i * lanes * run, first) for i, inside in enumerate(counts)]
        fetched = [[weights.fetch(row, at, run) for row in my_rows] for at in places]
        for at, inside, runs in zip(places, counts, fetched):
            terms = [_dot(x, weights, each) for x in [read(start, at) for start in starts] for each in runs]
            sums.value = [total + k.where(inside, term, 0) for total, term in zip(sums.value, terms)]

    # Neighbours add up by shuffles. Then each result has an invocation, which adds the rest and finishes it.
    joined = min(_RUNS_TOGETHER, k.subgroup_size())
    partial, parts = k.group_reduce(sums.value, lambda a, b: map(operator.add, a, b), joined), lanes // joined
    results = len(partial) * _ROWS_TOGETHER
    held = k.shared(left.buffer.type, parts * results)
    with k.when(me % joined == 0):
        for i, value in enumerate(partial):
            held[lane // joined * results + i * _ROWS_TOGETHER + seat] = value
    k.barrier()
    with k.when(me < results):
        found, (token, row) = [held[i * results + me] for i in range(parts)], divmod(me, share.rows * _ROWS_TOGETHER)
        result.put(zero, first_token + token, first_row + row, [sum(found[1:], found[0])], tokens, rows)


def suits_few(weights: Packed, sizes: Sequence[int]) -> bool:
    _, tokens, _, depth = sizes
    return tokens <= FEW_TOKENS and depth <= k.PASS_STEPS * weights.width * _RUNS_TOGETHER


def _share(target: k.Target, run: int, tokens: int, rows: int, depth: int) -> Share:
    with k.preference():
        tokens, runs = k.preferred(min(_MOST_TOKENS, power_of_two(tokens))), ceil_div(depth, run)
        if target.emulated:
            return Share(target.group_size(64), tokens, 1, 1)
        # An invocation's rows share its loads of the left operand, but every core must have work first.
        each_core = rows // (_ROWS_TOGETHER * target.parallel)
        own = 4 if each_core >= 32 and tokens <= 2 else 2 if each_core >= 2 else 1
        size = target.group_size(64 if runs < 32 else 256 if runs < 128 or each_core >= 8 or tokens > 2 else 512)
        return Share(size, tokens, own, 2 if own * tokens == 1 and runs * _ROWS_TOGETHER >= 2 * size else 1)


def launch_for_few(plan: Plan, left: Matrix, weights: Packed, result: Result, sizes: Sequence[int]) -> None:
    _, tokens, rows, depth = sizes
    share = _share(plan.target, weights.width, tokens, rows, depth)
    turns = ceil_div(tokens, share.tokens)
    groups = ceil_div(rows, share.rows * _ROWS_TOGETHER) * turns
    cost = (ceil_div(depth * _ROWS_TOGETHER, share.size) + weights.width) * share.rows * (share.tokens + 3)
    arguments = left, weights.format, result, tokens, rows, depth, k.Divisor(turns)
    plan.launch(
        product_for_few, groups, share.size, *arguments, cost=cost, flops=2 * tokens * rows * depth, share=share
    )


def expansion(out: Run, weights: Format, top: Value, count: Value, columns: QuickDivisor, *, width: int) -> None:
    weights, first = weights.opened(), k.global_id() * width
    with k.when(first < count):
        row, column = divmod(first, columns)
        out.store([row, column], weights.decode(weights.fetch(top + row, column, width), width).weights)


def expand(plan: Plan, out: View, weights: Format, top: int = 0) -> None:
    """Writes out the rows of the weights from `top` on."""
    width, size = min(weights.width, 8), plan.target.group_size()
    arguments = Run.of(out, width), weights, top, out.numel, k.Divisor(out.shape[1])
    plan.launch(expansion, ceil_div(out.numel, size * width), size, *arguments, cost=8 * width, width=width)
    plan.overwrote(out)
