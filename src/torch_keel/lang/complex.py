"""Complex numbers, as pairs of traced scalars, so that general kernels take them unchanged."""

from __future__ import annotations

from typing import Any

from torch_keel.lang.types import Type, c64, c128, f32
from torch_keel.lang.values import Value, as_type, pure, type_of


class Complex:
    __slots__ = ("imag", "real")

    def __init__(self, real: Any, imag: Any) -> None:
        part = type_of(real, imag, 0.0)
        self.real: Value = as_type(real, part)
        self.imag: Value = as_type(imag, part)

    @property
    def type(self) -> Type:
        return c64 if self.real.type is f32 else c128

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def _lift(self, other: Any) -> Complex:
        if isinstance(other, Complex):
            return other
        real, imag = (other.real, other.imag) if isinstance(other, complex) else (other, 0.0)
        return Complex(as_type(real, self.real.type), imag)

    def __add__(self, other: Any) -> Complex:
        other = self._lift(other)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Any) -> Complex:
        other = self._lift(other)
        return Complex(self.real - other.real, self.imag - other.imag)

    def __rsub__(self, other: Any) -> Complex:
        return self._lift(other) - self

    def __mul__(self, other: Any) -> Complex:
        if not isinstance(other, Complex | complex):
            return Complex(self.real * other, self.imag * other)
        z = self._lift(other)
        return Complex(self.real * z.real - self.imag * z.imag, self.real * z.imag + self.imag * z.real)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Complex:
        if not isinstance(other, Complex | complex):
            return Complex(self.real / other, self.imag / other)
        # Smith's method: dividing through by the larger part keeps the squares from overflowing.
        z = self._lift(other)
        wide, zero = abs(z.real) >= abs(z.imag), z == 0

        def pick(flag: Value, a: Value, b: Value) -> Value:
            return pure("select", a.type, flag, a, b)

        large, small = pick(wide, z.real, z.imag), pick(wide, z.imag, z.real)
        ratio = small / large
        scale = large + small * ratio
        real = pick(wide, self.real + self.imag * ratio, self.real * ratio + self.imag)
        imag = pick(wide, self.imag - self.real * ratio, self.imag * ratio - self.real)
        scale = pick(zero, abs(z.real), scale)
        return Complex(pick(zero, self.real, real) / scale, pick(zero, self.imag, imag) / scale)

    def __rtruediv__(self, other: Any) -> Complex:
        return self._lift(other) / self

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __eq__(self, other: Any) -> Any:
        other = self._lift(other)
        return (self.real == other.real) & (self.imag == other.imag)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(self.real)
