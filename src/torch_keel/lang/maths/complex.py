"""The elementary functions of complex numbers, with C's branch cuts."""

from __future__ import annotations

import math

from torch_keel import lang as k
from torch_keel.lang import Complex, Number, State, Value
from torch_keel.lang.maths import division, floats
from torch_keel.lang.maths import exponential as real
from torch_keel.lang.maths.division import hypot
from torch_keel.lang.maths.floats import INF, NAN, bias, cases, isfinite
from torch_keel.lang.maths.trigonometric import atan2, sincos
from torch_keel.lang.values import type_of


def _times(size: Value, factor: Value) -> Value:
    """A product in which a factor of zero wins over an infinite size."""
    return k.where(factor == 0, factor * k.copysign(1.0, size), size * factor)


def _turn(z: Value) -> Value:
    return Complex(-z.imag, z.real)


def _turn_back(z: Value) -> Value:
    return Complex(z.imag, -z.real)


def divide(a: Number, b: Number) -> Value:
    """Smith's method: dividing through by the larger part keeps the squares from overflowing."""
    type_ = type_of(a if isinstance(a, Complex) else b)
    a, b = k.cast(a, type_), k.cast(b, type_)
    a, b = k.where(abs(b.real) >= abs(b.imag), (a, b), (_turn_back(a), _turn_back(b)))
    ratio = division.divide(b.imag, b.real)
    top = k.where(b == 0, a, Complex(a.real + a.imag * ratio, a.imag - a.real * ratio))
    bottom = k.where(b == 0, 0.0, b.real + b.imag * ratio)
    return Complex(division.divide(top.real, bottom), division.divide(top.imag, bottom))


def angle(z: Value) -> Value:
    return atan2(z.imag, z.real)


def sqrt(z: Value) -> Value:
    huge = k.greatest(abs(z.real), abs(z.imag)) > 2.0 ** (bias(z) - 2)
    down, up = k.where(huge, (floats.like(z.real, 0.25), floats.like(z.real, 2)), (1.0, 1.0))
    large = division.sqrt(0.5 * (abs(z.real * down) + hypot(z.real * down, z.imag * down))) * up
    small = k.where(large == 0, 0.0, division.divide(abs(z.imag), 2 * large))
    x, y = k.where(z.real < 0, (small, large), (large, small))
    return k.where(k.isinf(z.imag), Complex(INF, z.imag), Complex(x, k.copysign(y, z.imag)))


def rsqrt(z: Value) -> Value:
    return divide(1.0, sqrt(z))


def exp(z: Value) -> Value:
    sine, cosine = sincos(z.imag)
    # The size may overflow where its products do not.
    far = z.real > 80
    size = real.exp(k.where(far, 0.5 * z.real, z.real))
    again = k.where(far, size, 1.0)
    result = Complex(size * cosine * again, _times(again, _times(size, sine)))
    limit = k.where(z.real > 0, Complex(z.real, NAN), 0.0)
    return k.where(k.isinf(z.real) & ~isfinite(z.imag), limit, result)


def exp2(z: Value) -> Value:
    return exp(z * real.LN2)


def expm1(z: Value) -> Value:
    sine, cosine = sincos(z.imag)
    versine = k.where(cosine > 0, sine * sine / (1 + cosine), 1 - cosine)
    return Complex(real.expm1(z.real) * cosine - versine, real.exp(z.real) * sine)


def _log_size(x: Value, y: Value, over: Value) -> Value:
    """log |x + iy|, given x - 1 as well."""
    huge = k.greatest(abs(x), abs(y)) > 2.0 ** (bias(x) - 1)
    size = hypot(*k.where(huge, (0.5 * x, 0.5 * y), (x, y)))
    near_one = 0.5 * real.log1p(k.fma(over, x + 1, y * y))
    return k.where(abs(size - 1) < 0.3, near_one, real.log(size) + floats.like(x, huge) * real.LN2)


def log(z: Value) -> Value:
    x, y = abs(z.real), abs(z.imag)
    x, y = k.where(x < y, (y, x), (x, y))
    return Complex(_log_size(x, y, x - 1), angle(z))


def log1p(z: Value) -> Value:
    return Complex(_log_size(z.real + 1, z.imag, z.real), atan2(z.imag, z.real + 1))


