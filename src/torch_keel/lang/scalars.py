"""Conversions, selection, and the operations that every device does exactly or nearly so."""

from __future__ import annotations

from typing import Any, overload

from torch_keel.lang.target import KernelError
from torch_keel.lang.trace import current
from torch_keel.lang.types import Type, boolean, f32, f64, i32, signed, u32, u64, unsigned
from torch_keel.lang.values import Complex, Condition, Number, Numbers, Size, Value, as_type, const, pure, type_of

# The device's own functions. Vulkan promises little about the last two.
_NATIVE: dict[Type, tuple[str, ...]] = {f64: ("floor", "ceil", "trunc", "round", "sqrt", "rsqrt")}
_NATIVE[f32] = (*_NATIVE[f64], "exp2", "log2")


def cast(x: Number | complex, type_: Type) -> Value:
    """Converts a number. A float outside an integer type's range gives an undefined value."""
    if isinstance(x, int | float | complex):
        return const(x, type_)
    if x.type is type_:
        return x
    if type_ is boolean:
        return x != 0
    if type_.is_complex:
        return Complex(cast(x.real, type_.real), cast(x.imag if x.type.is_complex else 0.0, type_.real))
    if isinstance(x, Complex):
        return cast(x.real, type_)
    if x.type is boolean:
        return where(x, const(1, type_), const(0, type_))
    if x.op == "const" and x.type.is_integer:
        return const(x.detail, type_)
    return pure("convert", type_, x)


def bitcast(x: Value, type_: Type) -> Value:
    if x.type.bits != type_.bits:
        raise KernelError(f"cannot read the bits of {x.type} as {type_}")
    return x if x.type is type_ else pure("bitcast", type_, x)


@overload
def where(condition: Condition, a: Number, b: Number) -> Value: ...
@overload
def where(condition: Condition, a: Numbers, b: Numbers) -> tuple[Value, ...]: ...
def where(condition: Condition, a: Any, b: Any) -> Value | tuple[Value, ...]:
    """Picks a or b, which may be tuples alike. Both are computed. A Python bool gives one of them as it is."""
    if isinstance(condition, bool):
        return a if condition else b
    if isinstance(a, (tuple, list)):
        return tuple(where(condition, x, y) for x, y in zip(a, b, strict=True))
    type_ = type_of(a, b)
    if type_.is_complex:
        a, b = cast(a, type_), cast(b, type_)
        return Complex(where(condition, a.real, b.real), where(condition, a.imag, b.imag))
    return pure("select", type_, as_type(condition, boolean), as_type(a, type_), as_type(b, type_))


def _alike(op: str, *xs: Number) -> Value:
    type_ = type_of(*xs)
    return pure(op, type_, *(as_type(x, type_) for x in xs))


def fma(a: Number, b: Number, c: Number) -> Value:
    """a * b + c. For floats it is one instruction, though Vulkan lets a driver round twice."""
    type_ = type_of(a, b, c)
    if type_.is_float:
        return pure("fma", type_, *(as_type(x, type_) for x in (a, b, c)), detail=current().exact)
    return c | (as_type(a, type_) & b) if type_ is boolean else as_type(a * b + c, type_)


@overload
def least(a: int, b: int) -> int: ...
@overload
def least(a: Value, b: Number) -> Value: ...
@overload
def least(a: Number, b: Value) -> Value: ...
def least(a: Number, b: Number) -> Number:
    """The smaller. With a NaN, the result is either: see `minimum`."""
    return _alike("min", a, b) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)


@overload
def greatest(a: int, b: int) -> int: ...
@overload
def greatest(a: Value, b: Number) -> Value: ...
@overload
def greatest(a: Number, b: Value) -> Value: ...
def greatest(a: Number, b: Number) -> Number:
    return _alike("max", a, b) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)


def minimum(a: Value, b: Number) -> Value:
    """The smaller, or NaN if either is."""
    type_ = type_of(a, b)
    if type_ is boolean:
        return a & b
    return where((a < b) | isnan(as_type(a, type_)), a, b) if type_.is_float else least(a, b)


def maximum(a: Value, b: Number) -> Value:
    type_ = type_of(a, b)
    if type_ is boolean:
        return a | b
    return where((a > b) | isnan(as_type(a, type_)), a, b) if type_.is_float else greatest(a, b)


def _magnitude(x: Value) -> tuple[Value, int]:
    """A float's bits without the sign, and those of infinity. `x != x` would not do: drivers fold it away."""
    infinity = 0x7F800000 if x.type is f32 else 0x7FF << 52
    return bitcast(x, unsigned(x.type)) & ((1 << (x.type.bits - 1)) - 1), infinity


def isnan(x: Value) -> Value:
    if isinstance(x, Complex):
        return isnan(x.real) | isnan(x.imag)
    if not x.type.is_float:
        return const(False, boolean)
    bits, infinity = _magnitude(x)
    return bits > infinity


def isinf(x: Value) -> Value:
    if isinstance(x, Complex):
        return isinf(x.real) | isinf(x.imag)
    if not x.type.is_float:
        return const(False, boolean)
    bits, infinity = _magnitude(x)
    return bits == infinity


def signbit(x: Value) -> Value:
    return bitcast(x, signed(x.type)) < 0


def copysign(magnitude: Number, sign: Value) -> Value:
    bits, _ = _magnitude(as_type(magnitude, sign.type))
    return bitcast(bits | (bitcast(sign, bits.type) & (1 << (sign.type.bits - 1))), sign.type)


def conj(x: Value) -> Value:
    return x.conj() if isinstance(x, Complex) else x


def native(name: str, x: Value) -> Value:
    """One of the device's own functions; `round` goes to even. Ops use `lang.maths`, which is accurate."""
    if name not in _NATIVE.get(x.type, ()):
        raise KernelError(f"there is no native {name} of {x.type}")
    return pure(name, x.type, x)


def multiply_high(a: Size, b: Size) -> Value:
    """The upper half of the product of two u32."""
    return pure("multiply_high", u32, as_type(a, u32), as_type(b, u32))


def highest_bit(x: Value) -> Value:
    """The position of the highest set bit as an i32, or -1 for zero."""
    if x.type.bits == 64:
        high = cast(cast(x, u64) >> 32, u32)
        return where(high != 0, highest_bit(high) + 32, highest_bit(cast(x, u32)))
    return pure("highest_bit", i32, cast(x, u32))


def count_bits(x: Value) -> Value:
    if x.type.bits == 64:
        return count_bits(cast(cast(x, u64) >> 32, u32)) + count_bits(cast(x, u32))
    return pure("count_bits", i32, cast(x, u32))
