"""Traced numbers, real and complex, and their operators."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from torch_keel.lang.ir import Block, Node
from torch_keel.lang.target import KernelError, UnsupportedError
from torch_keel.lang.trace import current
from torch_keel.lang.types import Type, boolean, c64, c128, f32, f64, i32, i64

_INTEGERS, _NUMBERS, _BITS = ("int", "uint"), ("int", "uint", "float"), ("int", "uint", "bool")
_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_}
_FLOAT32_EDGE = 2.0**128 - 2.0**103  # from here up, rounding gives infinity
_NOWHERE = Block()  # a Complex's block. It is closed, so that `emit` refuses one as an argument at no extra cost.
_NOWHERE.open = False


def emit(op: str, type_: Type | None, *args: Node, detail: object = None) -> Value:
    """Appends a node that has an effect, or that depends on memory."""
    trace = current()
    for arg in args:
        if arg.block is not None and not arg.block.open:
            if arg.block is _NOWHERE:
                raise KernelError(f"`{op}` is not defined for {arg.type}")
            raise KernelError("a value is used outside the block that made it: carry it out in a `var`")
    if type_ is f64 and "float64" not in trace.target.features:
        raise UnsupportedError("this device has no float64")
    node = Value(op, type_, args, detail, trace.block)
    trace.block.nodes.append(node)
    return node


def pure(op: str, type_: Type, *args: Node, detail: object = None) -> Value:
    """Appends a node that depends on its arguments alone, unless the same one is in reach."""
    known = current().known
    key = (op, type_, detail, *map(id, args))
    found = known.get(key)
    if found is None or not found.block.open:
        found = known[key] = emit(op, type_, *args, detail=detail)
        found.is_pure = True
    return found


def fit(number: Any, type_: Type) -> int | float:
    """A Python number brought into a type's range, as C would convert it."""
    if type_.is_float:
        number = float(number)
        return math.copysign(math.inf, number) if type_.bits == 32 and abs(number) >= _FLOAT32_EDGE else number
    if type_ is boolean:
        return bool(number)
    half = 1 << (type_.bits - 1) if type_.kind == "int" else 0
    return (int(number) + half) % (1 << type_.bits) - half


def const(number: complex, type_: Type) -> Value:
    """A Python number as a value of the type."""
    if type_.is_complex:
        return Complex(const(number.real, type_.real), const(number.imag, type_.real))
    trace = current()
    if type_ is f64 and "float64" not in trace.target.features:
        raise UnsupportedError("this device has no float64")
    number = fit(number, type_)
    key = (type_, struct.pack("d", number) if type_.is_float else number)  # by its bits: -0.0 is not 0.0
    if key not in trace.constants:
        trace.constants[key] = Value("const", type_, (), number, None)
    return trace.constants[key]


def as_type(x: Number | complex, type_: Type) -> Value:
    """`x` as a value of the type. Only Python numbers, and i32 to i64, convert unasked."""
    if isinstance(x, int) or (isinstance(x, (float, complex)) and (type_.is_float or type_.is_complex)):
        return const(x, type_)
    if isinstance(x, Value):
        if x.type is type_:
            return x
        if x.type is i32 and type_ is i64:
            return const(x.detail, i64) if x.op == "const" else pure("convert", i64, x)
    raise KernelError(f"expected {type_}, got {getattr(x, 'type', repr(x))}: use `cast`")


def as_index(x: Size) -> Value:
    """A value of any integer type, or a Python integer as an index."""
    index = const(x, current().index) if isinstance(x, int) else x
    if not (isinstance(index, Value) and index.type.is_integer):
        raise KernelError(f"an index must be an integer, not {getattr(x, 'type', repr(x))}")
    return index


def type_of(*xs: Number | complex) -> Type:
    """The type in which some values and Python numbers meet: complex before real, then the widest, then the first."""
    best = None
    for x in xs:
        if isinstance(x, Value) and (best is None or x.type.rank > best.rank):
            best = x.type
    if best:
        return best
    if all(isinstance(x, bool) for x in xs):
        return boolean
    return f32 if any(isinstance(x, float) for x in xs) else current().index


def _known(x: Value) -> int | None:
    return x.detail if x.op == "const" and not x.type.is_float else None


