"""Functions of values. Each takes Python numbers too, and those of floats take integers as floats."""

from __future__ import annotations

from collections.abc import Callable

from torch_keel import lang as k
from torch_keel.lang import maths
from torch_keel.language._values import Number, Value, alike, reals, truth


def _of_a_float(function: Callable[[k.Value], k.Value]) -> Callable[[Number], Value]:
    return lambda x: Value(function(*alike(x, at_least=0.0)))


cos = _of_a_float(maths.cos)
exp = _of_a_float(maths.exp)
expm1 = _of_a_float(maths.expm1)
log = _of_a_float(maths.log)
log1p = _of_a_float(maths.log1p)
rsqrt = _of_a_float(maths.rsqrt)
sigmoid = _of_a_float(maths.sigmoid)
sin = _of_a_float(maths.sin)
sqrt = _of_a_float(maths.sqrt)
tanh = _of_a_float(maths.tanh)


def erf(x: Number) -> Value:
    return Value(maths.erf(*reals("erf", x, at_least=0.0)))


def atan2(y: Number, x: Number) -> Value:
    return Value(maths.atan2(*reals("atan2", y, x, at_least=0.0)))


def floor(x: Number) -> Value:
    """It keeps the dtype, as `torch.floor` does."""
    return Value(maths.floor(*reals("floor", x)))


def ceil(x: Number) -> Value:
    (node,) = reals("ceil", x)
    return Value(k.native("ceil", node) if node.type.is_float else node)


def isnan(x: Number) -> Value:
    return Value(k.isnan(*alike(x)))


def isinf(x: Number) -> Value:
    return Value(k.isinf(*alike(x)))


def minimum(a: Number, b: Number) -> Value:
    """The smaller, or NaN if either is."""
    return Value(k.minimum(*reals("minimum", a, b)))


def maximum(a: Number, b: Number) -> Value:
    """The larger, or NaN if either is."""
    return Value(k.maximum(*reals("maximum", a, b)))


def where(condition: Number, a: Number, b: Number) -> Value:
    """`a` if the condition holds, else `b`. Both are computed, so neither may index out of range."""
    left, right = alike(a, b)
    return Value(k.where(truth(condition), left, right))
