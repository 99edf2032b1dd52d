"""`F.unfold`, `F.fold`, and the gradient of `Tensor.unfold`."""

from __future__ import annotations

import math
from typing import Any

import torch

from torch_keel.bridge.layouts import wrap_axis
from torch_keel.bridge.planning import planned
from torch_keel.kernels.convolution import Window
from torch_keel.kernels.general.elementwise import reshaped
from torch_keel.kernels.nn.unfolding import fold_back, unfold
from torch_keel.ops.nn.images import batched, result_shape
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _windows(image: View, columns: View, kernel: Any, dilation: Any, padding: Any, stride: Any) -> tuple[View, Window]:
    counts = [
        (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
        for size, taps, step, pad, gap in zip(image.shape[-2:], kernel, stride, padding, dilation)
    ]
    window = Window(*map(tuple, (kernel, stride, padding, dilation)))
    return batched(columns, 1).unflatten(2, counts).unflatten(1, (image.shape[-3], *kernel)), window


@planned("im2col")
def im2col(plan: Plan, x: View, *geometry: Any) -> View:
    out = plan.empty(result_shape(torch.ops.aten.im2col, x, 2, *geometry), x.element)
    columns, window = _windows(x, out, *geometry)
    unfold(plan, columns, batched(x, 2), window)
    return out


@planned("col2im")
def col2im(plan: Plan, x: View, sizes: list[int], *geometry: Any) -> View:
    out = plan.empty(result_shape(torch.ops.aten.col2im, x, 1, sizes, *geometry), x.element)
    fold_back(plan, batched(out, 2), *_windows(out, x, *geometry))
    return out


@planned("unfold_backward")
def unfold_backward(plan: Plan, grad: View, shape: list[int], dim: int, size: int, step: int) -> View:
    if step < 1:
        raise ValueError(f"unfold_backward: step is {step} but must be > 0")
    out, axis, whole = plan.empty(shape, grad.element), wrap_axis(dim, len(shape)), shape or [1]
    outer, inner = math.prod(whole[:axis]), math.prod(whole[axis + 1 :])
    windows = (whole[axis] - size) // step + 1 if shape else 1
    if grad.ndim == len(shape) + 1:  # the other axes broadcast, which a compiled istft relies on
        spread = [shape[i] if n == 1 and i != axis else n for i, n in enumerate(grad.shape[:-1])]
        grad = grad.expand((*spread, grad.shape[-1]))
    if grad.numel != outer * windows * inner * size:
        raise RuntimeError(f"unfold_backward: {list(grad.shape)} is not the shape of windows of {size} over {shape}")
    # As images of one row's length by `inner`, with a window of one along the second axis.
    columns = reshaped(plan, grad, outer, 1, windows, inner, size, 1).permute((0, 1, 4, 5, 2, 3))
    fold_back(plan, out.view(outer, 1, whole[axis], inner), columns, Window((size, 1), (step, 1), (0, 0), (1, 1)))
    return out
