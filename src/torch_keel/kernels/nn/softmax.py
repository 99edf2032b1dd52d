"""Softmax and its gradients."""

from __future__ import annotations

from dataclasses import dataclass

from torch_keel import lang as k
from torch_keel.kernels.general.normalize import Stage, normalize
from torch_keel.kernels.general.reducers import Extreme, Sum
from torch_keel.lang import State, Value, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


@dataclass(frozen=True)
class Peak(Extreme):
    """The largest, by one instruction. It may pass over a NaN, which then reaches the sum of exponentials anyway."""

    largest: bool = True

    def combine(self, a: State, b: State) -> State:
        return (k.greatest(a[0], b[0]),)


def first(x: Value, *_: object) -> Value:
    return x


def as_is(*state: Value) -> State:
    return state


def _exponential(x: Value, peak: Value) -> Value:
    return maths.exp(x - peak)


def _reciprocal(total: Value) -> State:
    return (1 / total,)


def _logarithm(total: Value) -> State:
    return (maths.log(total),)


def _probability(x: Value, peak: Value, scale: Value) -> Value:
    return _exponential(x, peak) * scale


def _safe_probability(x: Value, peak: Value, scale: Value) -> Value:
    return k.where(peak == -float("inf"), 0.0, _probability(x, peak, scale))


def _log_probability(x: Value, peak: Value, log_total: Value) -> Value:
    return x - peak - log_total


_FORMS = {
    "plain": (_reciprocal, _probability),
    "safe": (_reciprocal, _safe_probability),  # a row of minus infinity gives zeros
    "log": (_logarithm, _log_probability),
}


def softmax(plan: Plan, out: View, x: View, axis: int, form: str) -> None:
    type_, (finish, final) = x.element.type, _FORMS[form]
    peak = Extreme(type_, True) if form == "safe" else Peak(type_)  # a NaN among minus infinities must be seen
    stages = [Stage(peak, first, as_is, 1), Stage(Sum(type_), _exponential, finish, 1)]
    normalize(plan, stages, final, [out], [x], [axis])


def weighted(grad: Value, y: Value) -> Value:
    return grad * y


def _gradient(grad: Value, y: Value, total: Value) -> Value:
    return y * (grad - total)


def _log_gradient(grad: Value, y: Value, total: Value) -> Value:
    return grad - maths.exp(y) * total


def softmax_gradient(plan: Plan, out: View, grad: View, y: View, axis: int, log: bool) -> None:
    stage = Stage(Sum(y.element.type), first if log else weighted, as_is, 1)
    normalize(plan, [stage], _log_gradient if log else _gradient, [out], [grad, y], [axis])
