"""Exponentials, logarithms, powers and hyperbolic functions of real numbers."""

from __future__ import annotations

import math
from fractions import Fraction

from torch_keel import lang as k
from torch_keel.lang import Number, Value
from torch_keel.lang.maths import floats
from torch_keel.lang.maths.division import sqrt
from torch_keel.lang.maths.floats import INF, NAN, bias, cases, clamp, digits, isfinite, like, pick, polynomial

LN2 = math.log(2)
_LN2 = sum((Fraction(1, n * 2**n) for n in range(1, 120)), Fraction())


def _ln2(x: Value) -> list[float]:
    """In two parts, of which the first can be multiplied by any exponent without error."""
    return floats.pieces(_LN2, pick(x, 16, 41))


def _limit(x: Value) -> float:
    """Past this, exp is zero or infinite, even when it is scaled a little."""
    return 1.3 * bias(x)


def _reduced(x: Value) -> tuple[Value, Value, Value]:
    """n, and r in two parts, such that x = n log 2 + r and |r| < 0.35."""
    whole, n = floats.nearest(x * (1 / LN2))
    high, low = _ln2(x)
    with k.exact():
        return n, k.fma(whole, -high, x), whole * -low


def _curve(r: Value) -> Value:
    """(exp(r) - 1 - r) / r²."""
    return polynomial(r, [1 / math.factorial(i) for i in range(2, pick(r, 8, 14))])


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """n and p, such that exp(x) = 2**n (1 + p)."""
    n, high, low = _reduced(clamp(x, -_limit(x), _limit(x)))
    with k.exact():
        r = high + low
    return n, k.fma(r * r, _curve(r), r)


def exp_scaled(x: Value, shift: int) -> Value:
    """exp(x) * 2**shift, with no overflow on the way."""
    n, p = _exp_parts(x)
    return floats.scaled(1 + p, n + shift)


def exp(x: Value) -> Value:
    return exp_scaled(x, 0)


def exp2(x: Value) -> Value:
    x = clamp(x, -1.5 * bias(x), 1.5 * bias(x))
    whole, n = floats.nearest(x)
    with k.exact():
        r = (x - whole) * LN2
    return floats.scaled(1 + k.fma(r * r, _curve(r), r), n)


def expm1(x: Value) -> Value:
    n, p = _exp_parts(x)
    power = floats.two_to(clamp(n, -64, 64), x)
    with k.exact():
        return cases(x == 0, x, n > 64, exp(x), k.fma(power, p, power - 1))


def _log_parts(x: Value) -> tuple[Value, Value]:
    """e and f, such that |x| = 2**e (1 + f) and 1 + f is between √½ and √2."""
    places = digits(x) - 1
    bits = floats.normal_bits(x)
    root_half = ((bias(x) - 1) << places) + int((math.sqrt(2) - 1) * 2**places)
    e = ((bits >> 1) - (root_half >> 1)) >> (places - 1)
    with k.exact():
        return k.cast(k.cast(e, k.i32), x.type), floats.from_bits(bits - (e << places)) - 1


def _atanh_tail(s: Value, more: int = 0) -> Value:
    """2 atanh(s) / s - 2, for |s| < 0.172."""
    return s * s * polynomial(s * s, [2 / (2 * i + 3) for i in range(pick(s, 4, 10) + more)])


def _log_near_one(f: Value) -> Value:
    s = f / (2 + f)  # its error reaches only the smaller term
    with k.exact():
        return k.fma(-s, f - _atanh_tail(s), f)


def _log_edges(x: Value, result: Value) -> Value:
    return cases(floats.is_zero(x), -INF, k.signbit(x), NAN, isfinite(x), result, x)


def log(x: Value) -> Value:
    e, f = _log_parts(x)
    high, low = _ln2(x)
    with k.exact():
        return _log_edges(x, k.fma(e, high, k.fma(e, low, _log_near_one(f))))


def log2(x: Value) -> Value:
    e, f = _log_parts(x)
    return _log_edges(x, k.fma(_log_near_one(f), 1 / LN2, e))


def log10(x: Value) -> Value:
    """Exact for powers of ten, whose logarithms people round down."""
    high, low = _long_log(x)
    first, second = floats.pieces(Fraction("0.434294481903251827651128918916605082294397"), digits(x))
    product, error = floats.two_product(high, like(x, first))
    with k.exact():
        return _log_edges(x, product + (error + low * first + high * second))


