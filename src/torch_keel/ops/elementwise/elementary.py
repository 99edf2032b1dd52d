"""Roots, exponentials, logarithms and circular functions."""

from __future__ import annotations

import math
from typing import Any

from torch_keel import lang as k
from torch_keel.bridge import registry, tangles
from torch_keel.lang import maths
from torch_keel.ops.elementwise.definitions import define

for _name in (
    "sqrt rsqrt hypot exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 "
    "sinh cosh tanh asinh acosh atanh erf erfc erfinv"
).split():
    define(_name, getattr(maths, _name), cost=50)


def logaddexp(a: Any, b: Any) -> Any:
    x, y = k.cast(a, a.type.real), k.cast(b, b.type.real)
    large, small = k.where(x < y, (b, a), (a, b))
    same_infinity = k.isinf(x) & (x == y)
    return k.where(same_infinity, large, large + maths.log1p(maths.exp(small - large)))


def _logaddexp2(a: Any, b: Any) -> Any:
    rest = maths.log1p(maths.exp2(-abs(a - b))) * math.log2(math.e)
    return k.where(k.isinf(a) & (a == b), a, k.maximum(a, b) + rest)


def _weighted(weight: Any, y: Any, logarithm: Any) -> Any:
    return maths.cases(k.isnan(y), y, weight == 0, 0.0, weight * logarithm)


def _sinc(x: Any) -> Any:
    sine = maths.sin(x * math.pi) if x.type.is_complex else maths.sincospi(x)[0]
    return k.where(x == 0, 1.0, maths.divide(sine, x * math.pi))


def _logit(x: Any, eps: Any) -> Any:
    if eps is not None:
        x = k.where(eps < 0, x, maths.clamp(x, eps, 1 - eps))
    return maths.log(maths.divide(x, 1 - x))


def _logit_backward(grad: Any, x: Any, eps: Any) -> Any:
    slope = maths.divide(grad, x * (1 - x))
    free = k.where((x < 0) | (x > 1), math.nan, slope)
    return free if eps is None else maths.cases(eps < 0, free, (x < eps) | (x > 1 - eps), 0.0, slope)


define("logaddexp", logaddexp, cost=80)
define("logaddexp2", _logaddexp2, cost=80)
define("xlogy", lambda x, y: _weighted(x, y, maths.log(y)), cost=50)
define("special_xlog1py", lambda x, y: _weighted(x, y, maths.log1p(y)), cost=50)
define("special_entr", lambda x: maths.cases(x == 0, 0.0, x < 0, -math.inf, -x * maths.log(x)), cost=50)
define("sinc", _sinc, cost=50)
define("logit", _logit, cost=50)
define("logit_backward", _logit_backward)


def _polar(size: Any, angle: Any) -> Any:
    sine, cosine = maths.sincos(angle.real)
    return k.Complex(size.real * cosine, size.real * sine)


def _ldexp(x: Any, n: Any) -> Any:
    if x.type.is_complex:
        return x * maths.exp2(n)
    half = maths.floor(maths.clamp(n, -4096.0, 4096.0) * 0.5)  # 2**n may overflow where the product does not
    with k.exact():
        return x * maths.exp2(half) * maths.exp2(n - half)


define("polar", _polar, cost=50)
define("ldexp", _ldexp, cost=50)
if "ldexp_" in registry.OPS:  # older releases of PyTorch build it from other ops
    tangles.let_source_overlap("ldexp_")
