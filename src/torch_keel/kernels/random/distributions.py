"""Samplers that reject and try again. Each gives up after a number of attempts that chance never reaches."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch_keel import lang as k
from torch_keel.kernels.random.sampling import Draws
from torch_keel.lang import Value, maths
from torch_keel.lang.maths.gamma import log_poisson

_ATTEMPTS = 200
_FEW = 10  # events to expect, below which they are counted one by one


def _first_accepted(draws: Draws, type_: k.Type, propose: Callable[[Draws], tuple[Value, Value]]) -> Value:
    result = k.var(k.const(0, type_))
    with k.loop(_ATTEMPTS) as attempt:
        result.value, accepted = propose(draws.attempt(attempt))
        k.break_if(accepted)
    return result.value


def _arrivals(draws: Draws, span: Value, wait: Callable[[Value], Value]) -> Value:
    """How many events fall in a span, where `wait` turns an exponential variate into the time to the next."""
    count, left = k.var(k.const(0, span.type)), k.var(span)
    with k.loop(_ATTEMPTS) as attempt:
        left.value -= wait(-maths.log(draws.attempt(attempt).uniform(span.type)))
        k.break_if(~(left.value >= 0))
        count.value += 1
    return count.value


def gamma(draws: Draws, shape: Value) -> tuple[Value, Value]:
    """A variate as a exp(b), since small shapes underflow. Marsaglia and Tsang's method (2000)."""
    d = k.where(shape < 1, shape + 1, shape) - 1 / 3

    def propose(mine: Draws) -> tuple[Value, Value]:
        x = mine.normal(shape.type)
        y = x * maths.rsqrt(9 * d)
        # log(1 + y) less the first three terms of its series, which would cancel.
        rest = k.where(abs(y) < 0.01, y * y * y * y * (y / 5 - 0.25), maths.log1p(y) - y * (1 - y * (0.5 - y / 3)))
        return 3 * maths.log1p(y), ((y > -1) & (maths.log(mine.uniform(shape.type)) < 3 * d * rest)) | ~maths.isfinite(
            d
        )

    boost = k.where(shape < 1, maths.log(draws.uniform(shape.type)) / shape, 0.0)
    return d, _first_accepted(draws, shape.type, propose) + boost


def poisson(draws: Draws, rate: Value) -> Value:
    """Hörmann's transformed rejection (1993)."""

    def propose(mine: Draws) -> tuple[Value, Value]:
        b = 0.931 + 2.53 * maths.sqrt(rate)
        a = 0.02483 * b - 0.059
        offset, height = _hat(mine, a, b, 1.1239 + 1.1328 / (b - 3.4))
        count = maths.floor(rate + (offset + 0.43))
        return count, (count >= 0) & (height <= log_poisson(count, rate))

    many = (rate >= _FEW) & maths.isfinite(rate)
    count = maths.branch(
        many, lambda: _first_accepted(draws, rate.type, propose), lambda: _arrivals(draws, rate, lambda x: x)
    )
    return k.where(maths.isfinite(rate), count, rate)


def _hat(draws: Draws, a: Value, b: Value, scale: Value) -> tuple[Value, Value]:
    """A point under Hörmann's hat function: its distance from the centre, and the logarithm of its height."""
    u = draws.uniform(a.type) - 0.5
    edge = 0.5 - abs(u)
    return (2 * a / edge + b) * u, maths.log(draws.uniform(a.type) * scale / (a / (edge * edge) + b))


def binomial(draws: Draws, n: Value, chance: Value) -> Value:
    """Hörmann's transformed rejection too, on the rarer outcome."""
    p = k.least(chance, 1 - chance)
    mean = n * p

    def weight(count: Value) -> Value:
        return log_poisson(count, mean) + log_poisson(n - count, n - mean)

    def propose(mine: Draws) -> tuple[Value, Value]:
        deviation = maths.sqrt(mean * (1 - p))
        b = 1.15 + 2.53 * deviation
        offset, height = _hat(mine, 0.0248 * b + 0.01 * p - 0.0873, b, (2.83 + 5.1 / b) * deviation)
        count = maths.floor(mean + (offset + 0.5))
        return count, (count >= 0) & (count <= n) & (height <= weight(count) - weight(maths.floor(mean + p)))

    def few() -> Value:
        return _arrivals(draws, n, lambda x: k.native("ceil", x / -maths.log1p(-p)))

    count = k.where(p > 0, maths.branch(mean >= _FEW, lambda: _first_accepted(draws, n.type, propose), few), 0.0)
    return maths.cases(n <= 0, 0.0, k.isnan(chance), math.nan, chance > 0.5, n - count, count)
