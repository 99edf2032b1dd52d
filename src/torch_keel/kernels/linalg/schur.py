"""Eigenvalues and vectors of general matrices, through Schur's form. Views here have exactly one batch axis.

A matrix is brought to Hessenberg's form, and then to Schur's by implicit QR iterations, with LAPACK's shifts and tests.
Both are chains of reflections of up to three rows, so one kernel takes a number of such steps and notes where it
stopped. A real matrix stays real, and keeps blocks of two rows, so that its eigenvalues come in exact conjugate pairs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided, ceil_div, pieces, power_of_two
from torch_keel.kernels.general.elementwise import for_each, generate
from torch_keel.kernels.linalg.householder import divided, reflector, scaled_square
from torch_keel.kernels.linalg.jacobi import NO_CONVERGENCE
from torch_keel.kernels.linalg.matrices import Cell, Matrices, Matrix, identity
from torch_keel.kernels.linalg.numbers import epsilon, rough_size, squared
from torch_keel.kernels.linalg.team import less_products, steps
from torch_keel.lang import Buffer, Size, Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_ALONE_TO = 12  # rows of a matrix that one invocation works on. A larger one has a workgroup
_ODD_SHIFT_EVERY = 10  # sweeps that settle nothing; the usual shifts can go in a circle
_PATIENCE = 20  # sweeps, after which an element need only be small beside the whole matrix
_MOST_SWEEPS = 300
_LARGEST_COMPONENT = 2.0**20  # of a vector in the making


class _Progress(NamedTuple):
    """Where a matrix's work stands. All are zero at the start."""

    column: Value  # so many are in Hessenberg's form
    step: Value  # within the present column or sweep
    top: Value  # the first row of the sweep
    settled: Value  # rows at the bottom whose eigenvalues are known
    sweeps: Value  # since one last settled


PROGRESS = len(_Progress._fields)


def _as_complex(x: Value) -> k.Complex:
    return k.Complex(x.real, x.imag)


def _block_values(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, Value]:
    """The eigenvalues of [[a, b], [c, d]], each less d: the further from d, and the nearer."""
    half = (a - d) * 0.5
    scale = k.greatest(rough_size(half), maths.sqrt(rough_size(b)) * maths.sqrt(rough_size(c)))
    scale = k.where(scale == 0, 1.0, scale)
    half, product = half / scale, (b / scale) * (c / scale)
    root = maths.sqrt(_as_complex(half * half + product))
    far = _as_complex(half) + k.where((k.conj(root) * half).real < 0, -root, root)
    return far * scale, k.where(far == 0, 0.0, -_as_complex(product) / far) * scale


def _is_negligible(t: Matrix, i: Value, is_slow: Value) -> Value:
    """Whether the element to the left of the diagonal may become zero, by the test of Ahues and Tisseur."""
    eps, (a, b, c, d) = epsilon(t.buffer.type), (t[i - 1, i - 1], t[i - 1, i], t[i, i - 1], t[i, i])
    below, gap = rough_size(c), rough_size(a - d)
    is_small = below <= eps * (rough_size(a) + rough_size(d))
    is_harmless = below * rough_size(b) <= eps * rough_size(d) * gap
    return (below <= k.where(is_slow, k.const(eps, below.type), eps**3)) | (is_small & is_harmless)


def _shifted_column(t: Matrix, top: Value, bottom: Value, sweeps: Value) -> Values:
    """What a sweep's first reflection comes from: a column of T - s, times T - conj(s) if the matrix is real."""
    a, b, c, d = (t[i, j] for i in (bottom - 1, bottom) for j in (bottom - 1, bottom))
    odd = _as_complex(d) + k.const(0.75 + 0.66j, _as_complex(d).type) * rough_size(c)
    is_odd = sweeps % _ODD_SHIFT_EVERY == _ODD_SHIFT_EVERY - 1
    shift = k.where(is_odd, odd, _block_values(a, b, c, d)[1] + d)
    if t.buffer.type.is_complex:
        return t[top, top] - shift, t[top + 1, top], k.const(0, shift.type)
    gap = t[top, top] - shift.real
    scale = abs(gap) + abs(shift.imag) + abs(t[top + 1, top])
    below = t[top + 1, top] / scale
    first = below * t[top, top + 1] + gap * (gap / scale) + shift.imag * (shift.imag / scale)
    return first, below * (gap + t[top + 1, top + 1] - shift.real), below * t[top + 2, top + 1]


