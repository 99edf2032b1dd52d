"""torchvision's ops on boxes. In those whose names begin with `ps`, each bin reads channels of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.checks import expect_floats, expect_shape, must_repeat, require
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import contiguous
from torch_keel.kernels.nn import box_pooling
from torch_keel.kernels.nn import boxes as kernels
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import Shape, View

_suppress = operation(kernels.suppress, "nms")


@direct("torchvision::nms")
def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    if scores.dim() != 1 or not boxes.is_floating_point():
        raise RuntimeError(f"nms: expected a vector of scores and float boxes, got {list(scores.shape)}, {boxes.dtype}")
    expect_shape("nms", "boxes", boxes, (len(scores), 4))
    order = scores.argsort(descending=True, stable=True)
    boxes, dropped, start = boxes[order], torch.zeros_like(order, dtype=torch.bool), 0
    while start < len(order):
        start = _suppress(dropped, boxes, start, threshold)
    return order[~dropped]


def _geometry(
    plan: Plan, x: View, rois: View, scale: float, bins: Sequence[int]
) -> tuple[Strided, k.Value, Shape, Shape]:
    expect_floats(plan.name, x)
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise RuntimeError(f"{plan.name}: expected [batch, channel, height, width] with some pixels: {list(x.shape)}")
    type_ = x.element.type
    rois = contiguous(plan, rois, k.holder(type_))
    return Strided.of(rois), k.passed(k.Scalar(scale, type_)), (x.shape[0], *x.shape[2:]), tuple(bins)


def _result(plan: Plan, x: View, rois: View, bins: Sequence[int], sensitive: bool) -> View:
    shared = math.prod(bins) if sensitive else 1
    divides = shared > 0 and not x.shape[1] % shared
    require(divides, f"{plan.name}: input channels must be a multiple of pooling height * pooling width")
    return plan.empty((rois.shape[0], x.shape[1] // shared, *bins), x.element)


def _gradient(plan: Plan, grad: View, shape: Sequence[int], rois: View, bins: Sequence[int], sensitive: bool) -> View:
    out = plan.empty(shape, grad.element)
    expect_shape(plan.name, "a gradient", grad, _result(plan.trial(), out, rois, bins, sensitive).shape)
    return out


def _plan_align(plan: Plan, x: View, samples: int, rois: View, scale: float, bins: Shape, *options: Any) -> View:
    regions = kernels.Regions(*_geometry(plan, x, rois, scale, bins), *options)
    out = _result(plan, x, rois, bins, regions.sensitive)
    kernels.align(plan, out, x, regions, samples)
    return out


def _plan_align_gradient(
    plan: Plan, grad: View, shape: Shape, samples: int, rois: View, scale: float, bins: Shape, *options: Any
) -> View:
    out = _gradient(plan, grad, shape, rois, bins, options[-1])
    regions = kernels.Regions(*_geometry(plan, out, rois, scale, bins), *options)
    kernels.align_gradient(plan, out, grad, regions, samples, must_repeat())
    return out


def _plan_largest(plan: Plan, x: View, most: int, rois: View, scale: float, bins: Shape) -> tuple[View, View]:
    regions = box_pooling.Bins(*_geometry(plan, x, rois, scale, bins), extra=1.0)
    out = _result(plan, x, rois, bins, False)
    box_pooling.largest(plan, out, pixels := plan.empty(out.shape, k.int32), x, regions, most)
    return out, pixels


def _plan_mean(plan: Plan, x: View, most: int, rois: View, scale: float, bins: Shape) -> View:
    """torchvision leaves out the image's last row and column here, though not in the gradient."""
    regions = box_pooling.Bins(*_geometry(plan, x, rois, scale, bins), extra=0.0, spared=1.0)
    out = _result(plan, x, rois, bins, True)
    box_pooling.mean(plan, out, x, regions, most)
    return out


def _plan_mean_gradient(plan: Plan, grad: View, shape: Shape, most: int, rois: View, scale: float, bins: Shape) -> View:
    out = _gradient(plan, grad, shape, rois, bins, True)
    regions = box_pooling.Bins(*_geometry(plan, out, rois, scale, bins), extra=0.0)
    box_pooling.mean_gradient(plan, out, grad, regions, most, must_repeat())
    return out


_align = operation(_plan_align, "roi_align")
_align_gradient = operation(_plan_align_gradient, "roi_align_backward", state=must_repeat)
_largest = operation(_plan_largest, "roi_pool")
_mean = operation(_plan_mean, "ps_roi_pool")
_mean_gradient = operation(_plan_mean_gradient, "ps_roi_pool_backward", state=must_repeat)


