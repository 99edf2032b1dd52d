"""Discrete Fourier transforms of any length, along the middle axis of [outer, length, inner].

A length with small factors takes one Stockham pass for each, with the butterfly in registers. Any other length
becomes a convolution of a power-of-two length, by Bluestein's identity.
"""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.elementwise import elementwise, for_each, generate
from torch_keel.kernels.layout import Strided, power_of_two
from torch_keel.lang import maths
from torch_keel.runtime.plan import Plan
from torch_keel.runtime.view import View

_LARGEST_RADIX = 16  # 32 floats of data leave a GPU's registers room for the twiddles


class _Source(NamedTuple):
    """An inverse transform is a forward one between conjugates: then `sign` is -1."""

    lines: Strided
    length: Any
    sign: Any
    halved: bool  # only the first half of a Hermitian line is stored

    def get(self, at: Sequence[Any], i: Any) -> k.Complex:
        sign, type_ = self.sign, k.c64 if self.sign.type is k.f32 else k.c128
        if self.halved:
            sign = k.where((i == 0) | (2 * i == self.length), 0.0, k.where(2 * i > self.length, -sign, sign))
            i = k.least(i, self.length - i)
        z = k.cast(self.lines.get([at[0], i, at[2]]), type_)
        return k.Complex(z.real, z.imag * sign)


class _Sink(NamedTuple):
    lines: Strided
    kept: Any
    scale: Any  # for the real and the imaginary part

    def put(self, at: Sequence[Any], i: Any, z: k.Complex) -> None:
        with k.when(i < self.kept):
            self.lines.put([at[0], i, at[2]], k.Complex(z.real * self.scale.real, z.imag * self.scale.imag))


def _source(view: View, length: int, type_: k.Type, sign: int = 1, halved: bool = False) -> _Source:
    return _Source(Strided.of(view), length, k.Scalar(sign, type_.real), halved)


def _sink(view: View, type_: k.Type, sign: int = 1, scale: float = 1) -> _Sink:
    return _Sink(Strided.of(view), view.shape[1], k.Scalar(complex(scale, scale * sign), type_))


def _root(power: Any, order: Any, type_: k.Type) -> k.Complex:
    """exp(-2 pi i power / order), for 0 <= power < order."""
    nearest = k.where(2 * power > order, power - order, power)
    sine, cosine = maths.sincospi(-2 * maths.divide(k.cast(nearest, type_), k.cast(order, type_)))
    return k.Complex(cosine, sine)


def _turned(z: k.Complex, power: int, order: int) -> k.Complex:
    quarters, rest = divmod(4 * power, order)
    if rest:
        return z * cmath.exp(-2j * cmath.pi * power / order)
    for _ in range(quarters % 4):
        z = k.Complex(z.imag, -z.real)
    return z


def _butterfly(values: list[k.Complex]) -> list[k.Complex]:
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


def _stockham(at: list[Any], source: _Source, sink: _Sink, done: Any, apart: Any, radix: int) -> None:
    """Joins `radix` transforms of length `done` into one."""
    values = [source.get(at, at[1] + i * apart) for i in range(radix)]
    within, span = at[1] % done, k.size_of(done)
    # Each twiddle is a product of few exact ones, so that errors do not pile up.
    twiddles: dict[int, k.Complex] = {}
    for i in range(1, radix):
        low = i & -i
        twiddles[i] = (
            twiddles[low] * twiddles[i - low] if i != low else _root(within * i, span * radix, source.sign.type)
        )
        values[i] = values[i] * twiddles[i]
    for i, z in enumerate(_butterfly(values)):
        sink.put(at, (at[1] - within) * radix + within + i * span, z)


def _radices(length: int) -> list[int] | None:
    radices = []
    while length > 1:
        radices.append(next(radix for radix in range(_LARGEST_RADIX, 0, -1) if length % radix == 0))
        if radices[-1] == 1:
            return None
        length //= radices[-1]
    return radices or [1]


def _passes(plan: Plan, source: _Source, sink: _Sink, shape: Sequence[int], type_: k.Type) -> None:
    outer, length, inner = shape
    radices = _radices(length)
    if radices is None:
        _bluestein(plan, source, sink, shape, type_)
        return
    spare = [plan.empty(shape, k.holder(type_)) for _ in radices[1:3]]
    done = 1
    for i, radix in enumerate(radices):
        between = spare[i % 2] if i + 1 < len(radices) else None
        target = _sink(between, type_) if between else sink
        arguments = (source, target, k.Divisor(done), length // radix, k.Const(radix))
        for_each(plan, _stockham, (outer, length // radix, inner), *arguments, cost=40 * radix)
        source, done = _source(between, length, type_) if between else source, done * radix


def _chirp(i: Any, length: Any, type_: k.Type) -> k.Complex:
    wide = k.cast(i, k.u64)
    return _root(k.cast(wide * wide % k.cast(2 * length, k.u64), k.i64), k.cast(2 * length, k.i64), type_)


def _chirped(at: list[Any], source: _Source) -> Any:
    inside = at[1] < source.length
    return k.where(
        inside, source.get(at, k.where(inside, at[1], 0)) * _chirp(at[1], source.length, source.sign.type), 0
    )


def _filter(at: list[Any], length: Any, padded: Any, type_: k.Type) -> Any:
    i = k.least(at[1], padded - at[1])
    return k.where(i < length, _chirp(i, length, type_).conj(), 0)


def _product(a: Any, b: Any) -> Any:
    return a * b


def _unchirped(at: list[Any], lines: Strided, sink: _Sink, length: Any) -> None:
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
    _passes(plan, source, _sink(out, type_, sign, scale), (x.shape[0], length, x.shape[2]), type_)
