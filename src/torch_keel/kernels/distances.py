"""p-norms of the differences between rows, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import Extreme, Sum
from torch_keel.kernels.general.triangles import Triangle
from torch_keel.lang import Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


class _Norm(NamedTuple):
    """A p-norm. The usual ones have kernels of their own, with no call of `pow`."""

    kind: str  # "0", "1", "2", "inf", or "p" for any other
    p: Value

    @classmethod
    def of(cls, p: float, view: View) -> _Norm:
        return cls({0: "0", 1: "1", 2: "2", math.inf: "inf"}.get(p, "p"), k.passed(k.Scalar(p, view.element.type)))

    def term(self, gap: Value) -> Value:
        if self.kind == "0":
            return k.where(k.isnan(gap), gap, k.cast(gap != 0, gap.type))
        return maths.pow(abs(gap), self.p) if self.kind == "p" else gap * gap if self.kind == "2" else abs(gap)

    def slope(self, gap: Value, distance: Value) -> Value:
        sign = k.cast(gap > 0, gap.type) - k.cast(gap < 0, gap.type)
        if self.kind in ("0", "1", "inf"):
            return sign if self.kind == "1" else k.where((abs(gap) == distance) & (self.kind == "inf"), sign, 0.0)
        slope = gap / distance if self.kind == "2" else sign * maths.pow(abs(gap) / distance, self.p - 1)
        return k.where((distance == 0) | (gap == 0), 0.0, slope)


def _root(total: Value, norm: _Norm) -> Value:
    return maths.pow(total, 1 / norm.p) if norm.kind == "p" else maths.sqrt(total) if norm.kind == "2" else total


def _measure(plan: Plan, out: View, features: int, p: float, term: Callable[..., Term], *args: object) -> None:
    norm, type_ = _Norm.of(p, out), out.element.type
    reducer = Extreme(type_, True) if p == math.inf and features else Sum(type_)
    options: dict[str, Any] = {"adjacent": features >= 32, "cost": 60 if norm.kind == "p" else 12}
    fold(plan, reducer, [out], features, term, norm, *args, finish=_root, finish_args=[norm], **options)


def _across(at: Values, feature: Value, norm: _Norm, a: Strided, b: Strided) -> Term:
    return norm.term(a.get([at[0], at[1], feature]) - b.get([at[0], at[2], feature])), True


def across(plan: Plan, out: View, a: View, b: View, p: float) -> None:
    """[batch, i, j] from [batch, i, feature] and [batch, j, feature]."""
    _measure(plan, out, a.shape[2], p, _across, Strided.of(a), Strided.of(b))


def _across_slope(at: Values, j: Value, norm: _Norm, grad: Strided, a: Strided, b: Strided, distances: Strided) -> Term:
    pair = [at[0], at[1], j]
    return grad.get(pair) * norm.slope(a.get(at) - b.get([at[0], j, at[2]]), distances.get(pair)), True


def across_gradient(plan: Plan, out: View, grad: View, a: View, b: View, distances: View, p: float) -> None:
    views = map(Strided.of, (grad, a, b, distances))
    fold(plan, Sum(out.element.type), [out], b.shape[1], _across_slope, _Norm.of(p, out), *views, cost=60)


def _within(at: Values, feature: Value, norm: _Norm, x: Strided, pairs: Triangle) -> Term:
    i, j = pairs.place(at[0])
    return norm.term(x.get([i, feature]) - x.get([j, feature])), True


def within(plan: Plan, out: View, x: View, p: float) -> None:
    """For each pair of rows i < j."""
    _measure(plan, out, x.shape[1], p, _within, Strided.of(x), Triangle.of(x.shape[0], x.shape[0], 1, upper=True))


def _within_slope(
    at: Values, j: Value, norm: _Norm, grad: Strided, x: Strided, distances: Strided, rows: Value
) -> tuple[Value, Value]:
    low, high = k.cast(k.least(at[0], j), k.i64), k.greatest(at[0], j)
    pair, other = [low * rows - ((low * (low + 3)) >> 1) + high - 1], j != at[0]
    return grad.get(pair, other) * norm.slope(x.get(at) - x.get([j, at[1]]), distances.get(pair, other)), other


def within_gradient(plan: Plan, out: View, grad: View, x: View, distances: View, p: float) -> None:
    views = map(Strided.of, (grad, x, distances))
    fold(plan, Sum(out.element.type), [out], x.shape[0], _within_slope, _Norm.of(p, out), *views, x.shape[0], cost=60)
