"""Convolution as plain sums, for depthwise and other thin layers, where a tile would be nearly empty."""

from __future__ import annotations

import math
from typing import Any

from torch_keel import lang as k
from torch_keel.kernels.convolution.window import Window
from torch_keel.kernels.layout import Strided, divisors, dot, unravel
from torch_keel.kernels.matmul import scaled_sum
from torch_keel.kernels.reduce import fold
from torch_keel.kernels.reducers import Sum
from torch_keel.runtime.plan import Plan
from torch_keel.runtime.view import View


def _forward_term(at: Any, position: Any, x: Strided, weight: Strided, sizes: Any, window: Window) -> Any:
    image, group, made, *output = at
    channel, number = divmod(position, window.size)
    tap = window.tap(number)
    seen, inside = window.seen(output, tap, sizes)
    return x.get([image, group, channel, *seen], inside) * weight.get([group, made, channel, *tap]), True


def forward(plan: Plan, y: View, x: View, weight: View, bias: View | None, window: Window) -> None:
    arguments = (Strided.of(x), Strided.of(weight), x.shape[3:], window)
    length, finish = k.Const(math.prod(weight.shape[2:])), (None, bias, None)
    fold(plan, Sum(x.element.type), [y], length, _forward_term, *arguments, finish=scaled_sum, finish_args=finish)


def _weight_term(at: Any, position: Any, y: Strided, x: Strided, pixels: Any, sizes: Any, window: Window) -> Any:
    group, made, channel, *tap = at
    image, *output = unravel(position, pixels)
    seen, inside = window.seen(output, tap, sizes)
    return y.get([image, group, made, *output]) * x.get([image, group, channel, *seen], inside), True


def _all_taps(at: Any, position: Any, *args: Any) -> Any:
    window = args[-1]
    return tuple(_weight_term([*at, *window.tap(n)], position, *args)[0] for n in range(window.size)), True


_MOST_TAPS_AT_ONCE = 9


def weight_gradient(plan: Plan, weight: View, y: View, x: View, window: Window) -> None:
    pixels = (y.shape[0], *y.shape[3:])
    arguments = (Strided.of(y), Strided.of(x), divisors(pixels), x.shape[3:], window)
    adjacent, type_, length = y.strides[-1] == 1, x.element.type, math.prod(pixels)
    if window.size > _MOST_TAPS_AT_ONCE or type_.bits > 32:
        fold(plan, Sum(type_), [weight], length, _weight_term, *arguments, adjacent=adjacent)
        return
    # One pass over the images serves every tap.
    taps = [
        weight.restride(weight.shape[:3], weight.strides[:3], dot(window.tap(n), weight.strides[3:]))
        for n in range(window.size)
    ]
    fold(plan, Sum(type_, window.size), taps, length, _all_taps, *arguments, adjacent=adjacent, cost=4 * window.size)
