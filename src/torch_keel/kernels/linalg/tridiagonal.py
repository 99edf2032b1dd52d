"""Reduces Hermitian matrices to real tridiagonal form by reflections. Views here have exactly one batch axis.

Reflection j changes the rest of a matrix A into A - v w^H - w v^H, where w comes from the product p = A v. Each needs
all of the one before, so each is a launch. That launch makes one pass over A: it applies reflection j - 1, and takes
the product for reflection j. Every workgroup works out the two reflections for itself, so none waits for another.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided, ceil_div
from torch_keel.kernels.general.elementwise import fill
from torch_keel.kernels.linalg.householder import divided, reflector
from torch_keel.kernels.linalg.numbers import epsilon, squared
from torch_keel.kernels.linalg.team import steps
from torch_keel.lang import QuickDivisor, Size, Value
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_BYTES_A_COLUMN = 32  # of a workgroup's rows
_LONG_ROW = 512


class Tridiagonal(NamedTuple):
    """`beside[j]` joins rows j and j + 1. Reflection j has `taus[j]`, and its vector below that place in the matrix."""

    diagonal: View
    beside: View
    taus: View


class _Pending:
    """The reflection that is yet to be applied. `pair` has its v in row 0, and its p in row 1."""

    def __init__(self, a: Strided, pair: Strided, tau: Value, batch: Value, start: Value, n: Value) -> None:
        self._a, self._pair, self._tau, self._batch = a, pair, tau, batch
        partial = k.var(0.0, tau.type.real)
        for i in steps(start + k.local_id(), n, k.group_size()):
            partial.value += (k.conj(pair.get((batch, 1, i))) * pair.get((batch, 0, i))).real
        self._share = -0.5 * squared(tau) * k.group_sum(partial.value)

    def at(self, i: Size) -> tuple[Value, Value]:
        """Element i of v and of w."""
        v, p = (self._pair.get((self._batch, row, i)) for row in range(2))
        return v, self._tau * p + v * self._share

    def applied(self, i: Size, j: Size, left: tuple[Value, Value], right: tuple[Value, Value]) -> Value:
        """The matrix's new element, from `at(i)` and `at(j)`."""
        with k.exact():  # so that the two triangles round alike
            return self._a.get((self._batch, i, j)) - (left[0] * k.conj(right[1]) + left[1] * k.conj(right[0]))


def reflect_and_multiply(
    a: Strided, before: Strided, after: Strided, diagonal: Strided, beside: Strided, taus: Strided,
    j: Value, n: Value, parts: QuickDivisor, *, height: int,
) -> None:  # fmt: skip
    """A workgroup has `height` of the rows below row j. Column j is read as row j, which nobody writes."""
    batch, part = divmod(k.group_id(), parts)
    top, me, type_ = j + 1 + part * height, k.local_id(), a.buffer.type
    pending = _Pending(a, before, taus.get((batch, j - 1), j > 0, 0.0), batch, j, n)
    corner, rows = pending.at(j), [k.least(top + i, n - 1) for i in range(height)]
    lefts = [pending.at(row) for row in rows]

    def column(i: Size, mine: tuple[Value, Value]) -> Value:
        return k.conj(pending.applied(j, i, corner, mine))

    # The new v is 1, and then the column's tail times a factor. So the product can be taken before that is known.
    sums = k.var([k.const(0, type_.real), *[k.const(0, type_)] * height])
    for i in steps(j + 2 + me, n, k.group_size()):
        right = pending.at(i)
        x, new = column(i, right), [pending.applied(row, i, left, right) for row, left in zip(rows, lefts)]
        squares, *dots = sums.value
        sums.value = [squares + squared(x), *(k.fma(y, x, dot) for y, dot in zip(new, dots))]
        for place, y in enumerate(new):
            with k.when(top + place < n):
                a.put((batch, top + place, i), y)
    squares, *dots = k.group_reduce(sums.value, lambda p, q: [x + y for x, y in zip(p, q)], k.group_size())

    row, first = top + me, k.least(j + 1, n - 1)
    with k.when(me < height):
        # The matrix's largest element was about 1. A tail too small to be squared is far below its rounding.
        has_tail = squares > epsilon(type_) ** 3
        head = column(first, next_ := pending.at(first))
        new_head, tau, *divisors = reflector(head, k.cast(has_tail, type_.real), squares)
        factor = k.where(has_tail, divided(k.const(1, type_), *divisors), 0.0)
        with k.when(row < n):
            mine, dot = pending.at(row), dots[0]
            for place in range(1, height):
                dot = k.where(me == place, dots[place], dot)
            v, y = k.where(row == first, 1.0, column(row, mine) * factor), pending.applied(row, first, mine, next_)
            for target, at, value in (after, (0, row), v), (after, (1, row), y + dot * factor), (a, (row, j), v):
                target.put((batch, *at), value)
            a.put((batch, row, first), y)
        with k.when(row == j + 1):
            diagonal.put((batch, j), column(j, corner).real)
            beside.put((batch, j), k.where(row < n, new_head.real, 0.0))
            taus.put((batch, j), tau)


def _group_size(target: k.Target, length: int, bytes_summed: int) -> int:
    size = target.group_size(512 if length > _LONG_ROW and not target.emulated else 64)
    while size // target.subgroup_size * bytes_summed > target.shared_memory:
        size //= 2
    return size


def reduce(plan: Plan, a: View) -> Tridiagonal:
    """`a` has both triangles, its rows are contiguous, and its largest element is about 1."""
    count, n, _ = a.shape
    real = a.element.part or a.element
    result = Tridiagonal(*(plan.empty((count, n), element) for element in (real, real, a.element)))
    pairs = fill(plan, plan.empty((2, count, 2, n), a.element), 0)
    height = _BYTES_A_COLUMN // a.element.size
    for j in range(n):
        size = _group_size(plan.target, n - j, (height + 2) * a.element.size)
        parts = max(1, ceil_div(n - j - 1, height))
        views = map(Strided.of, (a, pairs.select(0, j % 2), pairs.select(0, 1 - j % 2), *result))
        cost = (4 * height + 8) * ceil_div(n - j, size) + 100
        plan.launch(reflect_and_multiply, count * parts, size, *views, j, n, k.Divisor(parts), cost=cost, height=height)
    return result
