"""`cdist` and `pdist`."""

from __future__ import annotations

import math
from typing import Any

from torch_keel import lang as k
from torch_keel.bridge.checks import expect_floats, require
from torch_keel.bridge.layouts import broadcast
from torch_keel.bridge.planning import planned
from torch_keel.kernels import distances as kernels
from torch_keel.kernels.general.elementwise import reshaped
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import Shape, View


def _stacked(plan: Plan, batch: Shape, *views: View) -> list[View]:
    return [reshaped(plan, x.expand((*batch, *x.shape[-2:])), math.prod(batch), *x.shape[-2:]) for x in views]


@planned("_cdist_forward")
def cdist(plan: Plan, a: View, b: View, p: float, mode: Any) -> View:
    expect_floats("cdist", a, b)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1] or not p >= 0:
        shapes = f"{list(a.shape)}, {list(b.shape)}"
        raise RuntimeError(f"cdist: expected matrices with as many columns and p >= 0, but got {shapes} and p = {p}")
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    out = plan.empty((*batch, a.shape[-2], b.shape[-2]), a.element)
    results, a, b = _stacked(plan, batch, out, a, b)
    kernels.across(plan, results, a, b, p)
    return out


@planned("_cdist_backward")
def cdist_backward(plan: Plan, grad: View, a: View, b: View, p: float, distances: View) -> View:
    fits = min(a.ndim, b.ndim) >= 2 and a.shape[-1] == b.shape[-1]
    fits = fits and grad.shape[-2:] == distances.shape[-2:] == (a.shape[-2], b.shape[-2])
    require(fits, f"_cdist_backward: {grad} and {distances} are not the distances between {a} and {b}")
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    out = plan.empty((*batch, *a.shape[-2:]), a.element)
    results, grad, a, b, distances = _stacked(plan, batch, out, grad, a, b, distances)
    kernels.across_gradient(plan, results, grad, a, b, distances, p)
    return out


@planned("_pdist_forward")
def pdist(plan: Plan, x: View, p: float = 2) -> View:
    expect_floats("pdist", x)
    out = plan.empty((k.through(math.comb, x.shape[0], 2),), x.element)
    kernels.within(plan, out, x, p)
    return out


@planned("_pdist_backward")
def pdist_backward(plan: Plan, grad: View, x: View, p: float, distances: View) -> View:
    fits = x.ndim == 2 and grad.shape == distances.shape == (k.through(math.comb, x.shape[0], 2),)
    require(fits, f"_pdist_backward: {grad} and {distances} are not the distances between the rows of {x}")
    out = plan.empty(x.shape, x.element)
    kernels.within_gradient(plan, out, grad, x, distances, p)
    return out
