"""What is read off a factor's diagonal: where a factorisation failed, and determinants."""

from __future__ import annotations

from dataclasses import dataclass

from torch_keel import lang as k
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import Extreme, Product, Reducer
from torch_keel.kernels.linalg.matrices import Matrices, count_of
from torch_keel.kernels.linalg.numbers import quotient
from torch_keel.lang import Size, State, Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_NONE = 2**31 - 1


def _failure(at: Values, i: Value, factors: Matrices, positive: bool) -> Term:
    x = factors.at(at[0])[i, i]
    return i + 1, ~(x.real > 0) | k.isnan(x) if positive else x == 0


def _zero_if_none(first: Value) -> Value:
    return k.where(first == _NONE, 0, first)


def first_failure(plan: Plan, info: View, factors: View, positive: bool = False) -> View:
    """LAPACK's `info`: the place, from 1, of the first diagonal element that is zero, or else is not `positive`."""
    outputs, length = [info.view(count_of(factors))], min(factors.shape[-2:])
    fold(plan, Extreme(k.i32, False), outputs, length, _failure, Matrices.of(factors), positive, finish=_zero_if_none)
    return info


def _signed(at: Values, i: Value, factors: Matrices, pivots: Matrices) -> Term:
    x = factors.at(at[0])[i, i]
    return k.where(pivots.at(at[0])[i, 0] == i + 1, x, -x), True


@dataclass(frozen=True)
class _SignAndLog(Reducer):
    """A product as its sign and the logarithm of its size."""

    @property
    def state(self) -> tuple[k.Type, ...]:
        return self.type, self.type.real

    def identity(self) -> State:
        return k.const(1, self.type), k.const(0, self.type.real)

    def start(self, item: Value, position: Size) -> State:
        size = maths.absolute(item)
        if self.type.is_complex:
            return k.where(size == 0, 0.0, quotient(item, size)), maths.log(size)
        return k.cast(item > 0, self.type) - k.cast(item < 0, self.type), maths.log(size)

    def combine(self, a: State, b: State) -> State:
        return a[0] * b[0], a[1] + b[1]


def determinant(plan: Plan, outputs: list[View], factors: View, pivots: View) -> None:
    """From an LU factorisation. With two outputs, its sign and the logarithm of its size."""
    reducer = (Product if len(outputs) == 1 else _SignAndLog)(factors.element.type)
    flat = [output.view(count_of(factors)) for output in outputs]
    fold(plan, reducer, flat, factors.shape[-1], _signed, Matrices.of(factors), Matrices.of(pivots.unsqueeze(-1)))