def log2(z: Value) -> Value:
    return log(z) * (1 / real.LN2)


def log10(z: Value) -> Value:
    return log(z) * (1 / math.log(10))


def pow(z: Number, w: Number) -> Value:
    type_ = type_of(z if isinstance(z, Complex) else w)
    z, w = k.cast(z, type_), k.cast(w, type_)
    return k.where((w == 0) & (z != 0), 1.0, exp(w * log(z)))


def sigmoid(z: Value) -> Value:
    return divide(1.0, 1 + exp(-z))


def sinh(z: Value) -> Value:
    sine, cosine = sincos(z.imag)
    x = k.where((z.real == 0) | (k.isinf(z.real) & ~isfinite(z.imag)), z.real, real.sinh(z.real) * cosine)
    return Complex(x, _times(real.cosh(z.real), sine))


def cosh(z: Value) -> Value:
    sine, cosine = sincos(z.imag)
    x = k.where(k.isinf(z.real) & ~isfinite(z.imag), INF, real.cosh(z.real) * cosine)
    return Complex(x, k.where(z.real == 0, 0.0, _times(real.sinh(z.real), sine)))


def tanh(z: Value) -> Value:
    sine, cosine = sincos(z.imag)
    s, far = real.sinh(z.real), abs(z.real) > 20
    below = k.fma(s, s, cosine * cosine)
    x = k.where(far, k.copysign(1.0, z.real), s * real.cosh(z.real) / below)
    y = sine * cosine * k.where(far, 4 * real.exp(-2 * abs(z.real)), 1 / below)
    x = cases(z.real == 0, z.real, isfinite(z.imag) | k.isinf(z.real), x, NAN)
    return Complex(x, cases(z.imag == 0, z.imag, k.isinf(z.real), 0.0, y))


def sin(z: Value) -> Value:
    return _turn_back(sinh(_turn(z)))


def cos(z: Value) -> Value:
    return cosh(_turn(z))


def tan(z: Value) -> Value:
    return _turn_back(tanh(_turn(z)))


def _inverse_sine(z: Value) -> tuple[Value, Value, Value]:
    """Kahan's formulas: the real parts of asin and acos, and the imaginary part of asin."""

    def near() -> State:
        a, b = sqrt(Complex(1 - z.real, -z.imag)), sqrt(Complex(1 + z.real, z.imag))
        return a.real * b.real - a.imag * b.imag, 2 * atan2(a.real, b.real), real.asinh((k.conj(a) * b).imag)

    def far() -> State:
        size = real.log(hypot(0.5 * z.real, 0.5 * z.imag)) + 2 * real.LN2
        return abs(z.imag), atan2(abs(z.imag), z.real), k.copysign(size, z.imag)

    across, arc, height = floats.branch((abs(z.real) < 1e9) & (abs(z.imag) < 1e9), near, far)
    on_axis = z.real == 0
    return k.where(on_axis, z.real, atan2(z.real, across)), k.where(on_axis, math.pi / 2, arc), height


def asin(z: Value) -> Value:
    arc, _, height = _inverse_sine(z)
    return Complex(arc, height)


def acos(z: Value) -> Value:
    _, arc, height = _inverse_sine(z)
    return Complex(arc, -height)


def asinh(z: Value) -> Value:
    return _turn_back(asin(_turn(z)))


def acosh(z: Value) -> Value:
    _, arc, height = _inverse_sine(z)
    return Complex(abs(height), k.copysign(arc, z.imag))


def atanh(z: Value) -> Value:
    x, y = abs(z.real), z.imag
    near = Complex(
        0.25 * real.log1p(division.divide(4 * x, k.fma(1 - x, 1 - x, y * y))),
        0.5 * atan2(2 * y, k.fma(1 - x, 1 + x, -y * y)),
    )
    size = hypot(x, y)
    across = k.where(k.isinf(z), 0.0, division.divide(division.divide(x, size), size))
    result = k.where(size > 1e9, Complex(across, k.where(k.isnan(y), y, k.copysign(math.pi / 2, y))), near)
    return Complex(k.where(x == 0, z.real, k.copysign(result.real, z.real)), result.imag)


def atan(z: Value) -> Value:
    return _turn_back(atanh(_turn(z)))
