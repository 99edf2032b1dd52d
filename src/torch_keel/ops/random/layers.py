"""Dropout and the randomised leaky ReLU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import overlap, registry
from torch_keel.bridge.planning import operation
from torch_keel.kernels.random.sampling import Draws, sample
from torch_keel.ops.creating.fills import empty_like
from torch_keel.ops.elementwise.definitions import define
from torch_keel.ops.random import keys
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _dropped(draws: Draws, x: Any, threshold: Any, scale: Any) -> Any:
    kept = (draws.bits() >> 1) >= threshold
    return x * k.where(kept, scale, 0.0), kept


def _dropout(plan: Plan, x: View, p: k.Late, key: Any) -> tuple[View, View]:
    if not x.element.type.real.is_float:
        raise RuntimeError(f"native_dropout: result type Float can't be cast to the desired output type {x.element}")
    outputs = empty_like(plan, x), empty_like(plan, x, k.bool8)
    threshold = k.Scalar(p.map(lambda p: round(p * 2**31)), k.u32)
    scale = k.Scalar(p.map(lambda p: 1 / (1 - p) if p < 1 else 0), x.element.type.real)
    sample(plan, _dropped, key, outputs, [x, threshold, scale], cost=16)
    return outputs


_run_dropout = operation(_dropout, "native_dropout.keyed", ("p", "key"))


@registry.direct("native_dropout")
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if not 0 <= p <= 1:
        raise RuntimeError(f"native_dropout: the probability has to be between 0 and 1, but got {p}")
    return _run_dropout(x, p, keys.draw(None, x.device))


define("native_dropout_backward", lambda grad, mask, scale: grad * k.where(mask, scale, 0.0), cost=2)


def _leaky(draws: Draws, x: Any, low: Any, high: Any, element: k.Element) -> Any:
    slope = k.where(x <= 0, k.rounded(k.fma(draws.uniform(x.type), high - low, low), element), 1.0)
    return x * slope, slope


def _rrelu(plan: Plan, x: View, noise: View, low: Any, high: Any, key: Any) -> View:
    if noise.shape != x.shape:
        raise RuntimeError(f"rrelu: noise has shape {list(noise.shape)}, but the input has {list(x.shape)}")
    if not x.element.type.is_float:
        raise NotImplementedError(f"rrelu is not implemented for {x.element}")
    overlap.refuse_self_overlap(noise)
    result, type_ = plan.empty(x.shape, x.element), x.element.type
    sample(plan, _leaky, key, [result, noise], [x, k.Scalar(low, type_), k.Scalar(high, type_), x.element], cost=20)
    return result


_run_rrelu = operation(_rrelu, "rrelu_with_noise.keyed", ("low", "high", "key"))


@registry.direct("rrelu_with_noise")
def rrelu(
    x: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, generator: Any = None
) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    return _run_rrelu(x, noise, low, high, keys.draw(generator, x.device))


@registry.direct("rrelu_with_noise_")
def rrelu_(x: Tensor, *args: Any) -> Tensor:
    return x.copy_(rrelu(x, *args))
