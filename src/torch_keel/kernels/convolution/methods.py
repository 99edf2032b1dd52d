"""Chooses a method for each convolution. The input's gradient is a convolution too, for each phase of a stride."""

from __future__ import annotations

import itertools
import math
from types import ModuleType
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.convolution import direct, implicit, split, winograd
from torch_keel.kernels.convolution.window import Window
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.kernels.general.elementwise import copy, fill
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_THIN = 4  # output channels in a group
_FEW_CHANNELS = 32  # below this, Winograd's transforms cost more than it saves, and it is not tried
_BALANCE = 24  # multiplications that a GPU does in the time that it moves one float
_MANY_PHASES = 64
_WORTH_A_LAUNCH = 2**24  # multiplications


def _methods(plan: Plan, y: View, x: View, window: Window) -> list[ModuleType]:
    """Those that keep all bits, the likeliest first."""
    made, taken = y.shape[2], x.shape[2]
    if made <= _THIN:
        return [direct]
    if not winograd.applies(x, window) or min(made, taken) < _FEW_CHANNELS:
        return [implicit]
    with k.preference():
        blocks = y.shape[0] * math.prod(ceil_div(size, 4) for size in y.shape[3:])
        moved = (72 + 16) * blocks * (made + taken) + 72 * made * taken
        gain = 9 * y.numel * taken / (36 * max(blocks, 32) * made * taken + _BALANCE * moved)
        return [winograd] if gain > 1.5 else [winograd, implicit] if gain > 0.9 else [implicit]


def _run(plan: Plan, name: str, y: View, x: View, window: Window, relaxed: bool, *args: object) -> None:
    found = _methods(plan, y, x, window)
    if relaxed := relaxed and direct not in found and split.pays(plan.target, y, x, window):
        found = [winograd, split] if found == [winograd] else [split, *found]
    methods = {method.__name__.rpartition(".")[2]: method for method in found}
    key = (name, relaxed, window, x.element, x.order, tuple(map(k.preferred, x.shape[1:3])), k.preferred(y.shape[2]))

    def build(plan: Plan, method: str) -> None:
        with plan.temporaries():
            getattr(methods[method], name)(plan, *args, window)

    plan.choose(key, (y.numel,), list(methods), build)


def _only_bias(plan: Plan, out: View, bias: View | None) -> View:
    return copy(plan, out, bias) if bias else fill(plan, out, 0)


def forward(plan: Plan, y: View, x: View, weight: View, bias: View | None, window: Window, relaxed: bool) -> None:
    """The bias is broadcast to y."""
    if not x.numel or not weight.numel:
        _only_bias(plan, y, bias)
    elif y.numel:
        _run(plan, "forward", y, x, window, relaxed, y, x, weight, bias)


def weight_gradient(plan: Plan, weight: View, y: View, x: View, window: Window, relaxed: bool) -> None:
    if not x.numel or not y.numel:
        fill(plan, weight, 0)
    else:
        _run(plan, "weight_gradient", y, x, window, relaxed, weight, y, x)


class _Phase(NamedTuple):
    """Along one axis, the inputs that are alike modulo the stride, and the convolution that gives their gradient."""

    first_input: int
    first_tap: int
    taps: int
    padding: int
    dilation: int


def _phases(size: int, taps: int, stride: int, padding: int, dilation: int) -> list[_Phase]:
    """Only those that some tap meets. Taps that are a `period` apart meet the same one."""
    common, found = math.gcd(stride, dilation), []
    period = stride // common
    for tap in range(min(taps, period)):
        (shift, first), count = divmod(tap * dilation - padding, stride), ceil_div(taps - tap, period)
        if first < size:
            found.append(_Phase(first, tap, count, shift, -dilation // common if count > 1 else 1))
    return sorted(found)


def input_gradient(
    plan: Plan, x: View, y: View, weight: View, bias: View | None, window: Window, relaxed: bool
) -> None:
    """Inputs that are alike modulo the stride meet the same taps, so no product is wasted on a gap."""
    if not (x.numel and y.numel):
        _only_bias(plan, x, bias)
        return
    if y.shape[2] > _THIN and window.tiles(x.shape[3:], y.shape[3:]):
        implicit.scatter_patches(plan, x, y, weight, bias, window)
        return
    periods = [stride // math.gcd(stride, dilation) for stride, dilation in zip(window.stride, window.dilation)]
    launches, work = math.prod(map(min, periods, window.taps)), y.numel * x.shape[2] * window.size
    if launches > max(_MANY_PHASES, work // _WORTH_A_LAUNCH):
        direct.input_gradient(plan, x, y, weight, bias, window)
        return
    axes = list(map(_phases, x.shape[3:], window.taps, window.stride, window.padding, window.dilation))
    if any(len(phases) < min(size, stride) for phases, size, stride in zip(axes, x.shape[3:], window.stride)):
        _only_bias(plan, x, bias)  # for the inputs that no tap meets
    if y.shape[2] > _THIN:
        y = implicit.arranged(plan, y, window)  # once for all phases
    for phases in itertools.product(*axes):
        part, taps = x, weight.transpose(1, 2)
        for axis, (phase, stride, period) in enumerate(zip(phases, window.stride, periods), 3):
            part = part.narrow(axis, phase.first_input, ceil_div(x.shape[axis] - phase.first_input, stride), stride)
            taps = taps.narrow(axis, phase.first_tap, phase.taps, period)
        *_, paddings, dilations = zip(*phases)
        forward(plan, part, y, taps, bias, Window(taps.shape[3:], (1,) * len(phases), paddings, dilations), relaxed)
