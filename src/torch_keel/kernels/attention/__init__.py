"""Attention, forward and backward, in memory that is linear in the sequence.

Only each query's log-sum-exp is kept; the backward pass computes the scores again. `passes` has the kernels, which are
written against an engine: `tensor_cores`, `registers`, or `few_rows` for decoding.
"""

from torch_keel.kernels.attention.launches import backward, forward
from torch_keel.kernels.attention.problem import Attention

__all__ = ["Attention", "backward", "forward"]
