"""Hinge losses over classes. The forward pass of `multi_margin_loss` is PyTorch's decomposition."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Sum
from torch_keel.ops.nn.pointwise_losses import MEAN, NONE
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _per_sample(grad: Tensor, rows: Tensor, reduction: int) -> Tensor:
    return grad.reshape(-1, 1) / (rows.numel() if reduction == MEAN else rows.shape[1])


@direct("multi_margin_loss_backward")
def multi_margin_backward(
    grad: Tensor, x: Tensor, target: Tensor, p: Any, margin: Any, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    rows, target = torch.atleast_2d(x), target.reshape(-1, 1)
    excess = (margin - rows.gather(1, target) + rows).relu()
    slopes = (excess.sign() if p == 1 else 2 * excess).scatter(1, target, 0)
    slopes = slopes.scatter(1, target, -slopes.sum(1, keepdim=True)) * _per_sample(grad, rows, reduction)
    return (slopes if weight is None else slopes * weight[target]).view(x.shape)


def _hinge(right: Any, wrong: Any, times: Any, excluded: Any, slope: bool) -> Any:
    excess = 1 - right + wrong
    counted = (excess > 0) & (times > 0) & (excluded == 0)
    return k.where(counted, k.cast(times, excess.type) * (1 if slope else excess), 0.0)


def _plan_hinges(plan: Plan, x: View, counts: View, axes: list[int], slope: bool) -> View:
    """Sums the hinge of each pair of a labelled class (axis 1) and an unlabelled one (axis 2), without storing them."""
    pairs = (*x.shape, x.shape[1])
    out = plan.empty([size for axis, size in enumerate(pairs) if axis not in axes], x.element)
    inputs = [x.unsqueeze(2).expand(pairs), x.unsqueeze(1), counts.unsqueeze(2), counts.unsqueeze(1), slope]
    reduce(plan, Sum(x.element.type), [out], inputs, axes, _hinge)
    return out


_hinges = operation(_plan_hinges, "multilabel_margin_loss")


def _label_counts(target: Tensor) -> Tensor:
    """How often each class is named before the first -1. A label out of range is a fault."""
    target = torch.atleast_2d(target)
    named = (target == -1).cumsum(1) == 0
    return torch.zeros_like(target, dtype=torch.int32).scatter_add_(1, target * named, named.int())


@direct("multilabel_margin_loss_forward")
def multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    rows = torch.atleast_2d(x)
    if x.dim() > 2 or not rows.shape[1] or target.numel() != x.numel() or (x.dim() == 2 and target.shape != x.shape):
        raise RuntimeError(
            "multilabel_margin_loss: expected a vector or matrix with some classes, and a target of its shape, "
            f"but got {list(x.shape)} and {list(target.shape)}"
        )
    if target.dtype != torch.int64 or not x.is_floating_point() or (x.dim() < 2 and target.dim() > 1):
        raise RuntimeError(
            f"multilabel_margin_loss: expected floats and int64 labels, got {x.dtype} and {target.dtype}"
        )
    counts = _label_counts(target)
    losses = _hinges(rows, counts, [1, 2], False) / rows.shape[1]
    loss = losses.view(x.shape[:-1]) if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()
    return loss, (counts > 0).to(x.dtype).view(target.shape)


@direct("multilabel_margin_loss_backward")
def multilabel_margin_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, _: Tensor) -> Tensor:
    rows, counts = torch.atleast_2d(x), _label_counts(target)
    slopes = _hinges(rows, counts, [1], True) - _hinges(rows, counts, [2], True)
    return (slopes * _per_sample(grad, rows, reduction)).view(x.shape)
