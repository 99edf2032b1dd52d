"""Sliding windows laid side by side, and their sums back in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Divisors, Strided, ceil_div, divisors, unravel
from torch_keel.kernels.general.elementwise import generate
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import Sum
from torch_keel.lang import Condition, QuickDivisor, Size, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


class Sliding(NamedTuple):
    """Along one axis, tap t of window w lies at w * stride + t * dilation - padding."""

    stride: int
    dilation: int
    padding: int


class _QuickSliding(NamedTuple):
    """A Sliding for a kernel that divides by it."""

    stride: QuickDivisor
    dilation: QuickDivisor
    padding: Size


def _tap(at: Values, x: Strided, axes: Sequence[Sliding], sizes: Values) -> Value:
    taps, windows = at[2 : 2 + len(axes)], at[2 + len(axes) :]
    places = [w * axis.stride + t * axis.dilation - axis.padding for t, w, axis in zip(taps, windows, axes)]
    inside: Condition = True
    for place, size in zip(places, sizes):
        inside &= (place >= 0) & (place < size)
    return x.get([*at[:2], *places], inside)


def unfold(plan: Plan, columns: View, x: View, axes: Sequence[Sliding]) -> None:
    """From [batch, channel, *spatial] to [batch, channel, *taps, *windows]."""
    generate(plan, _tap, [columns], Strided.of(x), axes, x.shape[2:], cost=16)


def _covering(
    at: Values, step: Value, columns: Strided, axes: Sequence[_QuickSliding], shape: Values, searched: Divisors
) -> Term:
    """The windows that may cover a place are the last that starts at or before it, and a few before that."""
    taps, windows = [], []
    valid: Condition = True
    for i, (place, back, axis) in enumerate(zip(at[2:], unravel(step, searched), axes)):
        window = k.least((place + axis.padding) // axis.stride, shape[len(axes) + i] - 1) - back
        tap, off = divmod(place + axis.padding - window * k.size_of(axis.stride), axis.dilation)
        valid &= (window >= 0) & (off == 0) & (tap < shape[i])
        taps.append(tap)
        windows.append(window)
    return columns.get([*at[:2], *taps, *windows], valid), valid


def fold_back(plan: Plan, out: View, columns: View, axes: Sequence[Sliding]) -> None:
    """The transpose of `unfold`."""
    taps, windows = columns.shape[2 : 2 + len(axes)], columns.shape[2 + len(axes) :]
    searched = [min(ceil_div((t - 1) * a.dilation + 1, a.stride), w) for t, w, a in zip(taps, windows, axes)]
    quick = [_QuickSliding(k.passed(k.Divisor(a.stride)), k.passed(k.Divisor(a.dilation)), a.padding) for a in axes]
    arguments = (Strided.of(columns), quick, columns.shape[2:], divisors(searched))
    fold(plan, Sum(out.element.type), [out], math.prod(searched), _covering, *arguments, cost=24)
