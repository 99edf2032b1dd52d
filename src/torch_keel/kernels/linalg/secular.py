"""Eigenvalues and vectors of real tridiagonal matrices, by divide and conquer. Views have exactly one batch axis.

A matrix is torn into its rows, and neighbouring blocks are then joined, a level at a time. In the eigenvectors of two
blocks, their join is D + z z^T, with D diagonal. Its eigenvalues are the roots of the secular equation
1 + sum(z_i^2 / (d_i - x)) = 0, one above each pole d_i. Following Gu and Eisenstat, z is then worked out again from
the roots, which makes the vectors orthogonal however close their values lie.

LAPACK first takes out equal poles and zero weights, one after another. Here they are instead moved apart, and raised,
by less than the matrix's rounding. So every launch's shape is known beforehand, and nothing waits for the host.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.gemm.matmul import matmul
from torch_keel.kernels.general.coordinates import Strided, ceil_div
from torch_keel.kernels.general.elementwise import fill, for_each, generate
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import Product, Sum
from torch_keel.kernels.linalg.numbers import epsilon, quotient
from torch_keel.kernels.linalg.team import steps
from torch_keel.lang import QuickDivisor, Size, Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_POLES_A_LANE = 32


class _Level(NamedTuple):
    """Blocks of `half` rows are joined in pairs. The last of a matrix may be shorter, or have no partner."""

    half: Size
    n: Size
    gap: Value  # that is put between each pole and the next

    def block(self, row: Size) -> tuple[Size, Size]:
        """The first row of a row's joined block, and the one after its last."""
        start = row & -2 * self.half
        return start, k.least(start + 2 * self.half, self.n)

    def member(self, row: Size, position: Value) -> tuple[Value, Value]:
        """Another row of that block, and whether there is one. If not, any that can be read."""
        start, stop = self.block(row)
        return k.least(start + position, stop - 1), start + position < stop


class _Join(NamedTuple):
    """The poles, sorted within each block, and z. A root is an offset from its nearest pole, its origin."""

    level: _Level
    poles: Strided
    z: Strided
    origins: Strided
    offsets: Strided

    def between(self, batch: Size, i: Size, origin: Size) -> Value:
        """Pole i less another. Both terms have one sign, so it is good to its last bits however close the poles are."""
        with k.exact():
            apart = self.poles.get((batch, i)) - self.poles.get((batch, origin))
            return apart + k.cast(i - origin, apart.type) * self.level.gap

    def above(self, batch: Size, i: Size, origin: Size, offset: Value) -> Value:
        """Pole i less a root."""
        with k.exact():
            return self.between(batch, i, origin) - offset

    def root(self, batch: Size, j: Size) -> tuple[Value, Value]:
        return self.origins.get((batch, j)), self.offsets.get((batch, j))

    def component(self, batch: Size, i: Size, j: Size) -> Value:
        """Of the vector of root j, which is scaled so that none is larger than z's."""
        origin, offset = self.root(batch, j)
        return self.z.get((batch, i)) * quotient(offset, self.above(batch, i, origin, offset))


def _finite(x: Value) -> Value:
    return k.where(maths.isfinite(x), x, 0.0)


def _torn(at: Values, diagonal: Strided, beside: Strided) -> Value:
    batch, i = at
    return _finite(diagonal.get(at) - abs(beside.get(at)) - abs(beside.get((batch, i - 1), i > 0, 0.0)))


def _tear(beside: Strided, level: _Level, batch: Size, row: Size) -> Value:
    """The element that joins the two halves of a row's block."""
    middle = level.block(row)[0] + level.half
    return _finite(beside.get((batch, middle - 1), middle < level.n, 0.0))


def _goes_before(at: Values, position: Value, values: Strided, level: _Level) -> Term:
    other, exists = level.member(at[1], position)
    mine, theirs = values.get(at), values.get((at[0], other))
    return k.const(1, k.i32), exists & k.where(mine == theirs, other < at[1], theirs < mine)


