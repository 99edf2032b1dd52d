"""Chooses a method for each convolution. The input's gradient is a convolution too, for each phase of a stride."""

from __future__ import annotations

import itertools
import math
from types import ModuleType

from torch_keel.kernels.convolution import direct, implicit, winograd
from torch_keel.kernels.convolution.window import Window
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.kernels.general.elementwise import copy, fill
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_THIN = 4  # output channels in a group
_FEW_CHANNELS = 32  # below this, Winograd's transforms cost more than it saves, and it is not tried
_BALANCE = 24  # multiplications that a GPU does in the time that it moves one float


def _methods(plan: Plan, y: View, x: View, window: Window) -> list[ModuleType]:
    """Likeliest first."""
    made, taken = y.shape[2], x.shape[2]
    if made <= _THIN:
        return [direct]
    if not winograd.applies(x, window) or min(made, taken) < _FEW_CHANNELS:
        return [implicit]
    blocks = y.shape[0] * math.prod(ceil_div(size, 4) for size in y.shape[3:])
    moved = (72 + 16) * blocks * (made + taken) + 72 * made * taken
    gain = 9 * y.numel * taken / (36 * max(blocks, 32) * made * taken + _BALANCE * moved)
    return [winograd] if gain > 1.5 else [winograd, implicit] if gain > 0.9 else [implicit]


def _run(plan: Plan, name: str, y: View, x: View, window: Window, *args: object) -> None:
    methods = {method.__name__.rpartition(".")[2]: method for method in _methods(plan, y, x, window)}
    key = (name, window, x.element, x.order, x.shape[1:3], y.shape[2])

    def build(plan: Plan, method: str) -> None:
        with plan.temporaries():
            getattr(methods[method], name)(plan, *args, window)

    plan.choose(key, (y.numel,), list(methods), build)


def forward(plan: Plan, y: View, x: View, weight: View, bias: View | None, window: Window) -> None:
    """The bias is broadcast to y."""
    if not x.numel or not weight.numel:
        copy(plan, y, bias) if bias else fill(plan, y, 0)
    elif y.numel:
        _run(plan, "forward", y, x, window, y, x, weight, bias)


def weight_gradient(plan: Plan, weight: View, y: View, x: View, window: Window) -> None:
    if not x.numel or not y.numel:
        fill(plan, weight, 0)
    else:
        _run(plan, "weight_gradient", y, x, window, weight, y, x)


def input_gradient(plan: Plan, x: View, y: View, weight: View, bias: View | None, window: Window) -> None:
    """Inputs that are alike modulo the stride meet the same taps, so no product is wasted on a gap."""
    if y.numel and y.shape[2] > _THIN and window.tiles(x.shape[3:], y.shape[3:]):
        implicit.scatter_patches(plan, x, y, weight, bias, window)
        return
    if y.numel and y.shape[2] > _THIN:
        y = implicit.arranged(plan, y, window)  # once for all phases
    for phases in itertools.product(*(range(min(pair)) for pair in zip(window.stride, x.shape[3:]))):
        part, taps, paddings, dilations = x, weight.transpose(1, 2), [], []
        for axis, (phase, size, stride, padding, dilation) in enumerate(
            zip(phases, window.taps, window.stride, window.padding, window.dilation), 3
        ):
            met = [t for t in range(size) if (phase + padding - t * dilation) % stride == 0]
            first, common = met[0] if met else 0, math.gcd(stride, dilation)
            part = part.narrow(axis, phase, ceil_div(x.shape[axis] - phase, stride), stride)
            taps = taps.narrow(axis, first, len(met), stride // common)
            paddings.append((first * dilation - phase - padding) // stride)
            dilations.append(-dilation // common if len(met) > 1 else 1)
        forward(
            plan, part, y, taps, bias, Window(taps.shape[3:], (1,) * len(phases), tuple(paddings), tuple(dilations))
        )
