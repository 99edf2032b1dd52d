"""Puts `eigh` and `svd` together from their methods. Views here have exactly one batch axis."""

from __future__ import annotations

import math

from torch_keel import lang as k
from torch_keel.kernels.gemm.matmul import matmul
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import copy, for_each, generate
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold, reduce
from torch_keel.kernels.general.reducers import Extreme, Sum
from torch_keel.kernels.linalg import householder, secular, tridiagonal
from torch_keel.kernels.linalg.jacobi import converge, halves, is_small
from torch_keel.kernels.linalg.matrices import block, column_major, conjugated, diagonal, flag, identity
from torch_keel.kernels.linalg.numbers import squared
from torch_keel.lang import Buffer, QuickDivisor, Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _element(at: Values, a: Strided, hermitian: bool) -> Value:
    """Of a matrix, or of the Hermitian one that its lower triangle stands for."""
    batch, i, j = at
    if not hermitian:
        return a.get(at)
    x = a.get((batch, k.greatest(i, j), k.least(i, j)))
    return k.where(i == j, x.real, k.where(i > j, x, k.conj(x)))


def _size(at: Values, position: Value, a: Strided, columns: QuickDivisor, hermitian: bool) -> Term:
    x = _element((at[0], *divmod(position, columns)), a, hermitian)
    return k.maximum(abs(x.real), abs(x.imag)) if isinstance(x, k.Complex) else abs(x), True


def _power_of_two_below(x: Value) -> Value:
    """Kept where it has a reciprocal. It is NaN if x is not finite, and such a matrix then gets no rotations."""
    digits, most = (23, 2.0**126) if x.type is k.f32 else (52, 2.0**1022)
    power = k.bitcast((k.bitcast(x, k.unsigned(x.type)) >> digits) << digits, x.type)
    return k.where(maths.isfinite(x), maths.clamp(power, 1 / most, most), math.nan)


def _scaled(at: Values, a: Strided, scales: Buffer, hermitian: bool) -> Value:
    return _element(at, a, hermitian) * (1 / scales[at[0]])


def _scale(plan: Plan, target: View, a: View, hermitian: bool) -> View:
    """Copies each matrix, divided by about its largest element, and gives those divisors."""
    (count, m, n), part = a.shape, a.element.type.real
    scales = plan.empty((count,), k.holder(part))
    args = Strided.of(a), k.Divisor(n), hermitian
    fold(plan, Extreme(part, True), [scales], m * n, _size, *args, finish=_power_of_two_below, adjacent=True)
    generate(plan, _scaled, [target], Strided.of(a), scales, hermitian)
    return scales


def _new_work(plan: Plan, a: View, vectors: bool) -> tuple[View, View]:
    count, _, n = a.shape
    work = column_major(plan, (count, 2 * n if vectors else n, n), a.element)
    return work, halves(work)[0]


def _goes_before(at: Values, j: Value, keys: Strided, descending: Value) -> tuple[Value, Value]:
    mine, other = (keys.get((at[0], i)).real for i in (at[1], j))
    mine, other = k.where(descending, (other, mine), (mine, other))
    return k.const(1, k.i32), k.where((other < mine) | (mine < other), other < mine, j < at[1])


def _place_value(at: Values, values: Strided, keys: Strided, ranks: Strided, scales: Buffer, roots: bool) -> None:
    key = keys.get(at).real
    values.put((at[0], ranks.get(at)), (maths.sqrt(key) if roots else key) * scales[at[0]])


def _sort(plan: Plan, values: View, keys: View, scales: View, singular: bool) -> View:
    """Fills in the values, and gives each column's place. A matrix has either no NaN among its keys, or only NaN."""
    ranks = plan.empty(keys.shape, k.int32)
    fold(plan, Sum(k.i32), [ranks], keys.shape[1], _goes_before, Strided.of(keys), flag(singular))
    for_each(plan, _place_value, keys.shape, *map(Strided.of, (values, keys, ranks)), scales, singular)
    return ranks


def _place_column(
    at: Values, target: Strided, source: Strided, ranks: Strided, scales: Buffer, conjugate: Value
) -> None:
    batch, j, i = at
    x = source.get((batch, i, j))
    x = k.where(k.isnan(scales[batch]), math.nan, k.where(conjugate, k.conj(x), x))
    target.put((batch, i, ranks.get((batch, j))), x)


def _sort_columns(plan: Plan, target: View, source: View, ranks: View, scales: View, conjugate: bool = False) -> View:
    for_each(plan, _place_column, source.shape, *map(Strided.of, (target, source, ranks)), scales, flag(conjugate))
    return target


