"""Bessel functions of orders 0 and 1, and Airy's function."""

from __future__ import annotations

import math
from typing import Any

from torch_keel import lang as k
from torch_keel.lang import Number, Value
from torch_keel.lang.maths.division import divide, rsqrt, sqrt
from torch_keel.lang.maths.exponential import exp, log
from torch_keel.lang.maths.fitting import Fit
from torch_keel.lang.maths.floats import INF, NAN, branch, cases, negated_if
from torch_keel.lang.maths.trigonometric import sincos


def _scaled_k(mp: Any, order: Any, x: Any) -> Any:
    """√x exp(x) K(x), by the trapezium rule on ∫ exp(x - x cosh t) cosh(order t): mpmath's own takes seconds."""
    step = 1 / (8 * mp.sqrt(x))
    terms = (mp.exp(x - x * mp.cosh(i * step)) * mp.cosh(order * i * step) for i in range(1, 85))
    return mp.sqrt(x) * step * (0.5 + mp.fsum(terms))


def _regular_part(mp: Any, order: int, s: Any) -> Any:
    """The power series that Y and K have beside their logarithm and pole, in s = ±x²."""
    total, term, weight = 0, mp.mpf(1) / 2**order, order - 2 * mp.euler
    for i in range(1, 40):
        total += term * weight
        term, weight = term * s / (4 * i * (i + order)), weight + mp.mpf(1) / i + mp.mpf(1) / (i + order)
    return total / 2


def _hankel(mp: Any, order: int, x: Any) -> Any:
    """P + iQ, where J + iY = √(2 / πx) (P + iQ) exp(i (x - order π/2 - π/4)). From Hankel's integral."""
    step, power = mp.mpf(1) / 4, order - mp.mpf(1) / 2
    points = [(i + 0.5) * step for i in range(30)]
    terms = (mp.exp(-u * u) * u ** (2 * order) * (1 + 0.5j * u * u / x) ** power for u in points)
    return 2 * step * mp.fsum(terms) / mp.gamma(power + 1)


class _Order:
    """I, J, K and Y of one order. Each has a series near zero, and an asymptotic form further out."""

    def __init__(self, n: int) -> None:
        self.n = n
        self._i_near = Fit(lambda mp, s: mp.besseli(n, mp.sqrt(s)) / mp.sqrt(s) ** n, 0, 64)
        self._i_far = Fit(lambda mp, u: mp.besseli(n, 1 / u) * mp.exp(-1 / u) / mp.sqrt(u), 0, 1 / 8)
        self._j_near = Fit(lambda mp, s: mp.besselj(n, mp.sqrt(s)) / mp.sqrt(s) ** n, 0, 25)
        self._k_near = Fit(lambda mp, s: _regular_part(mp, n, s), 0, 4)
        self._k_far = Fit(lambda mp, u: _scaled_k(mp, n, 1 / u), 0, 1 / 2)
        self._y_near = Fit(lambda mp, s: _regular_part(mp, n, -s), 0, 25)
        self._p = Fit(lambda mp, s: _hankel(mp, n, 1 / mp.sqrt(s)).real, 0, 1 / 25)
        self._q = Fit(lambda mp, s: _hankel(mp, n, 1 / mp.sqrt(s)).imag / mp.sqrt(s), 0, 1 / 25)

    def _series(self, fit: Fit, x: Value) -> Value:
        return x * fit(x * x) if self.n else fit(x * x)

    def _signed(self, x: Value, value: Value) -> Value:
        return negated_if(x < 0, value) if self.n else value

    def _i_from_afar(self, x: Value) -> Value:
        return self._signed(x, self._i_far(1 / abs(x)) * rsqrt(abs(x)))

    def i(self, x: Value) -> Value:
        return k.where(abs(x) <= 8, self._series(self._i_near, x), exp(abs(x)) * self._i_from_afar(x))

    def scaled_i(self, x: Value) -> Value:
        return k.where(abs(x) <= 8, self._series(self._i_near, x) * exp(-abs(x)), self._i_from_afar(x))

    def _k(self, x: Value, near_scale: Number, far_scale: Number) -> Value:
        near = self._series(self._k_near, x) - log(0.5 * x) * self._series(self._i_near, x)
        near = divide(1.0, x) - near if self.n else near
        return cases(x == 0, INF, x <= 2, near * near_scale, self._k_far(1 / x) * rsqrt(x) * far_scale)

    def k(self, x: Value) -> Value:
        return self._k(x, 1.0, exp(-x))

    def scaled_k(self, x: Value) -> Value:
        return self._k(x, exp(x), 1.0)

    def _wave(self, x: Value) -> Value:
        """J + iY, far from zero."""
        sine, cosine = sincos(x)
        turn = k.Complex(sine - cosine, -sine - cosine) if self.n else k.Complex(cosine + sine, sine - cosine)
        return k.Complex(self._p(1 / (x * x)), self._q(1 / (x * x)) / x) * turn * (rsqrt(x) / math.sqrt(math.pi))

    def j(self, x: Value) -> Value:
        return k.where(abs(x) <= 5, self._series(self._j_near, x), self._signed(x, self._wave(abs(x)).real))

    def y(self, x: Value) -> Value:
        near = log(0.5 * x) * self._series(self._j_near, x) - self._series(self._y_near, x)
        near = near - divide(1.0, x) if self.n else near
        return cases(x == 0, -INF, x <= 5, near * (2 / math.pi), self._wave(x).imag)


ORDERS = (_Order(0), _Order(1))


def _airy_wave(mp: Any, u: Any) -> Any:
    """The slowly changing part of Ai(-x) + i Bi(-x), as a function of u = 1 / (2/3 x^1.5)."""
    x = mp.cbrt(1.5 / u) ** 2
    return mp.mpc(mp.airyai(-x), mp.airybi(-x)) * mp.root(x, 4) * mp.expj(1 / u)


_airy_left, _airy_right = (Fit(lambda mp, x: mp.airyai(x), *bounds) for bounds in ((-4, 0), (0, 4)))
_airy_decay = Fit(lambda mp, u: _scaled_k(mp, mp.mpf(1) / 3, 1 / u) / (mp.pi * mp.sqrt(2)), 0, 3 / 16)
_airy_cosine = Fit(lambda mp, u: _airy_wave(mp, u).real, 0, 3 / 16)
_airy_sine = Fit(lambda mp, u: _airy_wave(mp, u).imag, 0, 3 / 16)


def airy_ai(x: Value) -> Value:
    def far() -> Value:
        root = sqrt(abs(x))
        phase = divide(2 * abs(x) * root, 3.0)
        (sine, cosine), u = sincos(phase), 1 / phase
        return rsqrt(root) * k.where(
            x > 0, exp(-phase) * _airy_decay(u), _airy_cosine(u) * cosine + _airy_sine(u) * sine
        )

    return k.where(k.isinf(x), NAN, branch(abs(x) <= 4, lambda: k.where(x < 0, _airy_left(x), _airy_right(x)), far))
