"""torchvision's `deform_conv2d`: each tap of the kernel samples the image at a point of its own, and then a product."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_keel.bridge.checks import expect_shape, must_repeat, require
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.nn import grid_sampling
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_NAME = "deform_conv2d"


def _sampler(x: View, points: View) -> grid_sampling.Sampler:
    return grid_sampling.Sampler(Strided.of(points), x.shape[2:], "bilinear", "zeros", True, in_pixels=True)


def _plan_sample(plan: Plan, x: View, points: View) -> View:
    out = plan.empty((*x.shape[:2], *points.shape[1:-1]), x.element)
    grid_sampling.sample(plan, out, x, _sampler(x, points))
    return out


def _plan_gradients(plan: Plan, grad: View, x: View, points: View) -> tuple[View, View]:
    by_image, by_point = plan.empty(x.shape, x.element), plan.empty(points.shape, x.element)
    grid_sampling.grid_gradient(plan, by_point, grad, x, _sampler(x, points))
    grid_sampling.image_gradient(plan, by_image, grad, _sampler(x, points), must_repeat())
    return by_image, by_point


_sample = operation(_plan_sample, "deform_conv2d.sample")
_gradients = operation(_plan_gradients, "deform_conv2d_backward.sample", state=must_repeat)


class _Taps:
    """A checked call. Each group of channels that shares its offsets counts as an image of its own."""

    def __init__(self, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, options: Sequence[int]) -> None:
        strides, paddings, dilations, (groups, bands, has_mask) = options[:2], options[2:4], options[4:6], options[6:]
        require(x.dim() == weight.dim() == 4, f"{_NAME}: expected an input and a weight of 4 dimensions")
        is_alike = x.is_floating_point() and x.dtype == weight.dtype == offset.dtype
        require(is_alike, f"{_NAME}: expected floats of one dtype, but got {x.dtype}, {weight.dtype}, {offset.dtype}")
        is_positive = min(*strides, *dilations, *weight.shape[2:], *x.shape[2:], groups, bands) > 0 <= min(paddings)
        require(
            is_positive, f"{_NAME}: sizes, strides, dilations and groups must be positive, and padding not negative"
        )
        (batch, channels), kernel = x.shape[:2], weight.shape[2:]
        divides = weight.shape[1] * groups == channels and not (len(weight) % groups or channels % bands)
        require(divides, f"{_NAME}: {channels} channels do not suit {groups} groups of {list(weight.shape)}")
        axes = list(zip(x.shape[2:], kernel, strides, paddings, dilations))
        sizes = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes]
        require(min(sizes) > 0, f"{_NAME}: Calculated output size too small: {sizes}")
        expect_shape(_NAME, "an offset", offset, (batch, 2 * bands * kernel.numel(), *sizes))
        if has_mask:
            expect_shape(_NAME, "a mask", mask, (batch, bands * kernel.numel(), *sizes))

        def count(length: int) -> Tensor:
            return torch.arange(length, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)

        rows, columns = (
            count(taps)[:, None] * gap + count(size) * step - pad
            for size, (_, taps, step, pad, gap) in zip(sizes, axes)
        )
        down, across = offset.reshape(batch * bands, *kernel, 2, *sizes).unbind(3)
        self.points = torch.stack([across + columns[:, None, :], down + rows[:, None, :, None]], -1)
        self.images = x.reshape(batch * bands, channels // bands, *x.shape[2:])
        self.mask = mask.reshape(batch * bands, 1, *kernel, *sizes) if has_mask else None
        self.samples: Tensor = _sample(self.images, self.points)
        self.weight = weight.reshape(groups, len(weight) // groups, weight.shape[1:].numel())
        self.shape = batch, len(weight), *sizes
        columns = self.samples if self.mask is None else self.samples * self.mask
        self.columns = columns.reshape(batch, groups, self.weight.shape[2], sizes[0] * sizes[1])


@direct("torchvision::deform_conv2d")
def deform_conv2d(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: int) -> Tensor:
    taps = _Taps(x, weight, offset, mask, options)
    expect_shape(_NAME, "a bias", bias, weight.shape[:1])
    return (taps.weight @ taps.columns).reshape(taps.shape).contiguous().add_(bias[:, None, None])


@direct("torchvision::_deform_conv2d_backward")
def deform_conv2d_backward(
    grad: Tensor, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: int
) -> tuple[Tensor, ...]:
    taps = _Taps(x, weight, offset, mask, options)
    expect_shape(_NAME, "a gradient", grad, taps.shape)
    above = grad.reshape(len(grad), *taps.weight.shape[:2], taps.columns.shape[3])
    by_sample, by_mask = (taps.weight.mT @ above).reshape(taps.samples.shape), torch.zeros_like(mask)
    if taps.mask is not None:
        by_sample, by_mask = by_sample * taps.mask, (by_sample * taps.samples).sum(1).reshape(mask.shape)
    by_image, by_point = _gradients(by_sample, taps.images, taps.points)
    by_offset = torch.stack([by_point[..., 1], by_point[..., 0]], 3).view(offset.shape)
    by_weight = (above @ taps.columns.mT).sum(0).reshape(weight.shape)
    return by_image.view(x.shape), by_weight, by_offset, by_mask, grad.sum((0, 2, 3))
