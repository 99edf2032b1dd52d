"""The special functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from torch_keel import lang as k
from torch_keel.lang import maths
from torch_keel.lang.maths import bessel, floats, gamma
from torch_keel.ops.elementwise.definitions import define

define("special_erfcx", maths.erfcx, cost=150)
define("special_ndtri", maths.ndtri, cost=150)
define("special_log_ndtr", maths.log_ndtr, cost=250)

define("lgamma", gamma.lgamma, cost=250)
define("digamma", gamma.digamma, cost=150)
define("polygamma", gamma.polygamma, cost=4000)
define("special_zeta", gamma.zeta, cost=4000)
define("igamma", gamma.igamma, cost=10_000, varies=True)
define("igammac", gamma.igammac, cost=10_000, varies=True)
define("_standard_gamma_grad", gamma.gamma_sample_slope, cost=10_000, varies=True)
define("_dirichlet_grad", gamma.beta_sample_slope, cost=10_000, varies=True)

for _n, _order in enumerate(bessel.ORDERS):
    define(f"{'special_' * _n}i{_n} special_modified_bessel_i{_n}", _order.i, cost=100)
    define(f"special_i{_n}e", _order.scaled_i, cost=100)
    define(f"special_modified_bessel_k{_n}", _order.k, cost=150)
    define(f"special_scaled_modified_bessel_k{_n}", _order.scaled_k, cost=150)
    define(f"special_bessel_j{_n}", _order.j, cost=150)
    define(f"special_bessel_y{_n}", _order.y, cost=150)
define("special_airy_ai", bessel.airy_ai, cost=200)
define("special_spherical_bessel_j0", lambda x: maths.cases(x == 0, 1.0, k.isinf(x), 0.0, maths.sin(x) / x), cost=50)

_MOST_DEGREE = k.PASS_STEPS // 2


def _degree(n: Any) -> Any:
    """The CPU converts to int64, and takes what does not fit for a negative number."""
    return k.where(abs(n) < 2.0**63, k.native("trunc", n), -1.0)


def _recurrence(n: Any, first: Any, following: Callable[[Any, Any, Any], Any]) -> Any:
    """Polynomial n of those that begin with 1 and `first`, and go on by `following(i, before, last)`."""
    pair, i = k.var((floats.like(n, 1), first)), k.var(floats.like(n, 1))
    with k.forever():
        before, last = pair.value
        k.break_if((i.value >= k.least(n, _MOST_DEGREE)) | k.isnan(last))
        pair.value = last, following(i.value, before, last)
        i.value += 1
    last = pair.value[1]
    with k.when((n > _MOST_DEGREE) & ~k.isnan(last)):
        k.fault(ValueError, f"Keel evaluates this polynomial up to degree {_MOST_DEGREE}: use the CPU for more")
    return maths.cases(n < 0, 0.0, n == 0, 1.0, last)


def _chebyshev(kind: str, shifted: bool, x: Any, n: Any) -> Any:
    x, n = x + x - 1 if shifted else x, _degree(n)
    first = {"t": x, "u": x + x, "v": x + x - 1, "w": x + x + 1}[kind]
    at_end, inside = (abs(x) == 1) & (n > 0), (abs(x) < 1) & (n > 8)
    angle, (shift, part) = maths.acos(x), {"t": (0, 1), "u": (1, 0), "v": (0.5, 1), "w": (0.5, 0)}[kind]
    wave = maths.divide(maths.sincos((n + shift) * angle)[part], maths.sincos(shift * angle)[part])
    end = floats.negated_if((x < 0) & floats.is_odd(n), 1 + n * (x * first - 1))
    steps = _recurrence(k.where(at_end | inside, 0.0, n), first, lambda _, before, last: (x + x) * last - before)
    return maths.cases(at_end, end, inside, wave, steps)


def _hermite(scale: int, x: Any, n: Any) -> Any:
    n = _degree(n)
    overflows = n > floats.pick(x, 128, 512)  # where the CPU gives up
    steps = _recurrence(k.where(overflows, 0.0, n), scale * x, lambda i, before, last: scale * (x * last - i * before))
    return k.where(overflows, math.nan, steps)


def _laguerre(x: Any, n: Any) -> Any:
    n = _degree(n)
    n = k.where(x == 0, k.least(n, 0.0), n)
    return _recurrence(n, 1 - x, lambda i, before, last: maths.divide((i + i + (1 - x)) * last - i * before, i + 1))


def _legendre(x: Any, n: Any) -> Any:
    n = _degree(n)
    n = k.where((abs(x) == 1) & (n > 0), floats.like(n, floats.is_odd(n)), n)
    return _recurrence(n, x, lambda i, before, last: maths.divide((i + i + 1) * x * last - i * before, i + 1))


def _define_polynomial(name: str, expression: Callable[..., Any], cost: float) -> None:
    define(f"special_{name}", expression, cost=cost, varies=True)


for _kind in "tuvw":
    for _prefix in ("", "shifted_"):
        _expression = functools.partial(_chebyshev, _kind, bool(_prefix))
        _define_polynomial(f"{_prefix}chebyshev_polynomial_{_kind}", _expression, 4 * _MOST_DEGREE)
_define_polynomial("hermite_polynomial_h", functools.partial(_hermite, 2), 2000)
_define_polynomial("hermite_polynomial_he", functools.partial(_hermite, 1), 2000)
_define_polynomial("laguerre_polynomial_l", _laguerre, 16 * _MOST_DEGREE)
_define_polynomial("legendre_polynomial_p", _legendre, 16 * _MOST_DEGREE)
