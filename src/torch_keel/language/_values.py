"""Numbers in a kernel, whose operators mean what Python's do."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import torch

from torch_keel import lang as k
from torch_keel.bridge.dtypes import DTYPES, element_of
from torch_keel.lang import maths
from torch_keel.language._state import Extent, state

Number: TypeAlias = "Value | complex"
Integer: TypeAlias = "Value | int"
Operator: TypeAlias = "Callable[[Value, Number], Value]"

_RANGES = {k.i32: (-(2**31), 2**31), k.u32: (0, 2**32), k.i64: (-(2**63), 2**63), k.u64: (0, 2**64)}
_MOST_PRODUCTS = 16  # a higher power of a float goes through the logarithm


def has_ended(x: Value) -> bool:
    """Whether the block that made it has."""
    parts = (x._node.real, x._node.imag) if x._node.type.is_complex else (x._node,)
    return any(part.block is not None and not part.block.open for part in parts)


def unwrapped(x: object) -> Any:
    """The traced number inside a value, or a Python number itself."""
    if isinstance(x, Value):
        if has_ended(x):
            raise k.KernelError(
                "this value was made inside a `kl.when` or a loop that has ended. To carry it out, write "
                "`v = kl.var(0.0)` before the block, and assign `v.value` inside"
            )
        return x._node
    if isinstance(x, int | float | complex):
        return x
    if isinstance(x, torch.Tensor):
        raise k.KernelError("a kernel cannot use a tensor from outside: pass it as an argument")
    if isinstance(x, tuple):
        raise k.KernelError("expected a number, but got a tuple. Unpack it, as in `(i,) = kl.position()`")
    raise k.KernelError(getattr(x, "_not_a_number", f"expected a number, but got {type(x).__name__}"))


def common_type(*xs: Any) -> k.Type:
    """Where traced and Python numbers meet: as in PyTorch, except that integers widen until every operand fits."""
    types = [x.type for x in xs if isinstance(x, k.Value)]
    numbers = [x for x in xs if not isinstance(x, k.Value)]
    floats = [each.real for each in types if each.real.is_float]
    if floats or not all(isinstance(x, int) for x in numbers):
        real = max(floats or [state().real], key=lambda each: each.bits)
        is_complex = any(each.is_complex for each in types) or any(isinstance(x, complex) for x in numbers)
        return real if not is_complex else k.c64 if real is k.f32 else k.c128
    integers = [_RANGES[each] for each in types if each.is_integer]
    if not integers and all(isinstance(x, bool) for x in numbers):
        return k.boolean
    lows, highs = zip(*(integers or [_RANGES[k.i32]]), *((x, x + 1) for x in numbers))
    for type_, (low, high) in _RANGES.items():
        if low <= min(lows) and max(highs) <= high:
            return type_
    raise k.KernelError("no integer type holds all these operands: convert one, as in `x.to(torch.int64)`")


def alike(*xs: object, at_least: complex = False) -> list[k.Value]:
    """The operands in their common type, which must also hold a number of the kind of `at_least`."""
    given = [unwrapped(x) for x in xs]
    type_ = common_type(*given, at_least)
    return [k.cast(x, type_) for x in given]


def reals(name: str, *xs: object, at_least: complex = False) -> list[k.Value]:
    found = alike(*xs, at_least=at_least)
    if found[0].type.is_complex:
        raise k.KernelError(f"`{name}` is not defined for complex numbers: take `.real`, `.imag` or `abs` first")
    return found


def integer(x: object, what: str) -> k.Value:
    found = alike(x)[0]
    if not found.type.is_integer:
        raise k.KernelError(f"{what} must be an integer, not {name_of(found.type)}: write `.to(torch.int32)`")
    return found


def extent_of(x: object) -> Extent | int | None:
    return x._equals if isinstance(x, Value) else x if isinstance(x, int) else None


def truth(x: object) -> k.Value:
    return k.cast(unwrapped(x), k.boolean)


def name_of(type_: k.Type) -> str:
    return str(DTYPES[k.holder(type_)])


def _operator(compute: Callable[[object, object], k.Value]) -> tuple[Operator, Operator]:
    return lambda self, other: Value(compute(self, other)), lambda self, other: Value(compute(other, self))


def _arithmetic(compute: Callable[[Any, Any], k.Value]) -> tuple[Operator, Operator]:
    return _operator(lambda a, b: compute(*alike(a, b, at_least=0)))


def _ordering(compute: Callable[[Any, Any], k.Value]) -> tuple[Operator, Operator]:
    return _operator(lambda a, b: compute(*reals("<", a, b, at_least=0)))


def _logic(compute: Callable[[Any, Any], k.Value]) -> tuple[Operator, Operator]:
    def on_bits(a: object, b: object) -> k.Value:
        left, right = alike(a, b)
        if left.type.real.is_float:
            raise k.KernelError("`&`, `|` and `^` take integers and conditions. Bracket each: `(a < b) & (c < d)`")
        return compute(left, right)

    return _operator(on_bits)


def _division(remainder: bool) -> tuple[Operator, Operator]:
    def divide(a: object, b: object) -> k.Value:
        x, y = reals("%" if remainder else "//", a, b, at_least=0)
        if x.type.is_integer and isinstance(b, int) and b > 0 and not b & (b - 1):
            return x & (b - 1) if remainder else x >> (b.bit_length() - 1)
        if x.type.is_integer and not (isinstance(b, int) and b):
            state().require(y != 0, ZeroDivisionError, "integer division or modulo by zero")
        return maths.remainder(x, y) if remainder else maths.floor_divide(x, y)

    return _operator(divide)


def _shift(left: bool) -> tuple[Operator, Operator]:
    def shift(a: object, b: object) -> k.Value:
        x, count = integer(a, "what is shifted"), integer(b, "a shift")
        if not (isinstance(b, int) and b >= 0):
            state().require(count >= 0, ValueError, "negative shift count")
        # A device's own shifts are undefined from the width of the type upwards.
        few = k.cast(k.least(count, x.type.bits - 1), k.i32)
        if not left and x.type.kind == "int":
            return x >> few
        return k.where(count < x.type.bits, x << few if left else x >> few, 0)

    return _operator(shift)


def _power(a: object, b: object) -> k.Value:
    x, y = alike(a, b, at_least=0)
    if isinstance(b, int) and b >= 0 and (x.type.is_integer or b <= _MOST_PRODUCTS):
        result = x if b else k.const(1, x.type)
        for digit in f"{b:b}"[1:]:
            result = result * result * x if digit == "1" else result * result
        return result
    if x.type.is_integer:
        raise k.KernelError("an integer's power must be a Python integer from 0 up: write `x.to(torch.float32) ** y`")
    return maths.pow(x, y)


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise k.KernelError(message)

    return refuse


class _NoAttributeError(k.KernelError, AttributeError):
    """As an AttributeError, it lets `hasattr` work."""


def lacking(name: str, advice: str) -> AttributeError:
    return AttributeError(name) if name.startswith("_") else _NoAttributeError(advice)


class Value:
    """A number in a running kernel: an element of a tensor, an index, or what is computed from those.

    It has Python's operators. For conditions, `&`, `|` and `~` take the place of `and`, `or` and `not`.
    """

    __slots__ = ("_below", "_equals", "_node", "_stated")
    __array_ufunc__ = None

    def __init__(
        self,
        node: k.Value,
        stated: torch.dtype | None = None,  # the dtype that the author has just converted it to
        equals: Extent | None = None,
        below: Extent | int | None = None,  # it is an index from 0 up to this
    ) -> None:
        self._node, self._stated, self._equals, self._below = node, stated, equals, below

    @property
    def dtype(self) -> torch.dtype:
        """What it is computed as. That is float32 for halves, and int32 for narrower integers."""
        return DTYPES[k.holder(self._node.type)]

    def to(self, dtype: torch.dtype) -> Value:
        """The value that a tensor of this dtype would hold, if this one were stored in it."""
        if not isinstance(dtype, torch.dtype):
            raise k.KernelError(f"`to` takes a dtype, such as torch.float32, not {dtype!r}")
        return Value(k.rounded(unwrapped(self), element_of(dtype)), dtype)

    @property
    def real(self) -> Value:
        return Value(unwrapped(self).real)

    @property
    def imag(self) -> Value:
        return Value(unwrapped(self).imag)

    def conj(self) -> Value:
        return Value(k.conj(unwrapped(self)))

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _operator(lambda a, b: maths.divide(*alike(a, b, at_least=0.0)))
    __floordiv__, __rfloordiv__ = _division(remainder=False)
    __mod__, __rmod__ = _division(remainder=True)
    __pow__, __rpow__ = _operator(_power)
    __and__, __rand__ = _logic(operator.and_)
    __or__, __ror__ = _logic(operator.or_)
    __xor__, __rxor__ = _logic(operator.xor)
    __lshift__, __rlshift__ = _shift(left=True)
    __rshift__, __rrshift__ = _shift(left=False)
    __lt__, __gt__ = _ordering(operator.lt)
    __le__, __ge__ = _ordering(operator.le)

    def __eq__(self, other: Number) -> Value:  # type: ignore[override]
        return Value(operator.eq(*alike(self, other)))

    def __ne__(self, other: Number) -> Value:  # type: ignore[override]
        return Value(operator.ne(*alike(self, other)))

    __hash__ = _refusal("a set or a dict cannot look up a kernel's value: write `(i == 1) | (i == 2)`, or `kl.where`")

    def __divmod__(self, other: Number) -> tuple[Value, Value]:
        return self // other, self % other

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        return Value(-alike(self, at_least=0)[0])

    def __abs__(self) -> Value:
        return Value(maths.absolute(unwrapped(self)))

    def __invert__(self) -> Value:
        if self._node.type.real.is_float:
            raise k.KernelError("`~` takes an integer or a condition. Bracket a comparison: `~(a < b)`")
        return Value(~unwrapped(self))

    __bool__ = _refusal(
        "Python cannot test a value that is known only when the kernel runs. For `if`, write `with kl.when(...):` or "
        "`kl.where`. For `and`, `or`, `not` and `a < b < c`, write `&`, `|` and `~`, with each comparison in brackets. "
        "For `min` and `max`, write `kl.minimum` and `kl.maximum`. For `while`, write `kl.range` with `kl.break_if`"
    )
    __index__ = _refusal(
        "Python needs this number now, but it is known only when the kernel runs. For a loop, write `kl.range`. "
        "For `int`, write `.to(torch.int32)`. To size or index a list, pass it as a keyword-only argument"
    )
    __float__ = __round__ = _refusal(
        "`math` and `float` cannot take a kernel's value: write `kl.exp`, `kl.floor` and so on, or `.to(torch.float32)`"
    )
    __torch_function__ = classmethod(
        _refusal("PyTorch cannot take a kernel's value: write `kl.exp` and so on, and pass tensors as arguments")
    )

    if not TYPE_CHECKING:  # or an editor would take any name for good

        def __getattr__(self, name: str) -> NoReturn:
            raise lacking(name, f"a kernel's value has no `{name}`: write `kl.exp(x)` and so on, or `x.to(dtype)`")

    def __repr__(self) -> str:
        return f"<a kernel's {self.dtype}>"