class _Reflection:
    """The one that zeroes all of up to three numbers but the first."""

    def __init__(self, column: Values, length: Value) -> None:
        self._length = length
        tail = [k.where(i < length, column[i], 0.0) for i in (1, 2)]
        largest = k.greatest(*map(rough_size, tail))
        squares = scaled_square(tail[0], largest) + scaled_square(tail[1], largest)
        self.head, self._tau, *divisors = reflector(column[0], largest, squares)
        self._vector = [k.const(1, column[0].type), *(divided(x, *divisors) for x in tail)]

    def apply(self, a: Matrix, cells: list[Cell], from_left: bool) -> None:
        """To three neighbours in a column, or in a row. Those past the length repeat the last place."""
        vector = self._vector if from_left else [k.conj(v) for v in self._vector]
        old = [a[cell] for cell in cells]
        weight = sum(k.conj(v) * x for v, x in zip(vector, old)) * (k.conj(self._tau) if from_left else self._tau)
        for i, (cell, v, x) in enumerate(zip(cells, vector, old)):
            with k.when(i < self._length):
                a[cell] = x - v * weight


def iterate(
    count: Value, forms: Matrices, bases: Matrices | None, notes: Buffer, unfinished: Buffer, n: Value, budget: Value,
    *, lanes: int, error: type[Exception],
) -> None:  # fmt: skip
    """Takes `budget` steps for each matrix. The lanes are a whole workgroup, or one invocation."""
    index, lane = (k.global_id(), 0) if lanes == 1 else (k.group_id(), k.local_id())
    t, block = forms.at(index), 1 if forms.buffer.type.is_complex else 2

    def share(start: Size, stop: Size) -> Iterator[Size]:
        return steps(start + lane, stop, lanes)

    def sync() -> None:
        if lanes > 1:
            k.buffer_barrier()

    def top_of_sweep(now: _Progress, is_new: Value) -> Value:
        found = k.var(k.const(0, k.i32))
        for i in share(1, k.where(is_new, n - now.settled, 0)):
            found.value = k.where(_is_negligible(t, k.cast(i, k.i32), now.sweeps >= _PATIENCE), i, found.value)
        (top,) = k.group_reduce([found.value], lambda a, b: [k.greatest(a[0], b[0])], lanes)
        return k.where(is_new, top, now.top)

    def take_step(now: _Progress) -> Values:
        reduces, bottom = now.column < n - 2, n - 1 - now.settled
        is_new = ~reduces & (now.step == 0)
        top = top_of_sweep(now, is_new)
        settles = is_new & (bottom - top < block)
        # A column is cleared from the bottom up. A sweep chases its bulge from the top down.
        first = k.where(reduces, k.greatest(n - 3 - 2 * now.step, now.column + 1), top + now.step)
        source, rows = k.where(reduces, now.column, first - 1), [k.least(first + i, bottom) for i in range(3)]
        column = k.var([t[i, k.greatest(source, 0)] for i in rows])
        with k.when(is_new & ~settles):
            column.value = _shifted_column(t, top, bottom, now.sweeps)
        reflection = _Reflection(column.value, bottom + 1 - first)
        sync()
        with k.when((source >= 0) & (lane == 0)):
            for i in reversed(rows):
                t[i, source] = k.where(~is_new & (i == first), reflection.head, 0.0)
        for j in share(source + 1, k.where(settles, 0, n)):
            reflection.apply(t, [(i, j) for i in rows], from_left=True)
        sync()
        for row in share(0, k.where(settles, 0, k.where(reduces, n, k.least(first + 3, bottom) + 1))):
            reflection.apply(t, [(row, j) for j in rows], from_left=False)
        for row in share(0, k.where(settles, 0, n)) if bases else ():
            assert bases
            reflection.apply(bases.at(index), [(row, j) for j in rows], from_left=False)
        sync()
        ends = k.where(reduces, first == now.column + 1, settles | (first >= bottom - 1))
        with k.when(now.sweeps > _MOST_SWEEPS):
            k.fault(error, NO_CONVERGENCE, index)
        return (
            now.column + k.cast(reduces & ends, k.i32),
            k.where(ends, 0, now.step + 1),
            top,
            k.where(now.sweeps > _MOST_SWEEPS, n, k.where(settles, n - top, now.settled)),
            k.where(settles, 0, now.sweeps + k.cast(~reduces & ends, k.i32)),
        )

    with k.when(index < count if lanes == 1 else True):
        progress = k.var([notes[index * PROGRESS + i] for i in range(PROGRESS)])
        with k.loop(budget):
            now = _Progress(*progress.value)
            k.break_if(now.settled >= n - 1)
            progress.value = take_step(now)
        sync()
        with k.when(lane == 0):
            for i, value in enumerate(progress.value):
                notes[index * PROGRESS + i] = value
            with k.when(_Progress(*progress.value).settled < n - 1):
                unfinished[0] = 1


