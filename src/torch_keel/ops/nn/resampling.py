"""The modes of `interpolate`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy

from torch_keel import lang as k
from torch_keel.bridge import registry
from torch_keel.bridge.checks import expect_floats, expect_shape
from torch_keel.bridge.layouts import like_input
from torch_keel.bridge.planning import planned
from torch_keel.kernels.nn.resampling import Antialiased, Axis, Method, resample, resample_gradient
from torch_keel.ops.nn.images import result_shape
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _geometry(name: str, count: int, x: View, sizes: Sequence[int], options: Sequence[Any]) -> tuple[list[Axis], Any]:
    corners, *factors = options if count > 1 else (False, *options)
    antialiased = name.endswith(("_aa", "_aa_backward"))
    rounded = float if x.element is k.float64 and count > 1 else numpy.float32
    axes = []
    for source, target, factor in itertools.zip_longest(x.shape[2:], sizes, factors):
        # Where the CPU goes by the sizes, and not by the factor that led to them.
        whole = (target == source and count <= 2) or (target == 2 * source and name.startswith("upsample_nearest2d"))
        if corners:
            scale = (source - 1) / (target - 1) if target > 1 else 0
        else:
            scale = 1 / factor if factor and factor > 0 and not whole else source / target
        axes.append(Axis(source, target, float(rounded(scale))))
    return axes, Antialiased(count) if antialiased else Method(count, "exact" in name if count == 1 else not corners)


def _define(name: str, count: int) -> None:
    op = registry.find(name)
    if op is None:
        return

    @planned(name)
    def forward(plan: Plan, x: View, sizes: list[int], *options: Any) -> View:
        shape = result_shape(op, x, None, sizes, *options)
        if x.element is not k.uint8:
            expect_floats(name, x)
        out = plan.empty(shape, x.element, like_input(shape, x))
        resample(plan, out, x, *_geometry(name, count, x, sizes, options))
        return out

    @planned(f"{name}_backward")
    def backward(plan: Plan, grad: View, sizes: list[int], shape: list[int], *options: Any) -> View:
        expect_floats(plan.name, grad)
        out = plan.empty(shape, grad.element, like_input(shape, grad))
        expect_shape(plan.name, "grad_output", grad, result_shape(op, out, None, sizes, *options))
        resample_gradient(plan, out, grad, *_geometry(name, count, out, sizes, options))
        return out


for _spatial, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _define(f"upsample_nearest{_spatial}d", 1)
    _define(f"_upsample_nearest_exact{_spatial}d", 1)
    _define(f"upsample_{_linear}{_spatial}d", 2)
_define("upsample_bicubic2d", 4)
_define("_upsample_bilinear2d_aa", 2)
_define("_upsample_bicubic2d_aa", 4)
_define("_upsample_lanczos2d_aa", 6)
