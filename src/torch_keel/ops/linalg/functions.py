"""The matrix exponential, and the cross product."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.checks import require
from torch_keel.bridge.layouts import broadcast, wrap_axis
from torch_keel.bridge.planning import operation, planned
from torch_keel.bridge.registry import direct
from torch_keel.kernels.gemm.matmul import matmul
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import elementwise, generate, reshaped
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Extreme, Sum
from torch_keel.kernels.linalg.matrices import count_of
from torch_keel.lang import maths
from torch_keel.ops.linalg import checks
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

# Taylor's series is summed as a polynomial in the fourth power, whose coefficients are cubics. Up to this norm, the
# terms left out are below the precision.
_CUBICS = 5
_LARGEST_NORM = {k.f32: 2.0, k.f64: 1.0}


def _halvings(norm: Any) -> Any:
    """How often a matrix must be halved. None helps one that is not finite."""
    count = maths.floor(maths.log2(norm * (1 / _LARGEST_NORM[norm.type]))) + 1
    return k.cast(k.where(maths.isfinite(norm) & (count > 0), count, 0.0), k.i32)


def _halved(x: Any, halvings: Any, norm: Any) -> Any:
    return k.where(maths.isfinite(norm), x * maths.exp2(k.cast(-halvings, norm.type)), math.nan)


def _cubic(at: Any, powers: Any, weights: Any) -> Any:
    terms = [power.get(at) * weight for power, weight in zip(powers, weights[1:])]
    return terms[2] + terms[1] + terms[0] + k.where(at[1] == at[2], weights[0], 0.0)


def _plan_series(plan: Plan, a: View) -> tuple[View, View, View]:
    """The exponential of each matrix once it is halved enough, how often that was, and the most often."""
    count, n, part = count_of(a), a.shape[-1], a.element.type.real
    a = reshaped(plan, a, count, n, n)
    *powers, total, spare = (plan.empty(a.shape, k.holder(a.element.type)) for _ in range(6))
    sums, norms = plan.empty((count, n), k.holder(part)), plan.empty((count, 1, 1), k.holder(part))
    halvings, most = plan.empty(norms.shape, k.int32), plan.empty((), k.int32)
    reduce(plan, Sum(part), [sums], [a], [1], prepare=maths.absolute)
    reduce(plan, Extreme(part, True), [norms], [sums], [1])
    elementwise(plan, _halvings, [halvings], [norms], cost=40)
    reduce(plan, Extreme(k.i32, True), [most], [halvings], [0, 1, 2])

    elementwise(plan, _halved, [powers[0]], [a, halvings, norms], cost=40)
    for lower, higher in zip(powers, powers[1:]):
        matmul(plan, higher, lower, powers[0])
    for cubic in reversed(range(_CUBICS)):
        weights = [k.Scalar(1 / math.factorial(4 * cubic + i), part) for i in range(4)]
        total, spare = spare, total
        generate(plan, _cubic, [total], [Strided.of(power) for power in powers[:3]], weights)
        if cubic < _CUBICS - 1:
            matmul(plan, total, spare, powers[3], addend=total)
    return total, halvings, most


def _if_due(square: Any, x: Any, halvings: Any, done: Any) -> Any:
    return k.where(done < halvings, square, x)


def _plan_square(plan: Plan, x: View, halvings: View, done: k.Late) -> View:
    square = matmul(plan, plan.empty(x.shape, x.element), x, x)
    elementwise(plan, _if_due, [square], [square, x, halvings, k.Scalar(done, k.i32)])
    return square


_series = operation(_plan_series, "linalg_matrix_exp.series")
_square = operation(_plan_square, "linalg_matrix_exp.square", late=["done"])


@direct("linalg_matrix_exp")
def matrix_exp(a: Tensor) -> Tensor:
    checks.is_square("linalg.matrix_exp", a)
    inexact = a.is_floating_point() or a.is_complex()
    require(inexact, f"linalg.matrix_exp: Expected a floating point or complex tensor as input. Got {a.dtype}")
    if a.shape[-1] == 1 or not a.numel():
        return torch.exp(a)
    x, halvings, most = _series(a)
    for done in range(most.item()):
        x = _square(x, halvings, done)
    return x.view(a.shape).to(a.dtype)  # type: ignore[no-any-return]


def _cross(*parts: Any) -> tuple[Any, ...]:
    a, b = parts[:3], parts[3:]
    with k.exact():  # a vector's product with itself must be zero
        return tuple(a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3))


@planned("linalg_cross")
def cross(plan: Plan, a: View, b: View, *, dim: int = -1) -> View:
    require(a.ndim == b.ndim, "linalg.cross: inputs must have the same number of dimensions.")
    axis = wrap_axis(dim, a.ndim)
    sizes = [view.shape[axis] if view.ndim else 1 for view in (a, b)]
    require(sizes == [3, 3], f"linalg.cross: inputs dimension {dim} must have length 3. Got {sizes[0]} and {sizes[1]}")
    checks.same_dtype("linalg.cross", a, b, "input and other")
    require(a.element is not k.bool8, "linalg.cross: not implemented for 'Bool'")
    result = plan.empty(broadcast(a.shape, b.shape), a.element)
    parts = [view.select(axis, i) for view in (result, a, b) for i in range(3)]
    elementwise(plan, _cross, parts[:3], parts[3:], cost=12)
    return result