def advance(plan: Plan, forms: View, bases: View | None, notes: View, unfinished: View, error: type[Exception]) -> None:
    """Goes on with matrices whose largest element is about 1, and raises the flag if there is more to do.

    The columns of `bases` get the same reflections. `notes` has PROGRESS integers for each matrix.
    """
    target, (count, n, _) = plan.target, forms.shape
    lanes = 1 if n <= _ALONE_TO else target.group_size(32 if target.emulated else min(max(power_of_two(n), 32), 512))
    size, trips = target.group_size(64) if lanes == 1 else lanes, 4 * ceil_div(n, lanes) + 4
    budget = max(1, min(k.PASS_STEPS // trips, 3 * n * n))
    matrices, numbers = (Matrices.of(forms), bases and Matrices.of(bases)), (k.Scalar(x, k.i32) for x in (n, budget))
    arguments = count, *matrices, notes, unfinished, *numbers
    groups, cost = ceil_div(count * lanes, size), budget * (8 * trips + 200)
    plan.launch(iterate, groups, size, *arguments, cost=cost, varies=True, lanes=lanes, error=error)


def _block_at(t: Strided, batch: Value, i: Value, n: Value) -> tuple[Value, Value, Values]:
    """The first row of the block that holds row i, whether it has two, and its four elements."""
    first = k.where(t.get([batch, i, i - 1], i > 0) != 0, i - 1, i)
    second = k.least(first + 1, n - 1)
    cells = [t.get([batch, row, column]) for row in (first, second) for column in (first, second)]
    return first, (second > first) & (cells[2] != 0), cells


def _value(at: Values, t: Strided, n: Value) -> Value:
    first, is_pair, (a, b, c, d) = _block_at(t, at[0], at[1], n)
    far, near = _block_values(a, b, c, d)
    other = k.where(far.imag != 0, k.conj(far), near)
    return k.where(is_pair, k.where(at[1] == first, far, other) + d, _as_complex(a))


def _rotation(at: Values, t: Strided, n: Value) -> Value:
    batch, i, j = at
    first, is_pair, (a, b, c, d) = _block_at(t, batch, j, n)
    far = _block_values(a, b, c, d)[0]  # (far, c) is the block's first eigenvector
    scale = k.greatest(rough_size(far), rough_size(c))
    u, w = far / scale, k.cast(c, far.type) / scale
    u, w = (x * maths.rsqrt(squared(u) + squared(w)) for x in (u, w))
    upper, lower = k.where(j == first, (u, w), (-k.conj(w), k.conj(u)))
    paired = k.where(i == first, upper, k.where(i == first + 1, lower, 0.0))
    return k.where(is_pair, paired, k.cast(i == j, u.type))


def _complex_like(plan: Plan, shape: tuple[int, ...], forms: View) -> View:
    return plan.empty(shape, k.complex64 if forms.element.type.real is k.f32 else k.complex128)


def values(plan: Plan, forms: View) -> View:
    out = _complex_like(plan, forms.shape[:2], forms)
    generate(plan, _value, [out], Strided.of(forms), forms.shape[1], cost=200)
    return out


def rotations(plan: Plan, forms: View) -> View:
    """The unitary G for which G^H T G is triangular, with `values` on its diagonal."""
    out = _complex_like(plan, forms.shape, forms)
    generate(plan, _rotation, [out], Strided.of(forms), forms.shape[1], cost=200)
    return out


def _substitute(at: Values, triangles: Matrices, roots: Strided, vectors: Matrices, start: Value, stop: Value) -> None:
    """An invocation finds some rows of one vector, going up."""
    (batch, column), t, x = at, triangles.at(at[0]), vectors.at(at[0])
    own, eps, last = roots.get(at), epsilon(x.buffer.type), k.least(stop, column) - 1
    least_gap = k.greatest(eps * rough_size(own), eps**3)  # equal eigenvalues are moved so far apart
    for step in steps(0, last + 1 - start):
        i = last - step
        rest = k.var(less_products(k.const(0, own.type), i + 1, column + 1, lambda j: (t[i, j], x[j, column])))
        gap = roots.get([batch, i]) - own
        gap = k.where(rough_size(gap) < least_gap, least_gap, gap)
        with k.when(rough_size(rest.value) > _LARGEST_COMPONENT * rough_size(gap)):
            factor = rough_size(gap) / rough_size(rest.value)
            rest.value *= factor
            for j in steps(i + 1, column + 1):
                x[j, column] *= factor
        x[i, column] = rest.value / gap


def triangular_vectors(plan: Plan, triangles: View, roots: View) -> View:
    """The eigenvectors of upper triangular matrices whose diagonals are `roots`, not normalised."""
    count, n = roots.shape
    vectors = identity(plan, plan.empty(triangles.shape, triangles.element))
    for start, rows in reversed(pieces(n, max(1, k.PASS_STEPS // n))):
        arguments = Matrices.of(triangles), Strided.of(roots), Matrices.of(vectors), start, start + rows
        for_each(plan, _substitute, (count, n), *arguments, cost=8 * rows * (n - start))
    return vectors
