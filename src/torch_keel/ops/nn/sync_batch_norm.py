"""The steps of ``nn.SyncBatchNorm`` between its collectives. PyTorch has them for CUDA alone."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_keel.bridge.registry import direct


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.dim() - 2))


@direct("batch_norm_stats")
def stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.to(torch.promote_types(x.dtype, torch.float32)), _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


@direct("batch_norm_gather_stats_with_counts")
def gather_stats(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Merges statistics that have a row for each process."""
    counts = counts.to(means.dtype)
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds.pow(-2) - eps + (means - mean).square())).sum(0)
    for running, current in ((running_mean, mean), (running_var, variance * (total / (total - 1)))):
        if running is not None:
            running.copy_(running * (1 - momentum) + current * momentum)
    return mean, (variance + eps).rsqrt()


@direct("batch_norm_elemt")
def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    y = (x - _by_channel(mean, x)) * _by_channel(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + _by_channel(bias, x)).to(x.dtype)


@direct("batch_norm_backward_reduce")
def backward_sums(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    plain = grad.sum(_other_dims(x), dtype=mean.dtype)
    centred = (grad * (x - _by_channel(mean, x))).sum(_other_dims(x))
    dtype = (mean if weight is None else weight).dtype
    return plain, centred, (centred * invstd).to(dtype), plain.to(dtype, copy=True)


@direct("batch_norm_backward_elemt")
def backward_input(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _by_channel(centred / total * invstd.square(), x)
    projected = grad - _by_channel(plain / total, x) - (x - _by_channel(mean, x)) * slope
    return (projected * _by_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)