def _eigh_by_rotations(plan: Plan, values: View, vectors: View | None, a: View, error: type[Exception]) -> None:
    work, top = _new_work(plan, a, vectors is not None)
    scales = _scale(plan, top, a, hermitian=True)
    converge(plan, work, False, error)
    ranks = _sort(plan, values, diagonal(top), scales, singular=False)
    if vectors and (bottom := halves(work)[1]):
        _sort_columns(plan, vectors, bottom, ranks, scales)


def _eigh_by_division(plan: Plan, values: View, vectors: View | None, a: View) -> None:
    n, work = a.shape[1], plan.empty(a.shape, a.element)
    scales = _scale(plan, work, a, hermitian=True)
    reduced = tridiagonal.reduce(plan, work)
    keys, basis = secular.solve(plan, reduced.diagonal, reduced.beside)
    ranks = _sort(plan, values, keys, scales, singular=False)
    if vectors:
        _sort_columns(plan, vectors, basis, ranks, scales)
        reflections = block(work, (1, n), (0, n - 1)), reduced.taus.narrow(1, 0, n - 1)
        householder.multiply(plan, block(vectors, (1, n), (0, n)), *reflections)


def eigh(plan: Plan, values: View, vectors: View | None, a: View, error: type[Exception]) -> None:
    """Only the lower triangle is read. `error` is for a matrix whose rotations do not settle."""
    if not a.numel or is_small(plan.target, a.element, a.shape[1]):
        _eigh_by_rotations(plan, values, vectors, a, error)
    else:
        _eigh_by_division(plan, values, vectors, a)


def _transposed_triangle(at: Values, a: Strided) -> Value:
    batch, i, j = at
    return k.where(i >= j, a.get((batch, j, i)), 0.0)


def start_svd(plan: Plan, a: View, vectors: bool) -> tuple[View, View, View, View]:
    """For matrices no wider than tall. Gives the work, the scales, and a QR factorisation's reflections.

    The work is the transpose of R: it is square, and needs fewer sweeps than the matrix would.
    """
    count, _, n = a.shape
    factors, taus = column_major(plan, a.shape, a.element), plan.empty((count, n), a.element)
    scales = _scale(plan, factors, a, hermitian=False)
    householder.factor(plan, factors, taus)
    work, top = _new_work(plan, a, vectors or not is_small(plan.target, a.element, n))
    generate(plan, _transposed_triangle, [top], Strided.of(factors))
    return work, scales, factors, taus


def guess_rotations(plan: Plan, work: View, original: View) -> None:
    """Starts a large matrix from the eigenvectors of its columns' inner products, and keeps it in `original`.

    Those products have lost the small singular values, so this is no answer. But it leaves the rotations little to do.
    """
    top, rotations = halves(work)
    assert rotations
    copy(plan, original, top)
    products = matmul(plan, plan.empty(top.shape, top.element), conjugated(plan, top).transpose(), top)
    _eigh_by_division(plan, plan.empty(top.shape[:2], top.element.part or top.element), rotations, products)
    matmul(plan, top, original, rotations)


def _signs(at: Values, a: Strided) -> Value:
    return k.where(at[1] == at[2], k.where(a.get(at).real < 0, -1.0, 1.0), 0.0)


def finish_svd(
    plan: Plan, values: View, sides: tuple[View, View] | None, work: View, scales: View, factors: View, taus: View
) -> None:
    """The sides are U, which may be square, and V^H.

    The rotations J gave R^T J = W, with orthogonal columns. So U = Q conj(J), and V^H is W^T with its rows made
    unit. That is done by factorising W, which also gives directions to columns that are zero, or only noise.
    """
    top, bottom = halves(work)
    count, n = values.shape
    squares = plan.empty(values.shape, values.element)
    reduce(plan, Sum(values.element.type), [squares], [top], [1], prepare=squared)
    ranks = _sort(plan, values, squares, scales, singular=True)
    if not sides or not bottom:
        return
    u, vh = sides
    if u.shape[1] > n:
        identity(plan, u)
    _sort_columns(plan, u.narrow(1, 0, n).narrow(2, 0, n), bottom, ranks, scales, conjugate=True)
    householder.multiply(plan, u, factors, taus)
    w = _sort_columns(plan, column_major(plan, top.shape, top.element), top, ranks, scales)
    householder.factor(plan, w, own_taus := plan.empty((count, n), top.element))
    generate(plan, _signs, [vh.transpose()], Strided.of(w))
    householder.multiply(plan, vh.transpose(), w, own_taus)
