"""Discrete Fourier transforms of any length, along the middle axis of [outer, length, inner].

A length with small factors takes Stockham passes, each as long as fits in shared memory. Any other length
becomes a convolution of a power-of-two length, by Bluestein's identity.
"""

from __future__ import annotations

import cmath
import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Divisors, Strided, ceil_div, divisors, power_of_two, unravel
from torch_keel.kernels.general.elementwise import elementwise, for_each, generate
from torch_keel.lang import QuickDivisor, Size, Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_LARGEST_RADIX = 16  # 32 floats of data leave a GPU's registers room for the twiddles


class _Source(NamedTuple):
    """The lines that a transform reads. An inverse transform is a forward one between conjugates: then `sign` is -1."""

    lines: Strided
    length: Size
    sign: Value
    halved: bool  # only the first half of a Hermitian line is stored

    def get(self, at: Values, i: Value) -> Value:
        sign, type_ = self.sign, k.c64 if self.sign.type is k.f32 else k.c128
        if self.halved:
            sign = k.where((i == 0) | (2 * i == self.length), 0.0, k.where(2 * i > self.length, -sign, sign))
            i = k.least(i, self.length - i)
        z = k.cast(self.lines.get([at[0], i, at[2]]), type_)
        return k.Complex(z.real, z.imag * sign)


class _Sink(NamedTuple):
    """Where a transform's results go, and what they are multiplied by."""

    lines: Strided
    kept: Size | None  # how many of each line, or None for all
    scale: Value  # for the real and the imaginary part

    def put(self, at: Values, i: Value, z: Value) -> None:
        with k.when(i < self.kept) if self.kept is not None else contextlib.nullcontext():
            self.lines.put([at[0], i, at[2]], k.Complex(z.real * self.scale.real, z.imag * self.scale.imag))


def _source(view: View, length: int, type_: k.Type, sign: int = 1, halved: bool = False) -> _Source:
    return _Source(Strided.of(view), length, k.passed(k.Scalar(sign, type_.real)), halved)


def _sink(view: View, type_: k.Type, sign: int = 1, scale: float = 1, cut: bool = False) -> _Sink:
    factors = k.passed(k.Scalar(complex(scale, scale * sign), type_))
    return _Sink(Strided.of(view), view.shape[1] if cut else None, factors)


def _root(power: Size, order: Size, type_: k.Type) -> Value:
    """exp(-2 pi i power / order), for 0 <= power < order."""
    nearest = k.where(2 * power > order, power - order, power)
    if isinstance(order, int):
        sine, cosine = maths.sincospi(k.cast(nearest, type_) * (-2 / order))
    else:
        sine, cosine = maths.sincospi(-2 * maths.divide(k.cast(nearest, type_), k.cast(order, type_)))
    return k.Complex(cosine, sine)


def _turned(z: Value, power: int, order: int) -> Value:
    quarters, rest = divmod(4 * power, order)
    if rest:
        return z * k.const(cmath.exp(-2j * cmath.pi * power / order), z.type)
    for _ in range(quarters % 4):
        z = k.Complex(z.imag, -z.real)
    return z


