"""torchvision's `nms` and `roi_align`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.checks import expect_floats, expect_shape, must_repeat
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import contiguous
from torch_keel.kernels.nn import boxes as kernels
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_suppress = operation(kernels.suppress, "nms")


@direct("torchvision::nms")
def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    if scores.dim() != 1 or not boxes.is_floating_point():
        raise RuntimeError(f"nms: expected a vector of scores and float boxes, got {list(scores.shape)}, {boxes.dtype}")
    expect_shape("nms", "boxes", boxes, (len(scores), 4))
    order = scores.argsort(descending=True, stable=True)
    return order[~_suppress(boxes[order], threshold)]


def _regions(plan: Plan, x: View, rois: View, scale: float, bins: Any, ratio: int, aligned: bool) -> kernels.Regions:
    expect_floats(plan.name, x)
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise RuntimeError(f"{plan.name}: expected [batch, channel, height, width] with some pixels: {list(x.shape)}")
    type_ = x.element.type
    rois = contiguous(plan, rois, k.holder(type_))
    images = (x.shape[0], *x.shape[2:])
    return kernels.Regions(Strided.of(rois), k.passed(k.Scalar(scale, type_)), images, bins, ratio, aligned)


def _plan_align(plan: Plan, x: View, samples: int, rois: View, scale: float, bins: Any, *options: Any) -> View:
    regions = _regions(plan, x, rois, scale, bins, *options)
    out = plan.empty((rois.shape[0], x.shape[1], *bins), x.element)
    kernels.align(plan, out, x, regions, samples)
    return out


def _plan_gradient(plan: Plan, grad: View, shape: list[int], samples: int, *geometry: Any) -> View:
    out = plan.empty(shape, grad.element)
    kernels.align_gradient(plan, out, grad, _regions(plan, out, *geometry), samples, must_repeat())
    return out


_align = operation(_plan_align, "roi_align")
_align_gradient = operation(_plan_gradient, "roi_align_backward", state=must_repeat)


def _most_samples(rois: Tensor, scale: float, bins: tuple[int, int], ratio: int) -> int:
    expect_shape("roi_align", "rois", rois, (len(rois), 5))
    if ratio > 0 or not len(rois):
        return max(ratio, 1) ** 2
    corners = rois[:, 1:].to(torch.promote_types(rois.dtype, torch.float32))
    width, height = ((corners[:, 2:] - corners[:, :2]) * scale).nan_to_num(0, 0, 0).amax(0).tolist()
    # The margin covers the kernel's different rounding.
    return math.prod(math.ceil(max(side, 1) / count + 0.01) for side, count in zip((height, width), bins))


@direct("torchvision::roi_align")
def roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Any:
    return _align(x, _most_samples(rois, scale, (height, width), ratio), rois, scale, (height, width), ratio, aligned)


@direct("torchvision::_roi_align_backward")
def roi_align_backward(grad: Tensor, rois: Tensor, scale: float, height: int, width: int, *rest: Any) -> Any:
    *shape, ratio, aligned = rest
    samples = _most_samples(rois, scale, (height, width), ratio)
    return _align_gradient(grad, shape, samples, rois, scale, (height, width), ratio, aligned)
