"""Adaptive and fractional max pooling, and unpooling."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import registry
from torch_keel.bridge.checks import expect_floats, expect_shape
from torch_keel.bridge.layouts import is_channels_last, like_input
from torch_keel.bridge.planning import planned
from torch_keel.bridge.registry import direct
from torch_keel.kernels.nn.uneven_pooling import adaptive_max, fractional_max
from torch_keel.ops.nn.images import batched, result_shape
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _define(spatial: int) -> None:
    @planned(f"adaptive_max_pool{spatial}d")
    def adaptive(plan: Plan, x: View, sizes: list[int]) -> tuple[View, ...]:
        shape = result_shape(registry.find(plan.name), x, spatial, sizes)  # type: ignore[arg-type]
        expect_floats(plan.name, x)
        strides = like_input(shape, x) if x.ndim == spatial + 2 else None
        outputs = tuple(plan.empty(shape, element, strides) for element in (x.element, k.int64))
        adaptive_max(plan, [batched(each, spatial) for each in outputs], batched(x, spatial))
        return outputs

    @planned(f"fractional_max_pool{spatial}d")
    def fractional(plan: Plan, x: View, window: list[int], sizes: list[int], samples: View) -> tuple[View, ...]:
        shape = result_shape(registry.find(plan.name), x, spatial, window, sizes, samples)  # type: ignore[arg-type]
        expect_floats(plan.name, x, samples)
        images = batched(x, spatial)
        if x.numel and (samples.shape[1:] != (images.shape[1], spatial) or samples.shape[0] < images.shape[0]):
            expect_shape(plan.name, "_random_samples", samples, (*images.shape[:2], spatial))
        outputs = tuple(plan.empty(shape, element) for element in (x.element, k.int64))
        fractional_max(plan, [batched(each, spatial) for each in outputs], images, window, samples)
        return outputs

    @direct(f"adaptive_max_pool{spatial}d_backward", f"fractional_max_pool{spatial}d_backward")
    def backward(grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
        indices = rest[-1]
        expect_shape("max_pool_backward", "grad_output", grad, indices.shape)
        flat = grad.new_zeros((*x.shape[:-spatial], math.prod(x.shape[-spatial:])))
        return flat.scatter_add_(-1, indices.flatten(-spatial), grad.flatten(-spatial)).view(x.shape)

    @direct(f"max_unpool{spatial}d")
    def unpool(x: Tensor, indices: Tensor, sizes: list[int], *geometry: Any) -> Tensor:
        name = f"max_unpool{spatial}d"
        expect_shape(name, "indices", indices, x.shape)
        blanks = [
            torch.empty((0, *t.shape[t.dim() != spatial + 1 :]), dtype=t.dtype, device="cpu") for t in (x, indices)
        ]
        registry.find(name)(*blanks, sizes, *geometry)  # type: ignore[misc]  # for the CPU's checks
        flat = x.new_zeros((*x.shape[:-spatial], math.prod(sizes)))
        if flat.numel():
            flat.scatter_(-1, indices.flatten(-spatial), x.flatten(-spatial))
        out = flat.view(*x.shape[:-spatial], *sizes)
        last = spatial == 2 and is_channels_last(View(0, k.uint8, x.shape, x.stride()))
        return out.contiguous(memory_format=torch.channels_last) if last else out


_define(2)
_define(3)
