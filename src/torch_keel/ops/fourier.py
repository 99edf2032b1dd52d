"""The three transforms that all of `torch.fft` and `stft` come down to."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import registry
from torch_keel.bridge.planning import planned
from torch_keel.kernels.fourier import transform
from torch_keel.kernels.general.elementwise import copy, reshaped
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, dense_strides

_COMPLEX = {k.float16: k.complex32, k.float32: k.complex64, k.float64: k.complex128}


def _transform(
    plan: Plan, x: View, stages: Sequence[tuple[int, int, int]], element: k.Element, normalization: int, inverse: bool
) -> View:
    """Each stage is an axis, the transform's length, and how much of its result is kept."""
    axes = [axis for axis, _, _ in stages]
    # As on the CPU, the transformed axes end up inmost.
    order = sorted(x.order, key=lambda axis: axis in axes)
    scale = math.prod(length for _, length, _ in stages) ** (-normalization / 2)
    between = k.complex128 if x.element.type.real is k.f64 else k.complex64
    for i, (axis, length, kept) in enumerate(stages, 1):
        shape = (*x.shape[:axis], kept, *x.shape[axis + 1 :])
        out = plan.empty(shape, element if i == len(stages) else between, dense_strides(shape, order))
        if out.numel:
            outer = math.prod(shape[each] for each in order[: order.index(axis)])
            inner = out.numel // (outer * kept)
            lines = reshaped(plan, x.permute(order), outer, x.shape[axis], inner)
            transform(plan, out.permute(order).view(outer, kept, inner), lines, length, inverse, scale)
        x, scale = out, 1
    return x


def _whole(x: View, axes: Sequence[int]) -> list[tuple[int, int, int]]:
    if any(not x.shape[axis] for axis in axes):
        raise RuntimeError(f"fft: Invalid number of data points (0) in shape {list(x.shape)}")
    return [(axis, x.shape[axis], x.shape[axis]) for axis in axes]


def _part(x: View) -> k.Element:
    if x.element.part is None:
        raise RuntimeError(f"fft: expected a complex tensor, but got {x.element}")
    return x.element.part


@planned("_fft_c2c")
def complex_to_complex(plan: Plan, x: View, axes: list[int], normalization: int, forward: bool) -> View:
    if not axes:
        return copy(plan, plan.empty(x.shape, x.element), x)
    return _transform(plan, x, _whole(x, axes), _COMPLEX[_part(x)], normalization, not forward)


@planned("_fft_r2c")
def real_to_complex(plan: Plan, x: View, axes: list[int], normalization: int, one_sided: bool) -> View:
    if x.element not in _COMPLEX:
        raise RuntimeError(f"fft: expected float16, float32 or float64, but got {x.element}")
    *others, (axis, length, _) = _whole(x, axes)
    stages = [(axis, length, length // 2 + 1 if one_sided else length), *others]
    return _transform(plan, x, stages, _COMPLEX[x.element], normalization, False)


@planned("_fft_c2r")
def complex_to_real(plan: Plan, x: View, axes: list[int], normalization: int, length: int) -> View:
    if length < 1 or x.shape[axes[-1]] <= length // 2:
        raise RuntimeError(f"fft: a real signal of {length} cannot come from {x.shape[axes[-1]]} frequencies")
    return _transform(plan, x, [*_whole(x, axes[:-1]), (axes[-1], length, length)], _part(x), normalization, True)


def _taking_halves(name: str) -> None:
    """`torch.fft` has a list of the devices whose float16 it takes. So that is widened first, as the kernels would."""
    formula = getattr(torch.ops.aten, name).default.decompose

    def kernel(x: Tensor, *args: object, **kwargs: object) -> Tensor:
        result: Tensor = formula(x.float() if x.dtype is torch.float16 else x, *args, **kwargs)
        return result.to(torch.complex32 if result.is_complex() else x.dtype) if x.dtype is torch.float16 else result

    registry.register(name, kernel)
    registry.AUTOGRAD_OPS[name] = kernel


for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    for _axes in ("", "2", "n"):
        _taking_halves(f"fft_{_kind}{_axes}")