def _place_pole(at: Values, join: _Join, values: Strided, vectors: Strided, beside: Strided, ranks: Strided) -> None:
    """z is the last row of the first half's vectors, and the first row of the second's."""
    (batch, i), level = at, join.level
    start, tear = level.block(i)[0], _tear(beside, level, batch, i)
    is_first = i < start + level.half
    row = k.least(start + level.half - k.cast(is_first, i.type), level.n - 1)
    z = vectors.get((batch, row, i & (level.half - 1))) * maths.sqrt(abs(tear))
    z = k.where(~is_first & (tear < 0), -z, z)
    least = maths.sqrt(level.gap * (epsilon(z.type) / 16))
    place = batch, start + ranks.get(at)
    join.poles.put(place, values.get(at))
    join.z.put(place, k.where(abs(z) < least, least, z))


def find_roots(join: _Join, beside: Strided, count: Value, n: QuickDivisor, *, lanes: int) -> None:
    """Some lanes find one root, by halving the range of its offset's bits. Spare ones repeat the last."""
    team, lane = divmod(k.global_id(), lanes)
    batch, j = divmod(k.least(team, count - 1), n)
    type_, (start, stop) = join.poles.buffer.type, join.level.block(j)
    bits, is_last = k.unsigned(type_), j == stop - 1

    def is_past_the_root(origin: Value, offset: Value) -> Value:
        """The equation times the offset, which keeps each term within its weight."""
        total = k.var(0.0, type_)
        for i in steps(start + lane, stop, lanes):
            z = join.z.get((batch, i))
            total.value = k.fma(z * z, offset / join.above(batch, i, origin, offset), total.value)
        return offset + k.group_sum(total.value, lanes) >= 0

    # The last root is within the sum of the weights of its pole, and that is about twice the tear.
    reach = 4 * abs(_tear(beside, join.level, batch, j)) + epsilon(type_)
    reach = k.where(is_last, reach, 0.5 * join.between(batch, k.least(j + 1, stop - 1), j))
    is_low = is_past_the_root(j, reach) | is_last
    origin, sign = k.where(is_low, j, j + 1), k.where(is_low, k.const(1, type_), -1.0)
    tiniest = k.const(2.0**-120 if type_ is k.f32 else 2.0**-1000, type_)
    bounds = k.var([k.bitcast(x, bits) for x in (tiniest, reach)])
    with k.loop(type_.bits - 1, rolled=True):
        low, high = bounds.value
        middle = low + ((high - low) >> 1)
        is_past = is_past_the_root(origin, sign * k.bitcast(middle, type_))
        bounds.value = k.where(is_past, (low, middle), (middle, high))
    with k.when((team < count) & (lane == 0)):
        join.origins.put((batch, j), origin)
        join.offsets.put((batch, j), sign * k.bitcast(bounds.value[1], type_))


def _factor_of_weight(at: Values, position: Value, join: _Join) -> Term:
    """Löwner's formula. Each root is paired with the pole beyond it, so that no factor but the last is above 1."""
    batch, i = at
    j, exists = join.level.member(i, position)
    last = join.level.block(i)[1] - 1
    beyond = join.between(batch, i, k.where(j < i, j, k.least(j + 1, last)))
    return quotient(join.above(batch, i, *join.root(batch, j)), k.where(j == last, -1.0, beyond)), exists


def _signed_root(weight: Value, z: Value) -> Value:
    return k.copysign(maths.sqrt(weight), z)


def _square(at: Values, position: Value, join: _Join) -> Term:
    i, exists = join.level.member(at[1], position)
    x = join.component(at[0], i, at[1])
    return x * x, exists


def _rotation(at: Values, join: _Join, ranks: Strided, lengths: Strided) -> Value:
    batch, i, position = at
    j, exists = join.level.member(i, position)
    x = join.component(batch, join.level.block(i)[0] + ranks.get((batch, i)), j)
    return k.where(exists, quotient(x, lengths.get((batch, j))), 0.0)


