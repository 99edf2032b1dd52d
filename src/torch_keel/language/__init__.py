"""The language of the kernels that you write: ``from torch_keel import language as kl``. See docs/kernels.md.

What this module lists is public. The modules under it are internal.
"""

from torch_keel.lang import KernelError
from torch_keel.language._control import Var, break_if, group_range, otherwise, range, var, when
from torch_keel.language._functions import (
    atan2,
    ceil,
    cos,
    erf,
    exp,
    expm1,
    floor,
    isinf,
    isnan,
    log,
    log1p,
    maximum,
    minimum,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from torch_keel.language._groups import barrier, group_max, group_min, group_size, group_sum, local_id, position
from torch_keel.language._tensors import Tensor, shared
from torch_keel.language._values import Value

__all__ = [
    "KernelError", "Tensor", "Value", "Var", "atan2", "barrier", "break_if", "ceil", "cos", "erf", "exp", "expm1",
    "floor", "group_max", "group_min", "group_range", "group_size", "group_sum", "isinf", "isnan", "local_id", "log",
    "log1p", "maximum", "minimum", "otherwise", "position", "range", "rsqrt", "shared", "sigmoid", "sin", "sqrt",
    "tanh", "var", "when", "where",
]  # fmt: skip
