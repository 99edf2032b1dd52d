"""The tiled matrix product that matmul, convolution and attention share.

out[b, m, n] = finish(sum over d of left[b, m, d] * right[b, n, d], *extras). An operand is anything that can say where
its element (outer, depth) is: see `Operand`. The right one may instead be weights in one of `formats`: see `packed`.
"""

from torch_keel.kernels.gemm.operands import Axes, Matrix
from torch_keel.kernels.gemm.product import product

__all__ = ["Axes", "Matrix", "product"]
