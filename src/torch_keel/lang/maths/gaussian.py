"""The error function and its relatives."""

from __future__ import annotations

import functools
import math
from typing import Any

from torch_keel import lang as k
from torch_keel.lang import Value
from torch_keel.lang.maths import floats
from torch_keel.lang.maths.division import divide, sqrt
from torch_keel.lang.maths.exponential import exp, exp_of_sum, log, log1p
from torch_keel.lang.maths.fitting import Fit
from torch_keel.lang.maths.floats import INF, NAN, branch, cases, negated_if, pick

_erf_near_zero = Fit(lambda mp, s: mp.erf(mp.sqrt(s)) / mp.sqrt(s), 0, 1)


@functools.cache
def _log_erfcx(end: float) -> Fit:
    return Fit(lambda mp, x: mp.log(mp.erfc(x)) + x * x, 1, end)


def erf(x: Value) -> Value:
    end = pick(x, 4.0, 6.0)  # from here on, erf rounds to 1
    size = k.where(abs(x) > end, end, abs(x))
    far = 1 - exp(k.fma(-size, size, _log_erfcx(end)(size)))
    return k.where(size < 1, x * _erf_near_zero(x * x), k.copysign(far, x))


_NDTR_END = 5.5  # past this a float32 cannot tell the distribution function from 1
_log2_mills = Fit(lambda mp, x: (mp.log(mp.ncdf(-x)) + x * x / 2) / mp.log(2), 0, _NDTR_END)


def ndtr(x: Value) -> Value:
    """The normal distribution function, within a few ULP of 1. The device's own exp2 is good enough for that."""
    if x.type is k.f64:
        return k.fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)
    tail = k.native("exp2", k.fma(x * x, -0.5 / math.log(2), _log2_mills(k.least(abs(x), _NDTR_END))))
    return k.where(x > 0, 1 - tail, tail)


def _flattened_erfcx(mp: Any, t: Any) -> Any:
    x = 2.5 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (x + 0.5)


_erfcx_fit = Fit(_flattened_erfcx, -1, 1)


def _erfcx_of_size(x: Value) -> Value:
    bounded = k.where(abs(x) > 1e30, 1e30, abs(x))
    return divide(_erfcx_fit(divide(bounded - 2.5, bounded + 2.5)), abs(x) + 0.5)


def _exp_of_square(x: Value, sign: int) -> Value:
    x = floats.clamp(x, -40.0, 40.0)
    return exp_of_sum(*floats.two_product(x, sign * x))


def erfcx(x: Value) -> Value:
    """exp(x²) erfc(x)."""
    return cases(x == 0, 1.0, x < 0, 2 * _exp_of_square(x, 1) - _erfcx_of_size(x), _erfcx_of_size(x))


def erfc(x: Value) -> Value:
    tail = _exp_of_square(x, -1) * _erfcx_of_size(x)
    return cases(x == 0, 1.0, x < 0, 2 - tail, tail)


def log_ndtr(x: Value) -> Value:
    """The logarithm of the normal distribution function."""
    t = x * math.sqrt(0.5)
    return branch(x < -1, lambda: log(0.5 * _erfcx_of_size(t)) - t * t, lambda: log1p(-0.5 * erfc(t)))


def _stretch(mp: Any, w: Any) -> Any:
    """erfinv(x) / x, where w = -log(1 - x²)."""
    x = mp.sqrt(-mp.expm1(-w))
    wanted = -w - mp.log1p(x)
    y = mp.sqrt(w)
    for _ in range(7):  # Newton's method, on log erfc
        tail = mp.erfc(y)
        y += (mp.log(tail) - wanted) * tail * mp.exp(y * y) * mp.sqrt(mp.pi) / 2
    return y / x


_stretch_middle = Fit(_stretch, 0, 4)
_stretch_near, _stretch_far = (Fit(lambda mp, r: _stretch(mp, r**-2) * r, *each) for each in ((0.2, 0.5), (0.035, 0.2)))


def _erfinv(x: Value, w: Value) -> Value:
    def tails() -> Value:
        root = sqrt(w)
        return root * k.where(root < 5, _stretch_near(1 / root), _stretch_far(1 / root))

    return k.where(w == INF, k.copysign(INF, x), x * branch(w < 4, lambda: _stretch_middle(w), tails))


def erfinv(x: Value) -> Value:
    return _erfinv(x, -log((1 - x) * (1 + x)))


def ndtri(p: Value) -> Value:
    """The inverse of the normal distribution function."""
    upper = p > 0.5
    small = k.where(upper, 1 - p, p)
    result = math.sqrt(2) * _erfinv(1 - 2 * small, -log(4 * small * (1 - small)))
    return k.where((p < 0) | (p > 1), NAN, negated_if(p < 0.5, result))
