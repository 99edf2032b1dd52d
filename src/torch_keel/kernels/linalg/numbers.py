"""Arithmetic that reads the same for real and complex numbers."""

from __future__ import annotations

from torch_keel import lang as k
from torch_keel.lang import State, Value, Values, maths


def squared(x: Value) -> Value:
    return x.real * x.real + x.imag * x.imag if isinstance(x, k.Complex) else x * x


def rough_size(x: Value) -> Value:
    """What LAPACK compares to choose a pivot."""
    return abs(x.real) + abs(x.imag) if isinstance(x, k.Complex) else abs(x)


def epsilon(type_: k.Type) -> float:
    return 2.0**-23 if type_.real is k.f32 else 2.0**-52


def quotient(x: Value, y: Value) -> Value:
    """x / y, corrected by its remainder, so that equal rows cancel exactly and a singular matrix is seen to be one.

    Many quotients by one divisor share its reciprocal.
    """
    if isinstance(x, k.Complex) and not isinstance(y, k.Complex):
        return k.Complex(quotient(x.real, y), quotient(x.imag, y))
    # At either end of the range a number has no reciprocal.
    size, edge = rough_size(y), 2.0 ** (100 if y.type.real is k.f32 else 1000)
    scale = k.where(size > edge, 2.0**-8, k.where(size < 1 / edge, k.const(2.0**60, size.type), 1.0))
    with k.exact():
        x, y = x * scale, y * scale
        if y.type.is_complex:
            rough = x / y
            better = rough + (x - rough * y) / y
        else:
            inverse = 1.0 / y
            rough = x * inverse
            better = k.fma(k.fma(-rough, y, x), inverse, rough)
    return k.where(k.isnan(better), rough, better)


def pivot_key(x: Value) -> Value:
    """A candidate's size as bits, so that NaN wins and is not passed over for a zero."""
    return k.bitcast(rough_size(x), k.signed(x.type.real))


def first_largest(a: Values, b: Values) -> State:
    """Of two pairs of a key and a row, the one with the larger key, or else with the earlier row."""
    return k.where((a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1])), a, b)


def multiplier(x: Value, pivot: Value) -> Value:
    return quotient(x, k.where(pivot == 0, 1.0, pivot))


def root_and_inverse(x: Value) -> tuple[Value, Value, Value]:
    """√x, 1 / √x and whether x is positive. If not, x stands for its root, which marks Cholesky's failure."""
    x = x.real
    positive = (x > 0) & ~k.isnan(x)
    root = k.where(positive, maths.sqrt(x), x)
    return root, quotient(k.const(1, x.type), k.where(positive, root, 1.0)), positive
