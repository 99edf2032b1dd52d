"""Circular functions of real numbers, and their inverses."""

from __future__ import annotations

import functools
import math
from fractions import Fraction

from torch_keel import lang as k
from torch_keel.lang import Number, Size, State, Value
from torch_keel.lang.maths import floats
from torch_keel.lang.maths.division import divide, sqrt
from torch_keel.lang.maths.fitting import Fit
from torch_keel.lang.maths.floats import NAN, bias, cases, digits, like, negated_if, pick, polynomial

_PLACES = 1400  # of π: enough to reduce the largest float64
_LEAD = 64  # zeros put before the digits of 2/π, for arguments that are not whole


@functools.cache
def _half_pi() -> Fraction:
    """π/2 = 1 + 1/3 (1 + 2/5 (1 + 3/7 ...))."""
    total = 0
    for n in range(_PLACES, 0, -1):
        total = (1 << _PLACES) + total * n // (2 * n + 1)
    return Fraction(total, 1 << _PLACES)


def _window(x: Value, start: Value, count: int) -> list[Value]:
    """`count` words of the digits of 2/π, from bit `start` on, the lowest first."""
    steps = pick(x, 3, 6)
    total = min(2**steps + count, (_PLACES - 64) // 32)
    bits = int(2 ** (32 * total - _LEAD) / _half_pi())
    words = [k.const(bits >> (32 * (total - 1 - i)), k.u32) for i in range(total)]
    for step in reversed(range(steps)):
        moves, last = ((start >> (5 + step)) & 1) == 1, len(words) - 1
        words = [k.where(moves, words[min(i + 2**step, last)], word) for i, word in enumerate(words[: 2**step + count])]
    shift = start & 31
    return [(words[i] << shift) | (words[i + 1] >> 1 >> (31 - shift)) for i in reversed(range(count))]


def _reduced_from_afar(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: multiplies, as integers, by just those digits of 2/π that matter modulo 4."""
    places, count = digits(x) - 1, pick(x, 3, 6)
    bits = floats.magnitude_bits(x)
    whole = k.cast((bits & ((1 << places) - 1)) | (1 << places), k.u64)
    window = _window(x, k.cast(bits >> places, k.i32) - bias(x) - places - 2 + _LEAD, count)
    product = [k.const(0, k.u64)] * count
    for i, limb in enumerate(pick(x, [whole], [whole & 0xFFFFFFFF, whole >> 32])):
        carry: Size = 0
        for j in range(count - i):
            total = limb * k.cast(window[j], k.u64) + product[i + j] + carry
            product[i + j], carry = total & 0xFFFFFFFF, total >> 32
    words = [k.cast(word, k.u32) for word in product]
    past_half = (words[-1] >> 29) & 1
    quadrant = k.cast((words[-1] >> 30) + past_half, k.i32)
    words = [word ^ (0 - past_half) for word in words]
    fraction = like(x, 0)
    for word in (*words[:-1], words[-1] & ((1 << 30) - 1)):
        fraction = k.fma(fraction, 2.0**-32, like(x, word))
    r = negated_if((past_half == 1) != (x < 0), fraction * (math.pi / 2**31))
    return negated_if(x < 0, quadrant), k.where(k.isinf(x), NAN, r)


def _reduced(x: Value) -> State:
    """n and r, such that x = n π/2 + r and |r| is at most about π/4."""
    whole, n = floats.nearest(x * (2 / math.pi))
    r = x
    with k.exact():
        for part in floats.pieces(_half_pi(), *pick(x, (12,) * 4, (33,) * 3)):
            r = k.fma(whole, -part, r)
    result = k.var((n, r))
    with k.when(abs(x) > pick(x, 6000.0, 1.5e6)):
        result.value = _reduced_from_afar(x)
    return result.value


def _turned(n: Value, r: Value) -> tuple[Value, Value]:
    """The sine and cosine of n π/2 + r."""
    square = r * r
    taylor = [(-1) ** (i // 2) / math.factorial(i) for i in range(pick(r, 11, 18))]
    sine = k.fma(r * square, polynomial(square, taylor[3::2]), r)
    cosine = polynomial(square, taylor[::2])
    sine, cosine = k.where((n & 1) == 1, (cosine, -sine), (sine, cosine))
    return negated_if((n & 2) == 2, sine), negated_if((n & 2) == 2, cosine)


def sincos(x: Value) -> tuple[Value, Value]:
    sine, cosine = _turned(*_reduced(x))
    return k.where(x == 0, x, sine), cosine


def sincospi(x: Value) -> tuple[Value, Value]:
    """The sine and cosine of πx."""
    with k.exact():
        x = x - 2 * k.native("round", x * 0.5)
        whole, n = floats.nearest(2 * x)
        r = (x - 0.5 * whole) * math.pi
    return _turned(n, r)


def sin(x: Value) -> Value:
    return sincos(x)[0]


def cos(x: Value) -> Value:
    return sincos(x)[1]


def tan(x: Value) -> Value:
    return divide(*sincos(x))


_atan_tail = Fit(lambda mp, s: (mp.atan(mp.sqrt(s)) / mp.sqrt(s) - 1) / s, 0, 1)


def atan2(y: Value, x: Number) -> Value:
    x = like(y, x)
    steep = abs(y) > abs(x)
    small, large = k.where(steep, (abs(x), abs(y)), (abs(y), abs(x)))
    t = cases(large == 0, 0.0, small == large, 1.0, divide(small, large))
    angle = k.fma(t * (t * t), _atan_tail(t * t), t)
    angle = k.where(steep, math.pi / 2 - angle, angle)
    return k.where(k.isnan(x) | k.isnan(y), NAN, k.copysign(k.where(k.signbit(x), math.pi - angle, angle), y))


def atan(x: Value) -> Value:
    return atan2(x, 1.0)


def asin(x: Value) -> Value:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return atan2(sqrt((1 - x) * (1 + x)), x)
