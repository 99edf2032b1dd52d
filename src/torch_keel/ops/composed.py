"""Rare ops that are a few other ops, and for which PyTorch has no decomposition that fits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge.registry import direct


@direct("_resize_output_")
def resize_output(out: Tensor, shape: list[int], device: torch.device) -> Tensor:
    return out.resize_(shape)


@direct("_efficientzerotensor")
def zero_tangent(shape: list[int], **options: Any) -> Tensor:
    return torch.zeros((), **options).expand(shape)


@direct("dequantize.self")
def dequantize(x: Tensor) -> Tensor:
    return x.to(torch.float32, copy=True)


@direct("_assert_async", "_assert_async.msg")
def assert_true(x: Tensor, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    if not x.is_nonzero():
        raise RuntimeError(message or "Assertion is failed")


def _others(x: Tensor, dim: int) -> Tensor:
    """A row for each index along `dim`."""
    return x.movedim(dim, 0).reshape(x.shape[dim], -1)


@direct("_weight_norm_interface")
def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(length.dtype, torch.float32)
    norms = torch.linalg.vector_norm(_others(direction, dim), dim=1, dtype=wide).view(length.shape)
    return (direction * (length / norms)).to(direction.dtype), norms


@direct("_weight_norm_interface_backward")
def weight_norm_backward(grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> Any:
    by_length = _others(grad.to(norms.dtype) * direction, dim).sum(1).view(length.shape) / norms
    by_direction = (grad - direction * (by_length / norms)) * (length / norms)
    return by_direction.to(direction.dtype), by_length.to(length.dtype)


@direct("batch_norm_update_stats")
def update_statistics(x: Tensor, means: Tensor | None, variances: Tensor | None, momentum: float) -> Any:
    rows = _others(x, 1)
    variance, mean = torch.var_mean(rows, 1, correction=0)
    if means is not None:
        means.lerp_(mean.to(means.dtype), momentum)
    if variances is not None:
        variances.lerp_(rows.var(1).to(variances.dtype), momentum)
    return mean, variance


@direct("_compute_linear_combination")
def linear_combination(x: Tensor, coefficients: Tensor) -> Tensor:
    return torch.tensordot(coefficients.to(x.dtype), x, 1)


@direct("glu_jvp")
def glu_tangent(out: Tensor, x: Tensor, tangent: Tensor, dim: int) -> Tensor:
    gate, (of_value, of_gate) = x.chunk(2, dim)[1].sigmoid(), tangent.chunk(2, dim)
    return of_value * gate + out * of_gate * (1 - gate)


@direct("native_channel_shuffle")
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return torch.channel_shuffle(x, groups)
