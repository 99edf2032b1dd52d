"""Traced scalars and their operators."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from typing import Any

from torch_keel.lang.ir import Node
from torch_keel.lang.target import KernelError, UnsupportedError
from torch_keel.lang.trace import current
from torch_keel.lang.types import Type, boolean, f32, f64, i32, i64

_INTEGERS, _NUMBERS, _BITS = ("int", "uint"), ("int", "uint", "float"), ("int", "uint", "bool")
_FOLDS: dict[str, Callable[[int, int], int]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_FLOAT32_EDGE = 2.0**128 - 2.0**103  # from here up, rounding gives infinity


def emit(op: str, type_: Type | None, *args: Node, detail: Any = None) -> Value:
    """Appends a node that has an effect, or that depends on memory."""
    trace = current()
    for arg in args:
        if arg.block is not None and not arg.block.open:
            raise KernelError("a value is used outside the block that made it: carry it out in a `var`")
    if type_ is f64 and "float64" not in trace.target.features:
        raise UnsupportedError("this device has no float64")
    node = Value(op, type_, args, detail, trace.block)
    trace.block.nodes.append(node)
    return node


def pure(op: str, type_: Type, *args: Node, detail: Any = None) -> Value:
    """Appends a node that depends on its arguments alone, unless the same one is in reach."""
    known = current().known
    key = (op, type_, detail, *map(id, args))
    found: Value | None = known.get(key)
    if found is None or not (found.block and found.block.open):
        found = known[key] = emit(op, type_, *args, detail=detail)
    return found


def fit(number: Any, type_: Type) -> Any:
    """A Python number brought into a type's range, as C would convert it."""
    if type_.is_float:
        number = float(number)
        return math.copysign(math.inf, number) if type_.bits == 32 and abs(number) >= _FLOAT32_EDGE else number
    if type_ is boolean:
        return bool(number)
    half = 1 << (type_.bits - 1) if type_.kind == "int" else 0
    return (int(number) + half) % (1 << type_.bits) - half


def const(number: Any, type_: Type) -> Any:
    if type_.is_complex:
        from torch_keel.lang.complex import Complex

        return Complex(const(number.real, type_.real), const(number.imag, type_.real))
    if type_ is f64 and "float64" not in current().target.features:
        raise UnsupportedError("this device has no float64")
    number = fit(number, type_)
    key = ("const", type_, struct.pack("d", number) if type_.is_float else number)
    known = current().known
    if key not in known:
        known[key] = Value("const", type_, (), number, None)
    return known[key]


def as_type(x: Any, type_: Type) -> Any:
    """`x` as a value of the type. Only Python numbers, and i32 to i64, convert unasked."""
    if isinstance(x, bool | int) or (isinstance(x, float | complex) and (type_.is_float or type_.is_complex)):
        return const(x, type_)
    have = getattr(x, "type", None)
    if have is type_:
        return x
    if have is i32 and type_ is i64:
        return const(x.detail, i64) if x.op == "const" else pure("convert", i64, x)
    raise KernelError(f"expected {type_}, got {have or repr(x)}: use `cast`")


def type_of(*xs: Any) -> Type:
    """The type in which some values and Python numbers meet."""
    types = [x.type for x in xs if hasattr(x, "type")]
    if types:
        return max(types, key=lambda each: (each.is_complex, each.bits))  # type: ignore[no-any-return]
    if all(isinstance(x, bool) for x in xs):
        return boolean
    return f32 if any(isinstance(x, float) for x in xs) else current().index


def _known(x: Value) -> int | None:
    return x.detail if x.op == "const" and not x.type.is_float else None


def _simplified(op: str, a: Value, b: Value) -> Any:
    """Index arithmetic is full of zeros and ones; dropping them here keeps kernels quick to compile."""
    left, right = _known(a), _known(b)
    if a.type is boolean:
        if op == "xor" or (left is None and right is None):
            return None
        constant, other = (a, b) if left is not None else (b, a)
        return other if constant.detail == (op == "and") else constant
    if left is not None and right is not None and op in _FOLDS:
        return const(_FOLDS[op](left, right), a.type)
    if (right == 0 and op in ("add", "sub", "or", "xor")) or (right == 1 and op in ("mul", "udiv")):
        return a
    if (left == 0 and op in ("add", "or", "xor")) or (left == 1 and op == "mul"):
        return b
    if op == "and" and right is not None:
        start, past = (a.args[0], _known(a.args[1])) if a.op == "add" else (a, 0)  # type: ignore[arg-type]
        if past is not None and 0 <= right < current().multiples.get(id(start), 0):
            return const(past & right, a.type)
    if (op == "mul" and 0 in (left, right)) or (op == "umod" and right == 1):
        return const(0, a.type)
    return None


