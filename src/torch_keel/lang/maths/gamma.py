"""The gamma function's family."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch_keel import lang as k
from torch_keel.lang import Number, State, Value
from torch_keel.lang.maths import floats
from torch_keel.lang.maths.division import divide, sqrt
from torch_keel.lang.maths.exponential import exp, expm1, expm1_bend, log, log1p, log1p_bend, pow
from torch_keel.lang.maths.fitting import Fit
from torch_keel.lang.maths.floats import INF, NAN, branch, cases, is_whole, like, negated_if, pick
from torch_keel.lang.maths.trigonometric import sincospi

_LARGE = 8  # from here on, the asymptotic forms serve
_HALF_LOG_TAU = math.log(math.tau) / 2


def _stirling_error(mp: Any, s: Any) -> Any:
    x = 1 / mp.sqrt(s)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


_stirling_fit = Fit(_stirling_error, 0, _LARGE**-2)
_lgamma_near_two = Fit(lambda mp, z: mp.loggamma(2 + z) / z, -0.5, 0.5)
_digamma_tail = Fit(lambda mp, s: (-mp.log(s) / 2 - mp.sqrt(s) / 2 - mp.digamma(1 / mp.sqrt(s))) / s, 0, _LARGE**-2)


def _stirling_tail(x: Value) -> Value:
    return _stirling_fit(1 / (x * x)) / x


def _lgamma_of_positive(x: Value) -> Value:
    def small() -> Value:
        whole, _ = floats.nearest(x)
        with k.exact():
            z = x - whole
        product = like(x, 1)
        for i in range(2, _LARGE):
            product *= k.where(whole > i, z + i, 1.0)
        steps = k.where(whole < 1, -log(x), log(product)) - k.where(whole < 2, log1p(z), 0.0)
        return k.fma(z, _lgamma_near_two(z), steps)

    return branch(x < _LARGE, small, lambda: k.fma(x - 0.5, log(x) - 1, _HALF_LOG_TAU - 0.5 + _stirling_tail(x)))


def lgamma(x: Value) -> Value:
    result = k.var(_lgamma_of_positive(abs(x)))
    with k.when(x < -(2.0**-60)):
        result.value = -log(abs(x * sincospi(x)[0]) * (1 / math.pi)) - result.value
    return k.where(k.isinf(x) | ((x <= 0) & is_whole(x)), INF, result.value)


def digamma(x: Value) -> Value:
    y, total = k.where(x < 0, 1 - x, x), like(x, 0)
    near = y < _LARGE
    for i in reversed(range(_LARGE)):
        total += 1 / (y + i)
    y = k.where(near, y + _LARGE, y)
    square = 1 / (y * y)
    result = log(y) - (0.5 / y + square * _digamma_tail(square)) - k.where(near, total, 0.0)
    sine, cosine = sincospi(x)
    reflected = k.where(is_whole(x), NAN, result - math.pi * divide(cosine, sine))
    return cases(x == 0, -k.copysign(INF, x), x < 0, reflected, result)


# B(2j) / (2j)!, from the Bernoulli numbers.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
_EULER_MACLAURIN = [b / math.factorial(2 * j) for j, b in enumerate(_BERNOULLI, 1)]


def _zeta_of_positive(s: Value, q: Value) -> Value:
    total, terms = k.var(like(s, 0)), pick(s, 8, 14)
    last = k.var(like(s, 0))
    with k.loop(terms + 1) as i:
        total.value += last.value
        last.value = pow(q + like(q, i), -s)
    w, tail = q + terms, like(s, 0)
    for j in reversed(range(pick(s, 5, 9))):
        tail = k.fma(tail, (s + (2 * j + 1)) / w * ((s + (2 * j + 2)) / w), _EULER_MACLAURIN[j])
    return total.value + k.where(last.value == 0, 0.0, last.value * (divide(w, s - 1) + 0.5 + tail * s / w))


def zeta(s: Number, q: Value) -> Value:
    """Hurwitz's: the sum of (q + i) ** -s."""
    s = like(q, s)
    part = q - floats.floor(q)
    result = k.var(_zeta_of_positive(s, k.where(q > 0, q, part)))
    with k.when(q < 0):  # the terms below zero are a difference of two such sums
        result.value += negated_if(floats.is_odd(s), _zeta_of_positive(s, 1 - part) - _zeta_of_positive(s, 1 - q))
    return cases(s == 1, INF, s < 1, NAN, (q <= 0) & is_whole(q), INF, (q < 0) & ~is_whole(s), NAN, result.value)


