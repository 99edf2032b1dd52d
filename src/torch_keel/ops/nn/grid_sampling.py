"""`grid_sample`. PyTorch builds `affine_grid` from other ops."""

from __future__ import annotations

import functools
from typing import Any

from torch_keel.bridge.checks import expect_floats, expect_shape, must_repeat
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.nn import grid_sampling as kernels
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import Shape, View


def _sampler(
    name: str, spatial: int, x: View, grid: View, mode: int, padding: int, corners: bool
) -> tuple[kernels.Sampler, Shape]:
    """Also gives the result's shape."""
    expect_floats(name, x, grid)
    if not x.ndim == grid.ndim == spatial + 2 or 0 in x.shape[2:]:
        raise RuntimeError(
            f"{name}: expected {spatial + 2}D input with non-empty spatial dimensions, and a grid of as many, "
            f"but got {list(x.shape)} and {list(grid.shape)}"
        )
    expect_shape(name, "a grid", grid, (x.shape[0], *grid.shape[1:-1], spatial))
    if mode not in range(3 if spatial == 2 else 2) or padding not in range(3):
        raise RuntimeError(f"{name}: there is no interpolation {mode} with padding {padding} for {spatial + 2}D input")
    options = (list(kernels.TAPS)[mode], kernels.PADDINGS[padding], corners)
    return kernels.Sampler(Strided.of(grid), x.shape[2:], *options), (*x.shape[:2], *grid.shape[1:-1])


def _forward(spatial: int, plan: Plan, x: View, grid: View, *options: Any) -> View:
    sampler, shape = _sampler(plan.name, spatial, x, grid, *options)
    out = plan.empty(shape, x.element)
    kernels.sample(plan, out, x, sampler)
    return out


def _backward(
    spatial: int,
    plan: Plan,
    grad: View,
    x: View,
    grid: View,
    mode: int,
    padding: int,
    corners: bool,
    wanted: list[bool],
) -> tuple[View | None, View]:
    sampler, shape = _sampler(plan.name, spatial, x, grid, mode, padding, corners)
    expect_shape(plan.name, "grad_output", grad, shape)
    by_image, by_grid = plan.empty(x.shape, x.element) if wanted[0] else None, plan.empty(grid.shape, x.element)
    kernels.grid_gradient(plan, by_grid, grad, x, sampler)
    if by_image:
        kernels.image_gradient(plan, by_image, grad, sampler, must_repeat())
    return by_image, by_grid


for _spatial in (2, 3):
    planned(f"grid_sampler_{_spatial}d")(functools.partial(_forward, _spatial))
    planned(f"grid_sampler_{_spatial}d_backward", state=must_repeat)(functools.partial(_backward, _spatial))