def _binary(op: str, kinds: tuple[str, ...], swapped: bool = False, compares: bool = False) -> Any:
    def method(self: Value, other: Any) -> Any:
        if not isinstance(other, Value | int | float):
            return NotImplemented
        type_ = type_of(self, other)
        if type_.kind not in kinds:
            raise KernelError(f"`{op}` is not defined for {type_}")
        a, b = as_type(self, type_), as_type(other, type_)
        if swapped:
            a, b = b, a
        if compares:
            return pure(op, boolean, a, b)
        if type_.is_float:
            return pure(op, type_, a, b, detail=current().exact)
        simple = _simplified(op, a, b)
        return pure(op, type_, a, b) if simple is None else simple

    return method


def _shift(op: str, swapped: bool = False) -> Any:
    def method(self: Value, other: Any) -> Any:
        a, count = (as_type(other, self.type), self) if swapped else (self, other)
        count = const(count, i32) if isinstance(count, int) else count
        if not (a.type.is_integer and count.type.is_integer):
            raise KernelError(f"cannot shift {a.type} by {count.type}")
        bits = _known(count)
        if op == "shr" and a.op == "add" and bits and a.args[1].op == "const":
            # Neighbours in an aligned run then share what is computed from their run's number, such as random bits.
            if 0 <= a.args[1].detail < min(1 << bits, current().multiples.get(id(a.args[0]), 0)):
                a = a.args[0]
        return a if bits == 0 else pure(op, a.type, a, count)

    return method


class Value(Node):
    """A scalar in a kernel.

    `//` and `%` are for integers that are not negative. `/` is the device's own, within 2.5 ULP.
    A shift by the type's width or more is undefined. `&`, `|` and `~` serve for booleans.
    """

    __slots__ = ()

    __add__, __radd__ = _binary("add", _NUMBERS), _binary("add", _NUMBERS, True)
    __sub__, __rsub__ = _binary("sub", _NUMBERS), _binary("sub", _NUMBERS, True)
    __mul__, __rmul__ = _binary("mul", _NUMBERS), _binary("mul", _NUMBERS, True)
    __truediv__, __rtruediv__ = _binary("div", ("float",)), _binary("div", ("float",), True)
    __floordiv__, __rfloordiv__ = _binary("udiv", _INTEGERS), _binary("udiv", _INTEGERS, True)
    __mod__, __rmod__ = _binary("umod", _INTEGERS), _binary("umod", _INTEGERS, True)
    __and__, __rand__ = _binary("and", _BITS), _binary("and", _BITS, True)
    __or__, __ror__ = _binary("or", _BITS), _binary("or", _BITS, True)
    __xor__, __rxor__ = _binary("xor", _BITS), _binary("xor", _BITS, True)
    __lshift__, __rlshift__ = _shift("shl"), _shift("shl", True)
    __rshift__, __rrshift__ = _shift("shr"), _shift("shr", True)
    __lt__, __gt__ = _binary("lt", _NUMBERS, False, True), _binary("lt", _NUMBERS, True, True)
    __le__, __ge__ = _binary("le", _NUMBERS, False, True), _binary("le", _NUMBERS, True, True)
    __eq__ = _binary("eq", (*_NUMBERS, "bool"), False, True)
    __ne__ = _binary("ne", (*_NUMBERS, "bool"), False, True)
    __hash__ = object.__hash__

    def __divmod__(self, other: Any) -> Any:
        if not isinstance(other, Value | int):
            return NotImplemented
        quotient = self // other
        return quotient, self - quotient * other

    def __neg__(self) -> Value:
        if self.type.kind not in _NUMBERS:
            raise KernelError(f"cannot negate {self.type}")
        return pure("neg", self.type, self)

    def __invert__(self) -> Value:
        if self.type.kind not in _BITS:
            raise KernelError(f"`~` is not defined for {self.type}")
        return pure("not", self.type, self)

    def __abs__(self) -> Value:
        return pure("abs", self.type, self) if self.type.kind in ("int", "float") else self

    def __bool__(self) -> bool:
        raise KernelError("a kernel's value is not known while tracing: use `when`, `where`, `&` or `|`")

    def __repr__(self) -> str:
        return f"<{self.type} {self.op}>"
