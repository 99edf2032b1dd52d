"""Batches of matrices as a kernel's arguments, and the views and small launches that every factorisation needs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.gemm.matmul import matmul
from torch_keel.kernels.general.coordinates import Divisors, divisors, dot, unravel
from torch_keel.kernels.general.elementwise import copy, elementwise, for_each, generate
from torch_keel.lang import Buffer, Number, Size, Sizes, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import Shape, View, dense_strides, merged

PANEL = 32  # columns in a step of a blocked algorithm
_THIN = 4  # columns
_WIDE_PANEL = 256  # deep enough for an update not to wait for memory
WIDE_FROM = 2048  # columns; fewer stay in a cache


Cell = tuple[Size, Size]  # a row and a column


@dataclass
class Matrix:
    """One matrix of a batch, in a kernel."""

    buffer: Buffer
    start: Size
    row: Size
    column: Size

    def __getitem__(self, at: Cell) -> Value:
        return self.buffer[self.start + at[0] * self.row + at[1] * self.column]

    def __setitem__(self, at: Cell, value: Number) -> None:
        self.buffer[self.start + at[0] * self.row + at[1] * self.column] = value


class Matrices(NamedTuple):
    """A view whose last two axes are a matrix. The others, broadcast or not, are numbered as one."""

    buffer: Buffer
    sizes: Divisors
    batch: Sizes
    row: Size
    column: Size
    by_column: bool = True  # the order in which to walk it
    packed: bool = False  # that walk, over the whole batch, has no gaps
    width: int = k.Const(1)  # elements that one access may take: of that walk if it is packed, else of a row

    @classmethod
    def of(cls, view: View) -> Matrices:
        sizes, (batch,) = merged(view.shape[:-2], view.strides[:-2])
        return cls(k.passed(view), divisors(sizes), batch, view.strides[-2], view.strides[-1])

    def at(self, index: Value) -> Matrix:
        return Matrix(self.buffer, dot(unravel(index, self.sizes), self.batch), self.row, self.column)


def count_of(view: View) -> int:
    return math.prod(view.shape[:-2])


def block(view: View, rows: tuple[int, int], columns: tuple[int, int]) -> View:
    """Each range is a start and a stop."""
    return view.narrow(-2, rows[0], rows[1] - rows[0]).narrow(-1, columns[0], columns[1] - columns[0])


def diagonal(view: View) -> View:
    *batch, row, column = view.strides
    return view.restride((*view.shape[:-2], min(view.shape[-2:])), (*batch, row + column))


def panels(length: int, halve: bool = False, wide: bool = True) -> list[tuple[int, int]]:
    """Ranges that cover a length. With `halve`, one that would be a single panel becomes two."""
    step = _WIDE_PANEL if wide and length > WIDE_FROM else PANEL
    if halve and length <= PANEL:
        step = -(-length // 2)
    return [(start, min(start + step, length)) for start in range(0, length, step)]


def column_major(plan: Plan, shape: Shape, element: k.Element) -> View:
    """New matrices in LAPACK's layout, which PyTorch gives its results."""
    last = len(shape) - 1
    return plan.empty(shape, element, dense_strides(shape, [*range(last - 1), last, last - 1]))


def stored(plan: Plan, view: View) -> View:
    """The view, or a copy if a matrix's elements share memory, as an expanded one's do.

    A solve has launches for every panel. With the copy, a matrix too large to exist is refused before they are made.
    """
    one = view.restride(view.shape[-2:], view.strides[-2:])
    is_stored = one.span >= one.numel * view.element.size
    return view if is_stored else copy(plan, column_major(plan, view.shape, view.element), view)


def conjugated(plan: Plan, view: View) -> View:
    if not view.element.type.is_complex:
        return view
    result = column_major(plan, view.shape, view.element)
    elementwise(plan, k.conj, [result], [view])
    return result


def _subtract_row_product(at: Values, target: Matrices, left: Matrices, right: Matrices, depth: Value) -> None:
    (c, a, b), (j, i) = (each.at(at[0]) for each in (target, left, right)), at[1:]
    terms = [k.where(p < depth, a[i, k.least(p, depth - 1)] * b[k.least(p, depth - 1), j], 0.0) for p in range(PANEL)]
    c[i, j] -= sum(terms[1:], terms[0])


def subtract_product(plan: Plan, target: View, a: View, b: View) -> None:
    """All three have one batch shape."""
    (m, n), depth = target.shape[-2:], a.shape[-1]
    if n <= _THIN and 0 < depth <= PANEL:  # a solve makes many of these: each is one launch, with no scratch
        args = map(Matrices.of, (target, a, b))
        for_each(plan, _subtract_row_product, (count_of(target), n, m), *args, depth, cost=3 * PANEL)
    elif target.numel:
        matmul(plan, target, a, b, alpha=-1, addend=target)


def _identity(at: Values) -> Value:
    return k.where(at[-2] == at[-1], 1.0, 0.0)


def identity(plan: Plan, target: View) -> View:
    generate(plan, _identity, [target])
    return target


def _triangle(at: Values, source: Matrices, upper: Value, unit: Value) -> Value:
    i, j = at[1:]
    x = k.where(k.where(upper, i <= j, i >= j), source.at(at[0])[i, j], 0.0)
    return k.where(unit & (i == j), 1.0, x)


def triangle(plan: Plan, target: View, source: View, upper: bool, unit: bool = False) -> View:
    """Copies a triangle of the source's leading block, and zeroes the rest. The two may be the same view."""
    flat = target.view(count_of(target), *target.shape[-2:])
    generate(plan, _triangle, [flat], Matrices.of(source), flag(upper), flag(unit))
    return target


def flag(value: bool) -> k.Scalar:
    """A choice that is made at launch, and so costs no kernel of its own."""
    return k.Scalar(value, k.boolean)
