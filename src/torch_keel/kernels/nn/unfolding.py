"""Sliding windows laid side by side, and their sums back in place."""

from __future__ import annotations

from torch_keel.kernels.convolution.window import Cover, Window
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import generate
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import Sum
from torch_keel.lang import Size, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _tap(at: Values, x: Strided, sizes: Values, window: Window) -> Value:
    axes = len(window.taps)
    seen, inside = window.seen(at[2 + axes :], at[2 : 2 + axes], sizes)
    return x.get([*at[:2], *seen], inside)


def unfold(plan: Plan, columns: View, x: View, window: Window) -> None:
    """From [batch, channel, *spatial] to [batch, channel, *taps, *windows]."""
    generate(plan, _tap, [columns], Strided.of(x), window.bounds(x.shape[2:]), window, cost=16)


def _covering(at: Values, number: Size, columns: Strided, cover: Cover) -> Term:
    found, exists = cover.candidate(at[2:], number)
    tap, sees = cover.tap(at[2:], found)
    return columns.get([*at[:2], *tap, *found], exists & sees), True


def fold_back(plan: Plan, out: View, columns: View, window: Window) -> None:
    """The transpose of `unfold`."""
    cover = Cover.of(window, columns.shape[-len(window.taps) :])
    fold(plan, Sum(out.element.type), [out], cover.size, _covering, Strided.of(columns), cover, cost=24)