def _butterfly(values: list[Value]) -> list[Value]:
    count = len(values)
    if count == 1:
        return values
    ways = next(factor for factor in range(2, count + 1) if count % factor == 0)
    parts = [_butterfly(values[i::ways]) for i in range(ways)]
    results = list(values)
    for j in range(count // ways):
        first, *rest = (_turned(part[j], i * j, count) for i, part in enumerate(parts))
        for row in range(ways):
            results[j + row * count // ways] = sum((_turned(z, i * row, ways) for i, z in enumerate(rest, 1)), first)
    return results


def _twiddled(values: list[Value], power: Size, order: Size) -> list[Value]:
    """Value i times root ** (i * power). Each factor is a product of few exact roots, so errors do not pile up."""
    roots: dict[int, Value] = {}
    for i in range(1, len(values)):
        part = i & -i if i & (i - 1) else i // 2
        roots[i] = _root(power * i, order, values[0].type.real) if i in (1, 4) else roots[part] * roots[i - part]
    return [values[0], *(values[i] * root for i, root in roots.items())]


class _Pass(NamedTuple):
    """Joins transforms of length `done`, a block of them at a time. A block's items lie `apart` along the line."""

    blocks: Size  # how many
    sizes: Divisors  # to unravel a block's number
    done: QuickDivisor | None  # None in the first pass
    apart: Size


def _stockham(
    source: _Source, sink: _Sink, work: _Pass, *, radices: Sequence[int], blocks: int, across: tuple[bool, bool]
) -> None:
    """A workgroup takes some blocks through a stage for each radix, and they change hands in shared memory.

    `across` says whether neighbouring blocks, not neighbouring items, are neighbours in the source and in the sink.
    """
    length, team, me = math.prod(radices), k.group_size() // blocks, k.local_id()
    type_ = k.c64 if source.sign.type is k.f32 else k.c128
    if len(radices) > 1:
        table = k.shared(type_, blocks * _pitch(length))
    done = 1
    for stage, radix in enumerate(radices):
        first, last, count = stage == 0, stage == len(radices) - 1, length // radix
        block, lane = (me % blocks, me // blocks) if across[not first] else (me // team, me % team)
        number = k.group_id() * blocks + block
        at = unravel(k.least(number, work.blocks - 1), work.sizes)
        span, within = (1, 0) if work.done is None else (k.size_of(work.done), at[1] % work.done)

        def slot(item: Value) -> Value:
            return block * _pitch(length) + item + (item >> 4)

        results = []
        for start in range(0, count, team):
            j = k.least(lane + start, count - 1)
            items = [j + i * count for i in range(radix)]
            if not first:
                values = _twiddled([table[slot(item)] for item in items], j % done, done * radix)
            else:
                values = [source.get(at, at[1] + item * work.apart) for item in items]
                if work.done is not None:
                    values = _twiddled(values, within * count, span * length)
                    if count > 1:
                        shift = _root(within * j, span * length, type_.real)
                        values = [z * shift for z in values]
            results.append((lane + start < count, (j - j % done) * radix + j % done, _butterfly(values)))
        if not (first or last):
            k.barrier()
        for wanted, base, values in results:
            with k.when(wanted & (number < work.blocks) if last else wanted):
                for i, z in enumerate(values):
                    if last:
                        sink.put(at, (at[1] - within) * length + within + (base + i * done) * span, z)
                    else:
                        table[slot(base + i * done)] = z
        if not last:
            k.barrier()
        done *= radix


def _pitch(length: int) -> int:
    """A gap after every 16 items, and an odd total, spread strided accesses over the banks of shared memory."""
    return (length + length // 16) | 1


def _factors(length: int, largest: int) -> list[int] | None:
    factors = []
    while length > 1:
        factors.append(next(factor for factor in range(min(largest, length), 0, -1) if length % factor == 0))
        if factors[-1] == 1:
            return None
        length //= factors[-1]
    return factors or [1]


def _passes(plan: Plan, source: _Source, sink: _Sink, shape: Sequence[int], type_: k.Type) -> None:
    outer, length, inner = shape
    if not _factors(length, _LARGEST_RADIX):
        _bluestein(plan, source, sink, shape, type_)
        return
    target, size = plan.target, plan.target.group_size()
    room = min(size * _LARGEST_RADIX, power_of_two(target.shared_memory // (type_.bits // 8) * 7 // 8) // 2)
    # Unless a block is a whole line in one piece, a workgroup needs a few of them for its accesses to coalesce.
    largest = _LARGEST_RADIX if target.emulated else room if length <= room and inner == 1 else room // 4
    lengths = _factors(length, largest) or []
    spare = [plan.empty(shape, k.holder(type_)) for _ in lengths[1:3]]
    done = 1
    for i, part in enumerate(lengths):
        radices = tuple(_factors(part, _LARGEST_RADIX) or ())
        team, apart = min(part // radices[0], size), length // part
        blocks = min(size // team, room // part) if len(radices) > 1 else size
        between = spare[i % 2] if i + 1 < len(lengths) else None
        count = outer * apart * inner
        work = _Pass(count, divisors((outer, apart, inner)), k.passed(k.Divisor(done)) if i else None, apart)
        across = (apart * inner > 1, done * inner > 1) if len(radices) > 1 else (True, True)
        arguments = (source, _sink(between, type_) if between else sink, work)
        options: dict[str, Any] = {"radices": radices, "blocks": blocks, "across": across}
        cost = 40 * len(radices) * part // team
        plan.launch(_stockham, ceil_div(count, blocks), blocks * team, *arguments, cost=cost, **options)
        source, done = _source(between, length, type_) if between else source, done * part


def _chirp(i: Value, length: Size, type_: k.Type) -> Value:
    wide = k.cast(i, k.u64)
    return _root(k.cast(wide * wide % k.cast(2 * length, k.u64), k.i64), k.cast(2 * length, k.i64), type_)


def _chirped(at: Values, source: _Source) -> Value:
    inside = at[1] < source.length
    return k.where(
        inside, source.get(at, k.where(inside, at[1], 0)) * _chirp(at[1], source.length, source.sign.type), 0
    )


def _filter(at: Values, length: Value, padded: Value, type_: k.Type) -> Value:
    i = k.least(at[1], padded - at[1])
    return k.where(i < length, k.conj(_chirp(i, length, type_)), 0)


def _product(a: Value, b: Value) -> Value:
    return a * b


def _unchirped(at: Values, lines: Strided, sink: _Sink, length: Value) -> None:
    z = lines.get(at)
    sink.put(at, at[1], z * _chirp(at[1], length, z.type.real))


def _bluestein(plan: Plan, source: _Source, sink: _Sink, shape: Sequence[int], type_: k.Type) -> None:
    outer, length, inner = shape
    padded = power_of_two(2 * length - 1)
    signal, spectrum = (plan.empty((outer, padded, inner), k.holder(type_)) for _ in range(2))
    chirp, response = (plan.empty((1, padded, 1), k.holder(type_)) for _ in range(2))
    generate(plan, _chirped, [signal], source, cost=100)
    generate(plan, _filter, [chirp], length, padded, type_.real, cost=100)
    transform(plan, spectrum, signal, padded)
    transform(plan, response, chirp, padded)
    elementwise(plan, _product, [spectrum], [spectrum, response])
    transform(plan, signal, spectrum, padded, inverse=True, scale=1 / padded)
    for_each(plan, _unchirped, shape, Strided.of(signal), sink, length, cost=100)


def transform(plan: Plan, out: View, x: View, length: int, inverse: bool = False, scale: float = 1) -> None:
    """`x` may be real, and then `out` may keep only the first half. If `out` is real, `x` is such a half."""
    type_, sign = k.c128 if x.element.type.real is k.f64 else k.c64, -1 if inverse else 1
    source = _source(x, length, type_, sign, halved=not out.element.type.is_complex)
    _passes(
        plan, source, _sink(out, type_, sign, scale, out.shape[1] < length), (x.shape[0], length, x.shape[2]), type_
    )