def log1p(x: Value) -> Value:
    with k.exact():
        u = 1 + x
        lost = x - (u - 1)
    return cases(u == 1, x, (u > 0) & (u < 2.0 ** digits(x)), log(u) + lost / u, log(u))


def log1p_bend(x: Value) -> Value:
    """log1p(x) - x, for |x| < 0.29."""
    s = x / (2 + x)
    return s * (_atanh_tail(s, 1) - x)


def expm1_bend(x: Value) -> Value:
    """expm1(x) - x, for |x| < 0.34."""
    return x * x * _curve(x)


def _long_log(x: Value) -> tuple[Value, Value]:
    """log |x| in two parts, with about seven more bits than one float has."""
    e, f = _log_parts(x)
    high, low = _ln2(x)
    below, below_low = floats.two_sum(like(x, 2), f)
    s = f / below
    s_low = (floats.residual(f, s, below) - s * below_low) / below
    tail = k.fma(s, _atanh_tail(s, 1), 2 * s_low * (1 + s * s))
    with k.exact():
        total, error = floats.two_sum(e * high, 2 * s)
        return floats.two_sum(total, error + e * low + tail)


def exp_of_sum(high: Value, low: Value) -> Value:
    """exp(high + low), where low is what rounding took from high. Within little more than half a ULP."""
    inside = abs(high) < _limit(high)
    n, r, rest = _reduced(clamp(high, -_limit(high), _limit(high)))
    with k.exact():
        r, rest = floats.two_sum(r, rest + k.where(inside, low, 0.0))
        total, error = floats.two_sum(like(r, 1), r)
        return floats.scaled(total + k.fma(r * r, _curve(r), k.fma(rest, total, error)), n)


def pow(x: Number, y: Number) -> Value:
    """With all of C's special cases."""
    x, y = floats.alike(x, y)
    if not x.type.is_float:
        return _integer_power(x, y)
    high, low = _long_log(x)
    bounded = clamp(y, -(2.0**64), 2.0**64)
    product, error = floats.two_product(high, bounded)
    size = exp_of_sum(product, k.fma(low, bounded, error))
    size = k.where(floats.is_zero(x) | k.isinf(x), k.where(k.isinf(x) == (y > 0), like(x, INF), 0.0), size)
    undefined = k.isnan(x) | k.isnan(y) | ((x < 0) & isfinite(x) & ~floats.is_whole(y))
    return cases((x == 1) | (y == 0), 1.0, undefined, NAN, floats.negated_if(k.signbit(x) & floats.is_odd(y), size))


def _integer_power(x: Value, y: Value) -> Value:
    result, base, left = k.var(like(x, 1)), k.var(x), k.var(y)
    with k.forever():
        k.break_if(left.value <= 0)
        result.value *= k.where((left.value & 1) == 1, base.value, 1)
        base.value, left.value = base.value * base.value, left.value >> 1
    return k.where(y < 0, k.where(abs(x) == 1, k.where((y & 1) == 1, x, 1), 0), result.value)


def sigmoid(x: Value) -> Value:
    small = exp(-abs(x))
    return k.where(x < 0, small, 1.0) / (1 + small)


def tanh(x: Value) -> Value:
    size = abs(x)
    grown, far = expm1(2 * k.where(size > 20, 20.0, size)), size > 0.55
    ratio = k.where(far, 2.0, grown) / (grown + 2)
    return k.copysign(k.where(far, 1 - ratio, ratio), x)


def sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return k.copysign(k.where(abs(x) > 20, exp_scaled(abs(x), -1), 0.5 * (grown + grown / (grown + 1))), x)


def cosh(x: Value) -> Value:
    grown = expm1(abs(x))
    return k.where(abs(x) > 20, exp_scaled(abs(x), -1), 1 + 0.5 * grown * (grown / (grown + 1)))


def asinh(x: Value) -> Value:
    size = abs(x)
    far = size > 2.0**28
    result = log1p(k.where(far, size - 1, size + size * size / (1 + sqrt(k.fma(x, x, 1.0)))))
    return k.copysign(k.where(far, result + LN2, result), x)


def acosh(x: Value) -> Value:
    over, far = x - 1, x > 2.0**28
    result = log1p(k.where(far, over, over + sqrt(over * (x + 1))))
    return cases(x < 1, NAN, far, result + LN2, result)


def atanh(x: Value) -> Value:
    size = abs(x)
    return cases(size > 1, NAN, k.copysign(k.where(size == 1, INF, 0.5 * log1p(2 * size / (1 - size))), x))