def _largest_sides(rois: Tensor, scale: float) -> list[float]:
    """Of any region: the height and the width, in pixels. This waits for the device."""
    if not len(rois):
        return [1, 1]
    corners = rois[:, 1:].to(torch.promote_types(rois.dtype, torch.float32))
    sides: list[float] = ((corners[:, 2:] - corners[:, :2]) * scale).nan_to_num(0, 0, 0).amax(0).clamp(min=1).tolist()
    return sides[::-1]


def _most_samples(rois: Tensor, scale: float, bins: Shape, ratio: int) -> int:
    expect_shape("roi_align", "rois", rois, (len(rois), 5))
    if ratio > 0:
        return ratio**2
    # The margin covers the kernel's different rounding.
    return math.prod(math.ceil(side / max(count, 1) + 0.01) for side, count in zip(_largest_sides(rois, scale), bins))


def _most_pixels(rois: Tensor, scale: float, bins: Shape, image: Sequence[int]) -> int:
    """Rounding may add two pixels to a region's side, and two to a bin's."""
    expect_shape("roi_pool", "rois", rois, (len(rois), 5))
    sides = zip(_largest_sides(rois, scale), bins, image)
    return math.prod(min(math.ceil((side + 2) / max(count, 1)) + 2, size) for side, count, size in sides)


def _with_channels(out: Tensor) -> tuple[Tensor, Tensor]:
    """Also gives the channel that each result read, as torchvision does."""
    channels = torch.arange(out.shape[1:].numel(), dtype=torch.int32, device=out.device)
    return out, channels.view(out.shape[1:]).repeat(len(out), 1, 1, 1)


@direct("torchvision::roi_align")
def roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Any:
    bins = height, width
    return _align(x, _most_samples(rois, scale, bins, ratio), rois, scale, bins, ratio, aligned, False)


@direct("torchvision::_roi_align_backward")
def roi_align_backward(grad: Tensor, rois: Tensor, scale: float, height: int, width: int, *rest: Any) -> Any:
    (*shape, ratio, aligned), bins = rest, (height, width)
    samples = _most_samples(rois, scale, bins, ratio)
    return _align_gradient(grad, shape, samples, rois, scale, bins, ratio, aligned, False)


@direct("torchvision::ps_roi_align")
def ps_roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int) -> tuple[Tensor, Tensor]:
    bins = height, width
    return _with_channels(_align(x, _most_samples(rois, scale, bins, ratio), rois, scale, bins, ratio, True, True))


@direct("torchvision::_ps_roi_align_backward")
def ps_roi_align_backward(grad: Tensor, rois: Tensor, channels: Tensor, scale: float, *sizes: int) -> Any:
    bins, ratio, shape = sizes[:2], sizes[2], sizes[3:]
    return _align_gradient(grad, shape, _most_samples(rois, scale, bins, ratio), rois, scale, bins, ratio, True, True)


@direct("torchvision::roi_pool")
def roi_pool(x: Tensor, rois: Tensor, scale: float, *bins: int) -> Any:
    return _largest(x, _most_pixels(rois, scale, bins, x.shape[2:]), rois, scale, bins)


@direct("torchvision::_roi_pool_backward")
def roi_pool_backward(grad: Tensor, rois: Tensor, pixels: Tensor, scale: float, *sizes: int) -> Tensor:
    batch, channels, height, width = sizes[2:]
    images, planes = rois[:, :1, None, None].long(), torch.arange(channels, device=grad.device)[:, None, None]
    out = grad.new_zeros(batch, channels, height, width)
    out.flatten(2).index_put_((images, planes, pixels.long()), grad.masked_fill(pixels < 0, 0), accumulate=True)
    return out


@direct("torchvision::ps_roi_pool")
def ps_roi_pool(x: Tensor, rois: Tensor, scale: float, *bins: int) -> tuple[Tensor, Tensor]:
    return _with_channels(_mean(x, _most_pixels(rois, scale, bins, x.shape[2:]), rois, scale, bins))


@direct("torchvision::_ps_roi_pool_backward")
def ps_roi_pool_backward(grad: Tensor, rois: Tensor, channels: Tensor, scale: float, *sizes: int) -> Any:
    bins, shape = sizes[:2], sizes[2:]
    return _mean_gradient(grad, shape, _most_pixels(rois, scale, bins, shape[2:]), rois, scale, bins)