def _simplified(op: str, a: Value, b: Value) -> Value | None:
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
        start, past = (a.args[0], _known(a.args[1])) if a.op == "add" else (a, 0)
        if past is not None and 0 <= right < current().multiples.get(id(start), 0):
            return const(past & right, a.type)
    if (op == "mul" and 0 in (left, right)) or (op == "umod" and right == 1):
        return const(0, a.type)
    return None


def _binary(
    op: str, kinds: tuple[str, ...], swapped: bool = False, compares: bool = False
) -> Callable[[Value, Number], Value]:
    def method(self: Value, other: Number) -> Value:
        if not isinstance(other, (Value, int, float)):
            return NotImplemented
        type_ = other.type if isinstance(other, Value) and other.type.rank > self.type.rank else self.type
        if type_.kind not in kinds:
            raise KernelError(f"`{op}` is not defined for {type_}")
        a, b = self if self.type is type_ else as_type(self, type_), as_type(other, type_)
        if swapped:
            a, b = b, a
        if compares:
            return pure(op, boolean, a, b)
        if type_.is_float:
            return pure(op, type_, a, b, detail=current().exact)
        simple = _simplified(op, a, b)
        return pure(op, type_, a, b) if simple is None else simple

    return method


def _shift(op: str, swapped: bool = False) -> Callable[[Value, Size], Value]:
    def method(self: Value, other: Size) -> Value:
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
    """A number in a kernel, which is not known while tracing. Its operators add nodes to the kernel.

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
    __eq__ = _binary("eq", (*_NUMBERS, "bool"), False, True)  # type: ignore[assignment]
    __ne__ = _binary("ne", (*_NUMBERS, "bool"), False, True)  # type: ignore[assignment]
    __hash__ = object.__hash__

    @property
    def real(self) -> Value:
        return self

    @property
    def imag(self) -> Value:
        return const(0, self.type)

    def __divmod__(self, other: Size) -> tuple[Value, Value]:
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
        return self if self.type.kind in ("uint", "bool") else pure("abs", self.type, self)

    def __bool__(self) -> bool:
        raise KernelError("a kernel's value is not known while tracing: use `when`, `where`, `&` or `|`")

    def __repr__(self) -> str:
        return f"<{self.type} {self.op}>"


# What kernels are annotated with, beside Value. A Python number is known while tracing, and costs nothing at run time.
Size = Value | int  # an index, a size or a stride
Number = Value | int | float  # what arithmetic and stores take
Condition = Value | bool
Values = Sequence[Value]
Sizes = Sequence[Size]
Numbers = Sequence[Number]


class Complex(Value):
    """A complex number, as a pair of real values, so that general kernels take it unchanged. The IR has only those."""

    __slots__ = ("imag", "real")
    real: Value
    imag: Value

    def __init__(self, real: Number, imag: Number) -> None:
        part = type_of(real, imag, 0.0)
        self.real, self.imag = as_type(real, part), as_type(imag, part)
        super().__init__("complex", c64 if part is f32 else c128, (), None, _NOWHERE)

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def _lift(self, other: Number | complex) -> Complex:
        if isinstance(other, Complex):
            return other
        real, imag = (other.real, other.imag) if isinstance(other, complex) else (other, 0.0)
        return Complex(as_type(real, self.real.type), imag)

    def __add__(self, other: Number | complex) -> Complex:
        other = self._lift(other)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Number | complex) -> Complex:
        other = self._lift(other)
        return Complex(self.real - other.real, self.imag - other.imag)

    def __rsub__(self, other: Number | complex) -> Complex:
        return self._lift(other) - self

    def __mul__(self, other: Number | complex) -> Complex:
        if not isinstance(other, Complex | complex):
            return Complex(self.real * other, self.imag * other)
        z = self._lift(other)
        return Complex(self.real * z.real - self.imag * z.imag, self.real * z.imag + self.imag * z.real)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Number | complex) -> Complex:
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

    def __rtruediv__(self, other: Number | complex) -> Complex:
        return self._lift(other) / self

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __eq__(self, other: Number | complex) -> Value:  # type: ignore[override]
        other = self._lift(other)
        return (self.real == other.real) & (self.imag == other.imag)

    def __ne__(self, other: Number | complex) -> Value:  # type: ignore[override]
        return ~(self == other)

    __hash__ = object.__hash__
