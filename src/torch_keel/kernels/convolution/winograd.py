"""Winograd's F(4x4, 3x3): a 4 x 4 block of outputs for 36 multiplications a channel, in place of 144.

Images and weights are transformed into 36 planes, each plane is one matrix product, and the result is transformed back.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.convolution.window import Window, within
from torch_keel.kernels.gemm.matmul import matmul
from torch_keel.kernels.general.coordinates import Strided, ceil_div, dot, known, pieces
from torch_keel.kernels.general.elementwise import for_each
from torch_keel.kernels.general.functions import Action
from torch_keel.lang import Buffer, Size, Sizes, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, dense_strides

Table = tuple[tuple[float, ...], ...]

# With infinity, the points at which polynomials are evaluated. These round far better than the usual 0, 1, -1, 2, -2.
_POINTS = [Fraction(0), Fraction(1), Fraction(-1), Fraction(1, 2), Fraction(-2)]
_MOST_SCRATCH = 2**27  # elements in the planes; more images than fit go in turns


def _with_roots(roots: Sequence[Fraction]) -> tuple[float, ...]:
    terms = [Fraction(1)]
    for root in roots:
        terms = [low - root * same for low, same in zip([Fraction(0), *terms], [*terms, Fraction(0)])]
    return (*map(float, terms), 0.0)[:6]


def _powers(count: int, scaled: bool) -> Table:
    scales = [math.prod(p - q for q in _POINTS if q != p) if scaled else 1 for p in _POINTS]
    rows = [tuple(float(p**i / scale) for i in range(count)) for p, scale in zip(_POINTS, scales)]
    return (*rows, (0.0,) * (count - 1) + (1.0,))


_INPUT: Table = (*(_with_roots([q for q in _POINTS if q != p]) for p in _POINTS), _with_roots(_POINTS))
_WEIGHT, _OUTPUT = _powers(3, scaled=True), _powers(4, scaled=False)
_FLIPPED_WEIGHT = tuple(row[::-1] for row in _WEIGHT)


def _transformed(table: Table, block: Sequence[Values]) -> Sequence[Values]:
    """table . block . table transposed"""
    for _ in range(2):
        terms = [[[x if c == 1 else x * c for c, x in zip(row, line) if c] for line in block] for row in table]
        block = [[sum(each[1:], each[0]) for each in line] for line in terms]
    return block


class _Blocks(NamedTuple):
    """[a, b, row, column], cut into square blocks that start `step` apart."""

    buffer: Buffer
    strides: Sizes
    sizes: Sizes
    step: int
    padding: Sequence[int]
    vector: bool

    @classmethod
    def of(cls, view: View, step: int, padding: Sequence[int] = (0, 0)) -> _Blocks:
        strides = (*view.strides[:-1], known(view.strides[-1]))
        known_numbers = k.Const(step), tuple(map(k.Const, padding))
        return cls(k.passed(view), strides, view.shape[2:], *known_numbers, view.has_width(4))

    def runs(self, at: Values, size: int) -> Iterator[tuple[int, int, int, Size, Value]]:
        """Each access to a block: its row, its first column, its length, its offset, and whether it is inside."""
        top, left = (block * self.step - padding for block, padding in zip(at[2:], self.padding))
        for i in range(size):
            j = 0
            while j < size:
                length = 4 if self.vector and (j - self.padding[1]) % 4 == 0 and j + 4 <= size else 1
                inside = within(top + i, self.sizes[0]) & within(left + j, self.sizes[1])
                yield i, j, length, dot([*at[:2], top + i, left + j], self.strides), inside
                j += length


def _into_planes(walked: Values, order: Sequence[int], source: _Blocks, planes: Strided, table: Table) -> None:
    at = [walked[order.index(axis)] for axis in range(4)]
    block: list[list[Value]] = [[] for _ in table[0]]
    fetched = [
        (i, n, source.buffer.load_words(offset, n, inside)) for i, _, n, offset, inside in source.runs(at, len(block))
    ]
    for i, length, words in fetched:
        block[i] += k.decode(words, source.buffer.element, length)
    for i, row in enumerate(_transformed(table, block)):
        for j, value in enumerate(row):
            planes.put([6 * i + j, *at], value)


def _out_of_planes(
    walked: Values, order: Sequence[int], target: _Blocks, planes: Strided, table: Table, addend: Strided | None
) -> None:
    at = [walked[order.index(axis)] for axis in range(4)]
    block = _transformed(table, [[planes.get([6 * i + j, *at]) for j in range(6)] for i in range(6)])
    extra = addend.get(at[1:2]) if addend else None
    for i, j, length, offset, inside in target.runs(at, len(block)):
        with k.when(inside):
            target.buffer.store(offset, [x if extra is None else x + extra for x in block[i][j : j + length]])


def _planes(plan: Plan, like: View, blocks: Sequence[int]) -> View:
    """[plane, image, channel, *block], laid out so that neighbouring invocations touch neighbouring memory."""
    shape = (36, *like.shape[:2], *blocks)
    last = like.strides[1] < like.strides[3]
    return plan.empty(shape, k.float32, dense_strides(shape, (0, 1, 3, 4, 2) if last else (0, 2, 1, 3, 4)))


def _transform(plan: Plan, function: Action, blocks: _Blocks, planes: View, table: Table, *rest: object) -> View:
    one = planes.select(0, 0)
    arguments = (k.Static(tuple(one.order)), blocks, Strided.of(planes), k.Static(table), *rest)
    for_each(plan, function, one.permute(one.order).shape, *arguments, cost=400)
    return planes


def _as_matrices(planes: View) -> View:
    """[plane, channel, every block of every image]"""
    return planes.movedim(2, 1).view(36, planes.shape[2], planes.numel // (36 * planes.shape[2]))


def _turns(x: View, y: View) -> list[tuple[View, View]]:
    """The batch, cut so that each part's planes fit in the scratch."""
    images, each = x.shape[0], 36 * (x.shape[1] + y.shape[1]) * ceil_div(y.shape[2], 4) * ceil_div(y.shape[3], 4)
    step = ceil_div(images, ceil_div(images, max(1, _MOST_SCRATCH // each)))
    return [(x.narrow(0, i, n), y.narrow(0, i, n)) for i, n in pieces(images, step)]


def applies(x: View, window: Window) -> bool:
    plain = window.taps == (3, 3) and window.stride == (1, 1) and window.dilation in ((1, 1), (-1, -1))
    return plain and x.shape[1] == 1 and x.element is k.float32


def forward(plan: Plan, y: View, x: View, weight: View, bias: View | None, window: Window) -> None:
    y, x, weight = y.select(1, 0), x.select(1, 0), weight.select(0, 0)
    flipped = window.dilation[0] < 0
    padding, blocks = [p + 2 * flipped for p in window.padding], [ceil_div(size, 4) for size in y.shape[2:]]
    shape = (36, *weight.shape[:2], 1, 1)
    filters = plan.empty(shape, k.float32, dense_strides(shape, (0, 2, 1, 3, 4) if weight.order[0] else None))
    _transform(plan, _into_planes, _Blocks.of(weight, 3), filters, _FLIPPED_WEIGHT if flipped else _WEIGHT)
    turns = _turns(x, y)
    all_inputs, all_outputs = (_planes(plan, view, blocks) for view in turns[0])
    for source, target in turns:
        inputs, outputs = (planes.narrow(1, 0, source.shape[0]) for planes in (all_inputs, all_outputs))
        _transform(plan, _into_planes, _Blocks.of(source, 4, padding), inputs, _INPUT)
        matmul(plan, _as_matrices(outputs), filters.view(*shape[:3]), _as_matrices(inputs))
        addend = bias and Strided.of(bias.view(y.shape[1]))
        _transform(plan, _out_of_planes, _Blocks.of(target, 4), outputs, tuple(zip(*_OUTPUT)), addend)


def weight_gradient(plan: Plan, weight: View, y: View, x: View, window: Window) -> None:
    y, x, weight = y.select(1, 0), x.select(1, 0), weight.select(0, 0)
    blocks, turns = [ceil_div(size, 4) for size in y.shape[2:]], _turns(x, y)
    filters = plan.empty((36, *weight.shape[:2], 1, 1), k.float32)
    total = filters.view(*filters.shape[:3])
    all_inputs, all_outputs = (_planes(plan, view, blocks) for view in turns[0])
    for turn, (source, target) in enumerate(turns):
        inputs, outputs = (planes.narrow(1, 0, source.shape[0]) for planes in (all_inputs, all_outputs))
        _transform(plan, _into_planes, _Blocks.of(source, 4, window.padding), inputs, _INPUT)
        _transform(plan, _into_planes, _Blocks.of(target, 4), outputs, _OUTPUT)
        matmul(plan, total, _as_matrices(outputs), _as_matrices(inputs).transpose(), addend=total if turn else None)
    _transform(plan, _out_of_planes, _Blocks.of(weight, 3), filters, tuple(zip(*_WEIGHT)), None)
