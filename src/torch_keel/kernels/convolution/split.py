"""A float32 convolution as three of bfloat16, which keep about 16 bits and run on tensor cores.

The three parts of each operand lie along an axis that is summed over, so they are one product.
"""

from __future__ import annotations

from torch_keel import lang as k
from torch_keel.kernels.convolution import implicit
from torch_keel.kernels.convolution.window import Window
from torch_keel.kernels.gemm.matmul import split_in_three
from torch_keel.kernels.gemm.tiles import uses_tensor_cores
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, dense_strides

_WORTH_SPLITTING = 256  # multiplications for each element of the images, which must be read and written again
_WORTH_LAUNCHES = 2**30  # multiplications


def pays(target: k.Target, y: View, x: View, window: Window) -> bool:
    if x.element is not k.float32 or not uses_tensor_cores(target, k.bfloat16):
        return False
    with k.preference():
        work = y.numel * x.shape[2] * window.size
        return work >= _WORTH_LAUNCHES and work >= _WORTH_SPLITTING * (x.numel + y.numel)


def _tripled(plan: Plan, view: View, axis: int, low_at: int) -> View:
    """With its channels last."""
    shape = [3 * size if i == axis else size for i, size in enumerate(view.shape)]
    parts = plan.empty(shape, k.bfloat16, dense_strides(shape, [0, 1, *range(3, view.ndim), 2]))
    split_in_three(plan, parts.unflatten(axis, (3, view.shape[axis])).movedim(axis, 0), view, low_at)
    return parts


def forward(plan: Plan, y: View, x: View, weight: View, bias: View | None, window: Window) -> None:
    implicit.forward(plan, y, _tripled(plan, x, 2, 1), _tripled(plan, weight, 2, 2), bias, window)


def weight_gradient(plan: Plan, weight: View, y: View, x: View, window: Window) -> None:
    implicit.weight_gradient(plan, weight, _tripled(plan, y, 0, 1), _tripled(plan, x, 0, 2), window)