def _value(at: Values, join: _Join) -> Value:
    origin, offset = join.root(*at)
    return join.poles.get((at[0], origin)) + offset


def _lanes(target: k.Target, poles: int) -> int:
    sizes = 1, min(32, target.group_size()), target.group_size()
    return next((lanes for lanes in sizes if poles <= lanes * _POLES_A_LANE), sizes[-1])


def _rotate(plan: Plan, result: View, vectors: View, rotations: View, half: int) -> None:
    """Each block's square of vectors, times its rows of the rotations."""
    n = vectors.shape[1]
    for start, blocks, size in (0, n // half, half), (n - n % half, 1, n % half):
        if size:
            out, a, b = (
                each.narrow(1, start, blocks * size).unflatten(1, (blocks, size))
                for each in (result, vectors.narrow(2, 0, size), rotations)
            )
            matmul(plan, out, a, b)


def _join_blocks(plan: Plan, values: View, joined: View, vectors: View, beside: View, half: int) -> None:
    """Replaces the values. A row of vectors holds only the columns of its own block."""
    (count, n), element, type_ = values.shape, values.element, values.element.type
    level, size = _Level(half, n, k.passed(k.Scalar(epsilon(type_) / 4 / n, type_))), joined.shape[2]
    ranks, origins = (plan.empty(values.shape, k.int32) for _ in range(2))
    poles, z, offsets, exact_z, lengths = (plan.empty(values.shape, element) for _ in range(5))
    join = _Join(level, *map(Strided.of, (poles, z, origins, offsets)))
    fold(plan, Sum(k.i32), [ranks], size, _goes_before, Strided.of(values), level, adjacent=True)
    for_each(plan, _place_pole, values.shape, join, *map(Strided.of, (values, vectors, beside, ranks)))

    lanes, group = _lanes(plan.target, size), plan.target.group_size()
    if (trips := type_.bits * ceil_div(size, lanes)) > 3 * k.PASS_STEPS:
        raise k.UnsupportedError(f"a matrix of {n} rows is too large for this device's workgroups")
    arguments = join, Strided.of(beside), count * n, k.Divisor(n)
    plan.launch(find_roots, ceil_div(count * n * lanes, group), group, *arguments, cost=12 * trips, lanes=lanes)

    product = Product(type_)
    fold(plan, product, [exact_z], size, _factor_of_weight, join, finish=_signed_root, finish_args=[z], adjacent=True)
    join = join._replace(z=Strided.of(exact_z))
    fold(plan, Sum(type_), [lengths], size, _square, join, finish=maths.sqrt, adjacent=True, cost=30)
    rotations = plan.empty((count, n, size), element)
    generate(plan, _rotation, [rotations], join, Strided.of(ranks), Strided.of(lengths), cost=40)
    generate(plan, _value, [values], join)
    _rotate(plan, joined, vectors, rotations, half)


def solve(plan: Plan, diagonal: View, beside: View) -> tuple[View, View]:
    """The values, not quite in order, and the vectors as columns. The matrix's norm is at least about 1, or is zero.

    Elements that are not finite are taken as zero.
    """
    count, n = diagonal.shape
    values = plan.empty(diagonal.shape, diagonal.element)
    generate(plan, _torn, [values], Strided.of(diagonal), Strided.of(beside))
    halves = [1 << level for level in range((n - 1).bit_length())]
    widths = [*halves, n]
    homes = [plan.empty((count, n, width), values.element) for width in widths[-2:]]  # levels take turns in them
    vectors, *later = (homes[(i - len(widths)) % 2].narrow(2, 0, width) for i, width in enumerate(widths))
    fill(plan, vectors, 1)
    for half, joined in zip(halves, later):
        with plan.temporaries():
            _join_blocks(plan, values, joined, vectors, beside, half)
        vectors = joined
    return values, vectors
