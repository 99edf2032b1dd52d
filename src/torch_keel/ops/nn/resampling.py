"""The modes of `interpolate`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
from torch._ops import OpOverload

from torch_keel import lang as k
from torch_keel.bridge import registry
from torch_keel.bridge.checks import expect_floats, expect_shape
from torch_keel.bridge.layouts import is_channels_last, like_input
from torch_keel.bridge.planning import planned
from torch_keel.kernels.nn.resampling import Antialiased, Axis, Method, resample, resample_gradient
from torch_keel.lang.symbols import through
from torch_keel.ops.nn.images import result_shape
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


class _Mode(NamedTuple):
    """How an op picks the source elements of a target element."""

    taps: int  # along each axis: 1 for the nearest, 2 for linear, 4 for cubic and 6 for Lanczos's filter
    antialiased: bool = False
    exact: bool = False  # the nearest is found from the element's centre, and not from its start


def _goes_by_sizes(mode: _Mode, x: View, sizes: Sequence[int], source: int, target: int, backward: bool) -> bool:
    """Whether the CPU ignores the scale factor that it was given for an axis, and takes the ratio of the sizes."""
    if mode.taps > 1:
        return mode.taps == 2 and target == source
    # It has two kernels for the nearest element. The one for small or channels-last images treats two ratios apart.
    is_small = len(sizes) == 2 and sum(sizes) <= 128
    has_cases = backward or is_small or (is_channels_last(x) and x.shape[1] > 3)
    return has_cases and not mode.exact and target in (source, 2 * source)


def _as_float32(scale: float) -> float:
    return float(numpy.float32(scale))


def _shape(op: OpOverload, x: View, sizes: list[int], options: Sequence[Any]) -> Sequence[int]:
    """The CPU is asked only about sizes that it may refuse, since asking ties the plan to them."""
    is_usual = f"{len(sizes)}d" in op.name() and x.ndim == len(sizes) + 2 and all(n > 0 for n in (*x.shape, *sizes))
    return (*x.shape[:2], *sizes) if is_usual else result_shape(op, x, None, sizes, *options)


def _geometry(
    mode: _Mode, x: View, sizes: Sequence[int], options: Sequence[Any], backward: bool = False
) -> tuple[list[Axis], Any]:
    corners, *factors = options if mode.taps > 1 else (False, *options)
    rounded = float if x.element is k.float64 and mode.taps > 1 else _as_float32
    axes = []
    for source, target, factor in itertools.zip_longest(x.shape[2:], sizes, factors):
        by_sizes = _goes_by_sizes(mode, x, sizes, source, target, backward)
        if corners:
            scale = (source - 1) / (target - 1) if target > 1 else 0
        else:
            scale = 1 / factor if factor and factor > 0 and not by_sizes else source / target
        axes.append(Axis(source, target, through(rounded, scale)))
    centred = mode.exact if mode.taps == 1 else not corners
    return axes, Antialiased(mode.taps) if mode.antialiased else Method(mode.taps, centred)


def _define(name: str, mode: _Mode) -> None:
    op = registry.find(name)
    if op is None:
        return

    @planned(name)
    def forward(plan: Plan, x: View, sizes: list[int], *options: Any) -> View:
        shape = _shape(op, x, sizes, options)
        if x.element is not k.uint8:
            expect_floats(name, x)
        out = plan.empty(shape, x.element, like_input(shape, x))
        resample(plan, out, x, *_geometry(mode, x, sizes, options))
        return out

    @planned(f"{name}_backward")
    def backward(plan: Plan, grad: View, sizes: list[int], shape: list[int], *options: Any) -> View:
        expect_floats(plan.name, grad)
        out = plan.empty(shape, grad.element, like_input(shape, grad))
        expect_shape(plan.name, "grad_output", grad, _shape(op, out, sizes, options))
        resample_gradient(plan, out, grad, *_geometry(mode, out, sizes, options, backward=True))
        return out


for _spatial, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _define(f"upsample_nearest{_spatial}d", _Mode(1))
    _define(f"_upsample_nearest_exact{_spatial}d", _Mode(1, exact=True))
    _define(f"upsample_{_linear}{_spatial}d", _Mode(2))
_define("upsample_bicubic2d", _Mode(4))
_define("_upsample_bilinear2d_aa", _Mode(2, antialiased=True))
_define("_upsample_bicubic2d_aa", _Mode(4, antialiased=True))
_define("_upsample_lanczos2d_aa", _Mode(6, antialiased=True))
