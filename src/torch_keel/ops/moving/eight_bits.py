"""Weights kept in a byte each: conversions to and from float8."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import overlap
from torch_keel.bridge.planning import operation
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

# The bits of the fraction, and the exponent's bias.
FLOAT8 = {
    torch.float8_e4m3fn: (3, 7),
    torch.float8_e5m2: (2, 15),
    torch.float8_e4m3fnuz: (3, 8),
    torch.float8_e5m2fnuz: (2, 16),
}
_SIGN = 0x80


class _Format(NamedTuple):
    """The layout of a float8 dtype's bits, and the bytes that stand for its special values."""

    fraction: int  # how many bits
    bias: int
    largest: int  # the byte of the largest finite number
    overflow: int  # the byte that a number too large becomes
    infinity: int
    nan: int
    has_infinity: bool

    @classmethod
    def of(cls, dtype: torch.dtype) -> _Format:
        """Versions of PyTorch differ over what becomes of a number that is too large, so ask this one."""
        edges = torch.tensor([torch.finfo(dtype).max, 1e30, math.inf, math.nan], device="cpu").to(dtype)
        numbers: Any = map(k.Const, (*FLOAT8[dtype], *edges.view(torch.uint8).tolist()))
        return cls._make([*numbers, dtype == torch.float8_e5m2])

    @property
    def rebias(self) -> int:
        return (127 - self.bias) << self.fraction

    @property
    def unit(self) -> float:
        """The smallest denormal."""
        return 2.0 ** (1 - self.bias - self.fraction)


def _decoded(code: Any, form: _Format) -> Any:
    size = code & (_SIGN - 1)
    normal = (size + form.rebias) << (23 - form.fraction)
    bits = k.where((size >> form.fraction) == 0, k.bitcast(k.cast(size, k.f32) * form.unit, k.i32), normal)
    bits = k.where((size > form.largest) | (code == form.nan), 0x7FC00000, bits)
    bits = k.where((size == form.infinity) & form.has_infinity, 0x7F800000, bits)
    return k.bitcast(bits | ((code & _SIGN) << 24), k.f32)


def _encoded(x: Any, form: _Format) -> Any:
    x, dropped = k.cast(x, k.f32), 23 - form.fraction
    bits = k.bitcast(x, k.i32) & 0x7FFFFFFF
    normal = ((bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped) - form.rebias
    denormal = k.cast(k.native("round", k.least(abs(x), 1.0) * (1 / form.unit)), k.i32)
    code = k.where((bits >> 23) > 127 - form.bias, normal, denormal)
    code = k.where(code > form.largest, k.where(k.isinf(x), form.infinity, form.overflow), code)
    code = k.where(k.isnan(x), form.nan, code)
    # Where the code of -0 means NaN, there is only one zero.
    return k.where(k.signbit(x) & ((code != 0) | (form.nan != _SIGN)), code | _SIGN, code)


def _converted(x: Any, source: _Format | None, target: _Format | None) -> Any:
    x = _decoded(x, source) if source else x
    return _encoded(x, target) if target else x


def _plan_conversion(plan: Plan, target: View, source: View, *dtypes: torch.dtype) -> View:
    overlap.refuse_self_overlap(target)
    forms = [_Format.of(dtype) if dtype in FLOAT8 else None for dtype in dtypes]
    elementwise(plan, _converted, [target], [source, *forms], cost=20)
    return target


_conversion = operation(_plan_conversion, "copy_.float8", in_step=True)


def convert(target: Tensor, source: Tensor) -> None:
    """A copy on one device, in which either tensor is float8."""
    views = [x.view(torch.uint8) if x.dtype in FLOAT8 else x for x in (target, source.resolve_conj().resolve_neg())]
    _conversion(*views, source.dtype, target.dtype)


@functools.cache
def meaning_of(dtype: torch.dtype) -> Callable[[k.Value], k.Value]:
    """What gives the value of a float8 dtype's byte, in a kernel."""
    return functools.partial(_decoded, form=_Format.of(dtype))
