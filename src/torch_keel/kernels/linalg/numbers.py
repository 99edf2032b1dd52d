"""Arithmetic that reads the same for real and complex numbers."""

from __future__ import annotations

from typing import Any

from torch_keel import lang as k


def real(x: Any) -> Any:
    return x.real if isinstance(x, k.Complex) else x


def squared(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if isinstance(x, k.Complex) else x * x


def rough_size(x: Any) -> Any:
    """What LAPACK compares to choose a pivot."""
    return abs(x.real) + abs(x.imag) if isinstance(x, k.Complex) else abs(x)


def epsilon(type_: k.Type) -> float:
    return 2.0**-23 if type_.real is k.f32 else 2.0**-52


def quotient(x: Any, y: Any) -> Any:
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
        if isinstance(y, k.Complex):
            rough = x / y
            better = rough + (x - rough * y) / y
        else:
            inverse = 1.0 / y
            rough = x * inverse
            better = k.fma(k.fma(-rough, y, x), inverse, rough)
    return k.where(k.isnan(better), rough, better)
