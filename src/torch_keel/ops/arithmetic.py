"""Arithmetic and comparisons."""

from torch_keel import lang as k
from torch_keel.ops.pointwise import pointwise

pointwise("add", lambda a, b, alpha: k.fma(b, alpha, a))
pointwise("sub", lambda a, b, alpha: a - b * alpha)
pointwise("mul", lambda a, b: a & b if a.type is k.boolean else a * b)
pointwise("neg", lambda a: -a)
pointwise("eq", lambda a, b: a == b)
pointwise("ne", lambda a, b: a != b)
