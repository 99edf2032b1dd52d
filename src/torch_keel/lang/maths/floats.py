"""What the functions are built from: a float's parts, sums and products without error, and polynomials."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeVar

from torch_keel import lang as k
from torch_keel.lang import Number, State, Value
from torch_keel.lang.values import type_of

INF, NAN = math.inf, math.nan

Thing = TypeVar("Thing")
Picked = TypeVar("Picked", Value, State)


def pick(x: Value, single: Thing, double: Thing) -> Thing:
    """One of two things, by the precision of x."""
    return single if x.type.real is k.f32 else double


def digits(x: Value) -> int:
    return pick(x, 24, 53)


def bias(x: Value) -> int:
    return pick(x, 127, 1023)


def epsilon(x: Value) -> float:
    return 2.0 ** (1 - digits(x))


def like(x: Value, number: Number) -> Value:
    """A number, or a value, in the type of x."""
    return k.cast(number, x.type)


def alike(a: Number, b: Number) -> tuple[Value, Value]:
    """Both in the type of a, or in that of b if a is a Python number."""
    type_ = a.type if isinstance(a, Value) else type_of(b)
    return k.cast(a, type_), k.cast(b, type_)


def magnitude_bits(x: Value) -> Value:
    return k.bitcast(x, k.signed(x.type)) & ((1 << (x.type.bits - 1)) - 1)


def from_bits(bits: Value) -> Value:
    return k.bitcast(bits, k.f32 if bits.type.bits == 32 else k.f64)


def isfinite(x: Value) -> Value:
    if isinstance(x, k.Complex):
        return isfinite(x.real) & isfinite(x.imag)
    return magnitude_bits(x) < ((2 * bias(x) + 1) << (digits(x) - 1)) if x.type.is_float else k.const(True, k.boolean)


def is_zero(x: Value) -> Value:
    """False for a denormal, which `x == 0` may not be."""
    return magnitude_bits(x) == 0


def floor(x: Value) -> Value:
    return k.native("floor", x) if x.type.is_float else x


def is_whole(x: Value) -> Value:
    return floor(x) == x


def is_odd(x: Value) -> Value:
    return is_whole(x) & ~is_whole(x * 0.5)


def negated_if(condition: Value, x: Value) -> Value:
    return k.where(condition, -x, x)


def clamp(x: Value, low: Number, high: Number) -> Value:
    """Keeps a NaN in x."""
    return k.where(x < low, low, k.where(x > high, high, x))


def cases(*arms: Number) -> Value:
    """`cases(condition, value, condition, value, ..., other)`: the first value whose condition holds."""
    return k.where(k.cast(arms[0], k.boolean), arms[1], arms[2] if len(arms) == 3 else cases(*arms[2:]))


def branch(condition: Value, then: Callable[[], Picked], other: Callable[[], Picked]) -> Picked:
    """Like `where`, for values too dear to compute unless they are wanted."""
    with k.when(condition):
        result = k.var(then())
    with k.otherwise():
        result.value = other()
    return result.value


def two_to(n: Value, x: Value) -> Value:
    """2**n in the type of x, for an integer n that gives a normal number."""
    return from_bits(k.cast(n + bias(x), k.signed(x.type)) << (digits(x) - 1))


def scaled(x: Value, n: Value) -> Value:
    """x * 2**n, for n up to twice the largest exponent either way."""
    half = n >> 1
    with k.exact():
        return x * two_to(half, x) * two_to(n - half, x)


def normal_bits(x: Value) -> Value:
    """The bits of |x|. A denormal gets its leading one, and an exponent field below zero."""
    bits, places = magnitude_bits(x), digits(x) - 1
    lifted = k.bitcast(k.cast(bits, x.type), bits.type) - ((bias(x) + places - 1) << places)
    return k.where(bits < (1 << places), lifted, bits)


def frexp(x: Value) -> tuple[Value, Value]:
    bits, places = normal_bits(x), digits(x) - 1
    fraction = from_bits((bits & ((1 << places) - 1)) | ((bias(x) - 1) << places))
    plain = isfinite(x) & ~is_zero(x)
    return k.where(plain, k.copysign(fraction, x), x), k.where(plain, k.cast(bits >> places, k.i32) - bias(x) + 1, 0)


def nearest(x: Value) -> tuple[Value, Value]:
    """The nearest whole number to a small x, as a float and as an i32. GPUs add faster than they convert."""
    shift = 1.5 * 2.0 ** (digits(x) - 1)
    with k.exact():
        moved = x + shift
        whole = moved - shift
    return whole, k.cast(k.bitcast(moved, k.signed(x.type)), k.i32) - pick(x, 0x4B400000, 0)


def halves(x: Value) -> tuple[Value, Value]:
    """Two numbers that add up to x, so short that their products are exact: `fma` may round twice."""
    cut = (digits(x) + 1) // 2
    high = from_bits((k.bitcast(x, k.signed(x.type)) + pick(x, 0, 1 << (cut - 1))) & -(1 << cut))
    with k.exact():
        return high, x - high


def residual(c: Value, a: Value, b: Value) -> Value:
    """c - a * b without the product's rounding, where the two are close."""
    (a1, a2), (b1, b2) = halves(a), halves(b)
    with k.exact():
        return k.fma(-a2, b2, k.fma(-a2, b1, k.fma(-a1, b2, k.fma(-a1, b1, c))))


def two_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded product, and what it lacks."""
    with k.exact():
        product = a * b
    return product, -residual(product, a, b)


def two_sum(large: Value, small: Value) -> tuple[Value, Value]:
    """The rounded sum, and what it lacks. The first number must be the larger, or zero."""
    with k.exact():
        total = large + small
        return total, small - (total - large)


def pieces(constant: Fraction, *widths: int) -> list[float]:
    """A constant near 1 as a sum of short numbers and a last, full one. A short one's multiples are exact."""
    parts, places = [], -1
    for width in widths:
        places += width
        parts.append(Fraction(round(constant * 2**places), 2**places))
        constant -= parts[-1]
    return [*map(float, parts), float(constant)]


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = k.fma(total, x, coefficient)
    return total
