"""Comparisons, choices, and operations on truth values and bits."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.bridge import registry, tangles
from torch_keel.lang import maths
from torch_keel.ops.elementwise.definitions import define


def _truth(x: Any) -> Any:
    return k.cast(x, k.boolean)


def clamp(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else k.maximum(x, low)
    return x if high is None else k.minimum(x, high)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    define(_name, getattr(operator, _name), cost=2, rounds=True)

define("isnan", k.isnan)
define("isinf", k.isinf)
define("isposinf", lambda x: k.isinf(x) & (x > 0))
define("isneginf", lambda x: k.isinf(x) & (x < 0))
define("signbit", lambda x: k.signbit(x) if x.type.is_float else x < 0)

define("where", k.where, cost=2)
define("masked_fill", lambda x, mask, value: k.where(mask, value, x), cost=2, contiguous=True)
define("maximum clamp_min", k.maximum, bounds=True)
define("minimum clamp_max", k.minimum, bounds=True)
define("clamp", clamp, bounds=True)
define("fmax", lambda a, b: k.where(k.isnan(b) | (a > b), a, b))
define("fmin", lambda a, b: k.where(k.isnan(b) | (a < b), a, b))
define("heaviside", lambda x, at_zero: k.where(x == 0, at_zero, k.cast(x > 0, x.type)))

define("logical_not", lambda x: ~_truth(x))
define("logical_and", lambda a, b: _truth(a) & _truth(b))
define("logical_or", lambda a, b: _truth(a) | _truth(b))
define("logical_xor", lambda a, b: _truth(a) ^ _truth(b))


def _fits(count: Any, element: k.Element) -> Any:
    return (count >= 0) & (count < 8 * element.size)


def _shift_left(x: Any, count: Any, *, element: k.Element) -> Any:
    return k.where(_fits(count, element), x << (count & (x.type.bits - 1)), 0)


def _shift_right(x: Any, count: Any, *, element: k.Element) -> Any:
    return k.where(_fits(count, element), x >> (count & (x.type.bits - 1)), -k.cast(x < 0, x.type))


def _gcd(a: Any, b: Any) -> Any:
    pair = k.var([k.cast(abs(x), k.unsigned(x.type)) for x in (a, b)])
    with k.forever():
        large, small = pair.value
        k.break_if(small == 0)
        pair.value = small, large % small
    return k.cast(pair.value[0], a.type)


define("bitwise_not", lambda x, *, element: x == 0 if element is k.bool8 else ~x)
define("bitwise_and", operator.and_)
define("bitwise_or", operator.or_)
define("bitwise_xor", operator.xor)
define("bitwise_left_shift __lshift__", _shift_left)
define("bitwise_right_shift __rshift__", _shift_right)
define("gcd", _gcd, cost=1000)
define("lcm", lambda a, b: abs(maths.trunc_divide(a, _gcd(a, b)) * b), cost=1000)


def _reading_wider_values(name: str) -> None:
    """The CPU refuses to fill with a value that does not fit, so one of a wider dtype is read back to be checked."""
    kernel = registry.OPS[name]

    @functools.wraps(kernel)
    def fill(x: Any, mask: Any, value: Any) -> Any:
        is_wider = isinstance(value, torch.Tensor) and torch.promote_types(x.dtype, value.dtype) != x.dtype
        return kernel(x, mask, value.cpu() if is_wider and not value.dim() else value)

    registry.OPS[name] = fill


_reading_wider_values("masked_fill.Tensor")
_reading_wider_values("masked_fill_.Tensor")
tangles.let_source_overlap("masked_fill_.Tensor")


def _writing_expanded(name: str) -> None:
    """In an expanded tensor, an element is filled if the mask is set at any of the places where it appears."""
    kernel = registry.OPS[name]

    def fill(x: torch.Tensor, mask: torch.Tensor, value: Any) -> Any:
        axes = [] if x.is_contiguous() else [i for i, step in enumerate(x.stride()) if not step and x.shape[i] > 1]
        if not axes or mask.dtype is not torch.bool:
            return kernel(x, mask, value)
        once = x.as_strided([1 if axis in axes else size for axis, size in enumerate(x.shape)], x.stride())
        kernel(once, mask.expand(x.shape).any(axes, keepdim=True), value)
        return x

    registry.OPS[name] = fill


_writing_expanded("masked_fill_.Scalar")
_writing_expanded("masked_fill_.Tensor")
