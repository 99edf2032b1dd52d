"""Functions of f32, f64 and, where they have a meaning, complex numbers: `from torch_keel.lang import maths`.

Vulkan promises little about a device's own functions, so these are built from sums, products and bits. Each is within
a few ULP, and gives C's answers for NaN, infinities, -0 and huge arguments. Denormals may count as zero.
"""

from collections.abc import Callable
from typing import ParamSpec

from torch_keel.lang import Complex, Value
from torch_keel.lang.maths import complex as _complex
from torch_keel.lang.maths import division, exponential, trigonometric
from torch_keel.lang.maths.division import absolute, floor_divide, fmod, hypot, remainder, trunc_divide
from torch_keel.lang.maths.floats import branch, cases, clamp, floor, frexp, isfinite, polynomial
from torch_keel.lang.maths.gaussian import erf, erfc, erfcx, erfinv, log_ndtr, ndtr, ndtri
from torch_keel.lang.maths.trigonometric import atan2, sincos, sincospi

Arguments = ParamSpec("Arguments")


def _or_complex(real: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """A function that takes complex numbers too, by its namesake in `complex`."""
    other = getattr(_complex, real.__name__)
    return lambda *args, **named: (other if any(isinstance(x, Complex) for x in args) else real)(*args, **named)


divide = _or_complex(division.divide)
sqrt = _or_complex(division.sqrt)
rsqrt = _or_complex(division.rsqrt)
exp = _or_complex(exponential.exp)
exp2 = _or_complex(exponential.exp2)
expm1 = _or_complex(exponential.expm1)
log = _or_complex(exponential.log)
log2 = _or_complex(exponential.log2)
log10 = _or_complex(exponential.log10)
log1p = _or_complex(exponential.log1p)
pow = _or_complex(exponential.pow)
sigmoid = _or_complex(exponential.sigmoid)
sinh = _or_complex(exponential.sinh)
cosh = _or_complex(exponential.cosh)
tanh = _or_complex(exponential.tanh)
asinh = _or_complex(exponential.asinh)
acosh = _or_complex(exponential.acosh)
atanh = _or_complex(exponential.atanh)
sin = _or_complex(trigonometric.sin)
cos = _or_complex(trigonometric.cos)
tan = _or_complex(trigonometric.tan)
asin = _or_complex(trigonometric.asin)
acos = _or_complex(trigonometric.acos)
atan = _or_complex(trigonometric.atan)

__all__ = [
    "absolute", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "branch", "cases", "clamp", "cos", "cosh",
    "divide", "erf", "erfc", "erfcx", "erfinv", "exp", "exp2", "expm1", "floor", "floor_divide", "fmod", "frexp",
    "hypot", "isfinite", "log", "log10", "log1p", "log2", "log_ndtr", "ndtr", "ndtri", "polynomial", "pow", "remainder",
    "rsqrt", "sigmoid", "sin", "sincos", "sincospi", "sinh", "sqrt", "tan", "tanh", "trunc_divide",
]  # fmt: skip
