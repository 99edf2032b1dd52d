"""Arithmetic, rounding and the parts of numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.bridge import ask_cpu, registry
from torch_keel.bridge.dtypes import DTYPES
from torch_keel.lang import maths
from torch_keel.ops.elementwise.definitions import DEFINITIONS, define
from torch_keel.ops.elementwise.operands import constant


def add(a: Any, b: Any, alpha: Any) -> Any:
    return a + b if constant(alpha) == 1 else k.fma(b, alpha, a)


def sub(a: Any, b: Any, alpha: Any) -> Any:
    return a - b if constant(alpha) == 1 else k.fma(b, -alpha, a)


def lerp(start: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that a weight of 1 gives `end` exactly."""
    near = maths.absolute(weight) < 0.5
    return k.fma(k.where(near, weight, weight - 1), end - start, k.where(near, start, end))


define("add", add, cost=2)
define("sub", sub, cost=2)
define("rsub", lambda a, b, alpha: sub(b, a, alpha), cost=2)
define("mul", lambda a, b: a * b, cost=2)
define("neg", lambda x: -x, cost=2)
define("abs", maths.absolute)
define("reciprocal", lambda x: maths.divide(1.0, x))
define("addcmul", lambda x, a, b, value: x + value * a * b, cost=4)
define("addcdiv", lambda x, a, b, value: x + maths.divide(value * a, b))
define("lerp", lerp)


def _by_nonzero(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def guarded(a: Any, b: Any) -> Any:
        if b.type.is_integer:
            with k.when(b == 0):
                k.fault(RuntimeError, "ZeroDivisionError: an integer was divided by zero")
        return function(a, b)

    return guarded


def _divide(a: Any, b: Any, mode: str | None = None, *, element: k.Element) -> Any:
    if mode == "trunc" and a.type.is_float:
        return k.native("trunc", k.rounded(maths.divide(a, b), element))
    return _by_nonzero({None: maths.divide, "trunc": maths.trunc_divide, "floor": maths.floor_divide}[mode])(a, b)


def _is_zero(number: Any) -> bool:
    return not number


define("div", _divide, cost=32, suspect=_is_zero)
define("floor_divide", _by_nonzero(maths.floor_divide), cost=200, suspect=_is_zero)
define("remainder", _by_nonzero(maths.remainder), cost=200, suspect=_is_zero, rounds=True)
define("fmod", _by_nonzero(maths.fmod), cost=200, suspect=_is_zero, rounds=True)

_POWERS: dict[float, Callable[[Any], Any]] = {
    0: lambda x: k.const(1, x.type),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: maths.sqrt,
    -0.5: maths.rsqrt,
    -1: lambda x: maths.divide(1.0, x),
    -2: lambda x: maths.divide(1.0, x * x),
}


def _pow(x: Any, y: Any) -> Any:
    return _POWERS[constant(y)](x) if constant(y) in _POWERS else maths.pow(x, y)


define("pow", _pow, cost=150, special=_POWERS, suspect=lambda number: number < 0)
DEFINITIONS[torch.ops.aten.pow.Scalar] = replace(DEFINITIONS[torch.ops.aten.pow.Scalar], contiguous=True)


def _whole(name: str) -> Callable[[Any], Any]:
    # Drivers need not keep the sign of a zero.
    return lambda x: k.copysign(k.native(name, x), x) if x.type.is_float else x


def _round(x: Any, decimals: int = 0) -> Any:
    nearest, scale = _whole("round"), 10.0 ** min(abs(decimals), 308)
    if decimals < 0:
        return nearest(maths.divide(x, scale)) * scale
    return maths.divide(nearest(x * scale), scale) if decimals else nearest(x)


def sign(x: Any) -> Any:
    return k.cast(x > 0, x.type) - k.cast(x < 0, x.type)


def _sgn(x: Any) -> Any:
    if not x.type.is_complex:
        return sign(x)
    size = maths.absolute(x)
    return k.where(size == 0, 0.0, k.Complex(maths.divide(x.real, size), maths.divide(x.imag, size)))


def _angle(x: Any) -> Any:
    if x.type.is_complex:
        return maths.atan2(x.imag, x.real)
    # PyTorch 2.16 goes by the sign bit, and earlier ones take -0 for 0.
    by_sign = ask_cpu.on_stand_ins(lambda: torch.tensor(-0.0, device="cpu").angle().item() > 0)
    return k.where(k.isnan(x), x, k.cast(k.signbit(x) if by_sign else x < 0, x.type) * math.pi)


def _nextafter(a: Any, b: Any, *, element: k.Element) -> Any:
    """Adds or takes one from the bits, which count up with the magnitude. Float arithmetic might flush denormals."""
    top = 1 << (8 * element.size - 1)
    (mine,), (theirs,) = k.encode([a], element), k.encode([b], element)
    towards_zero = (((mine ^ theirs) & top) != 0) | (theirs < mine)
    moved = k.where((mine & (top - 1)) == 0, (theirs & top) | 1, k.where(towards_zero, mine - 1, mine + 1))
    moved = k.where((mine == theirs) | (((mine | theirs) & (top - 1)) == 0), theirs, moved)
    return k.where(k.isnan(a) | k.isnan(b), math.nan, k.decode([moved], element, 1)[0])


def _nan_to_num(x: Any, nan: Any, high: Any, low: Any, *, element: k.Element) -> Any:
    if x.type.is_complex:
        return k.Complex(*(_nan_to_num(part, nan, high, low, element=element) for part in (x.real, x.imag)))
    if not x.type.is_float:
        return x
    most = torch.finfo(DTYPES[element]).max
    nan, high, low = (
        k.cast(usual if it is None else it, x.type) for it, usual in ((nan, 0), (high, most), (low, -most))
    )
    return maths.cases(k.isnan(x), nan, k.isinf(x), k.where(k.signbit(x), low, high), x)


define("floor", _whole("floor"))
define("ceil", _whole("ceil"))
define("trunc", _whole("trunc"))
define("round", _round)
define("frac", lambda x: x - k.native("trunc", x))
define("sign", sign)
define("sgn", _sgn)
define("angle", _angle)
define("copysign", k.copysign)
define("nextafter", _nextafter, rounds=True)
define("frexp", maths.frexp)
define("nan_to_num", _nan_to_num)
define("_conj_physical", k.conj)
define("deg2rad", lambda x: x * (math.pi / 180))
define("rad2deg", lambda x: x * (180 / math.pi))
define("complex", lambda real, imag: k.Complex(real.real, imag.real))


@registry.direct("conj_physical_")
def conj_physical_(x: torch.Tensor) -> torch.Tensor:
    """PyTorch's version calls the CPU's kernel directly, so it fails on any other device."""
    return x.copy_(x.conj_physical())