def polygamma(n: int, x: Value) -> Value:
    factorial = float(math.factorial(n)) if n <= 170 else INF
    return (-1) ** (n + 1) * factorial * zeta(n + 1, x) if n else digamma(x)


def log_poisson(n: Value, rate: Value) -> Value:
    """log(rate**n exp(-rate) / n!), without the cancellation of its large terms."""

    def large() -> Value:
        gap = rate - n
        deviance = k.where(abs(gap) < 0.29 * n, n * log1p_bend(divide(gap, n)), n * log(divide(rate, n)) - gap)
        return deviance - 0.5 * log(n) - _HALF_LOG_TAU - _stirling_tail(n)

    return branch(n < _LARGE, lambda: n * log(rate) - rate - _lgamma_of_positive(n + 1), large)


def _tail_integral(width: Value, integrand: Callable[[Value], tuple[Value, Number]]) -> Value:
    """The integral of exp(f(s)) g(s) over s > 0, where `integrand` gives both, and f falls on the scale of `width`.

    With s = exp(t - exp(-t)) the terms die off so fast at both ends that their plain sum is right to the last digit.
    """
    step, total = pick(width, 1 / 8, 1 / 16), k.var(like(width, 0))
    with k.loop(2000) as i:
        t = like(width, i) * step - pick(width, 3.0, 3.75)
        bend = exp(-t)
        s = width * exp(t - bend)
        exponent, factor = integrand(s)
        k.break_if(~(exponent > pick(width, -24.0, -45.0)))
        total.value += exp(exponent) * factor * s * (1 + bend)
    return total.value * step


def _gamma_tail(a: Value, x: Value, factor: Callable[[Value], Number]) -> tuple[Value, Value]:
    """Whether x is in the gamma distribution's upper tail, and an integral over the tail that it is in.

    The variable is s = log(t / x), and the integrand is `factor(s)` times the density at t relative to that at x.
    """
    upper = x > k.greatest(a, 1.0)

    def integrand(size: Value) -> tuple[Value, Number]:
        s = k.where(upper, size, -size)
        return k.where(size < 0.34, (a - x) * s - x * expm1_bend(s), a * s - x * expm1(s)), factor(s)

    return upper, _tail_integral(1 / (abs(a - x) + sqrt(x)), integrand)


def _incomplete(a: Value, x: Value) -> State:
    upper, integral = _gamma_tail(a, x, lambda _: 1.0)
    tail = k.least(a * integral * exp(log_poisson(a, x)), 1.0)
    at_end, at_start = (a == 0) | k.isinf(x), (x == 0) | k.isinf(a)
    upper, tail = (upper | at_end) & ~at_start, k.where(at_end | at_start, 0.0, tail)
    tail = k.where((a >= 0) & (x >= 0) & ~(at_end & at_start & (a == x)), tail, NAN)
    return k.where(upper, (1 - tail, tail), (tail, 1 - tail))


def igamma(a: Value, x: Value) -> Value:
    """The gamma distribution function."""
    return _incomplete(a, x)[0]


def igammac(a: Value, x: Value) -> Value:
    return _incomplete(a, x)[1]


def gamma_sample_slope(a: Value, x: Value) -> Value:
    """How a sample x of the gamma distribution moves with the shape a, at a fixed quantile."""
    score = log(x) - digamma(a)
    upper, integral = _gamma_tail(a, x, lambda s: s + score)
    return k.where(x == 0, 0.0, negated_if(~upper, x * integral))


def beta_sample_slope(x: Value, a: Value, total: Value) -> Value:
    """The same for the beta distribution of a and total - a, over 1 - x. The integral is in the logit."""
    upper, score = x * total > a, log(x) + digamma(total) - digamma(a)
    fall, share = k.where(upper, (total - a, 1 - x), (a, x))

    def integrand(s: Value) -> tuple[Value, Value]:
        shrunk = log1p(share * expm1(-s))
        return -fall * s - total * shrunk, score - shrunk - k.where(upper, 0.0, s)

    width = 1 / (abs(a - x * total) + sqrt(total * x * (1 - x)))
    return k.where(x == 0, 0.0, negated_if(~upper, x * _tail_integral(width, integrand)))
