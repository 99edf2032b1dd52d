"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import registry, tensors
from torch_keel.bridge.checks import expect_shape
from torch_keel.bridge.generators import draw_key
from torch_keel.bridge.layouts import broadcast
from torch_keel.bridge.planning import operation, planned
from torch_keel.bridge.registry import direct
from torch_keel.kernels import attention as kernels
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, dense_strides

aten = torch.ops.aten
_FUSED = "_scaled_dot_product_fused_attention_overrideable"
_fused = getattr(aten, _FUSED).default
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _suits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, in_groups: bool) -> bool:
    """Whether the kernels can take these. If not, PyTorch's own version runs, and raises for bad ones."""
    q, kept, v, dtype = query.shape, key.shape, value.shape, query.dtype
    if not (len(q) == len(kept) == len(v) == 4 and dtype is key.dtype is value.dtype and dtype in FLOATS):
        return False
    if 0 in q or 0 in kept or v[3] == 0 or not q[0] == kept[0] == v[0] or q[3] != kept[3]:
        return False
    if mask is not None and (causal or mask.requires_grad or mask.dtype not in (torch.bool, torch.float32, dtype)):
        return False
    heads_fit = kept[1] == v[1] and (q[1] == kept[1] or (in_groups and q[1] % kept[1] == 0))
    return heads_fit and kept[2] == v[2] and torch._C._get_flash_sdp_enabled()


def _is_unwatched(*given: Tensor | None) -> bool:
    """Whether no gradient, tracer or transform follows them, so that nothing needs saving or dispatching again."""
    return not tensors.are_recorded(*given) and tensors.are_plain(*given)


@direct("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not 0 <= dropout <= 1:
        raise RuntimeError(
            f"scaled_dot_product_attention: dropout probability has to be between 0 and 1, but got {dropout}"
        )
    if _suits(query, key, value, mask, causal, enable_gqa):
        if not dropout and _is_unwatched(query, key, value, mask):
            return _inference(query, key, value, mask, causal, scale)
        return _fused(query, key, value, mask, dropout, causal, scale=scale)[0]
    formula = aten.scaled_dot_product_attention.default.decompose
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return formula(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)


# PyTorch's own version picks its path in C++, before autograd, and never asks a device written in Python.
registry.AUTOGRAD_OPS["scaled_dot_product_attention"] = attention


def grouped(view: View, key: View) -> View:
    return view.unflatten(1, (key.shape[1], view.shape[1] // key.shape[1]))


def _require_fit(query: View, key: View, value: View) -> None:
    """For a direct call of the fused op, which `_suits` has not seen."""
    q, kept, v = query.shape, key.shape, value.shape
    fits = len(q) == len(kept) == len(v) == 4 and kept[:3] == v[:3] and q[0] == kept[0] and q[3] == kept[3]
    if not (fits and kept[1] > 0 and q[1] % kept[1] == 0 and query.element is key.element is value.element):
        raise RuntimeError(f"scaled_dot_product_attention: the query {query}, key {key} and value {value} do not fit")


def _problem(
    query: View, key: View, value: View, mask: Any, dropout: float, causal: bool, scale: Any, seed: Any
) -> Any:
    scores = (*query.shape[:3], key.shape[2])
    if mask and broadcast(mask.shape, scores) != scores:
        raise RuntimeError(f"scaled_dot_product_attention: a mask of {list(mask.shape)} does not fit {list(scores)}")
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    mask = mask and grouped(mask.expand(scores), key)
    query, key, value = (grouped(view, key) for view in (query, key, value))
    return kernels.Attention(query, key, value, mask, causal, scale, float(dropout), seed)


def like(plan: Plan, view: View, features: int) -> View:
    """In the view's order of axes, so that joining the heads afterwards copies nothing."""
    shape = (*view.shape[:3], features)
    return plan.empty(shape, view.element, dense_strides(shape, [*(axis for axis in view.order if axis != 3), 3]))


def _plan_forward(
    plan: Plan, number: k.Late, query: View, key: View, value: View, mask: Any, dropout: float, *rest: Any
) -> Any:
    _require_fit(query, key, value)
    out, log_sums = like(plan, query, value.shape[3]), plan.empty(query.shape[:3], k.float32)
    seed = plan.empty((), k.int64)
    problem = _problem(query, key, value, mask, dropout, rest[0], rest[1], k.Scalar(number, k.i64))
    kernels.forward(plan, grouped(out, key), grouped(log_sums, key).unsqueeze(-1), seed, problem)
    return out, log_sums, seed


def _plan_inference(plan: Plan, query: View, key: View, value: View, mask: Any, causal: bool, scale: Any) -> View:
    out = like(plan, query, value.shape[3])
    kernels.forward(plan, grouped(out, key), None, None, _problem(query, key, value, mask, 0, causal, scale, None))
    return out


_inference = operation(_plan_inference, "scaled_dot_product_attention.inference")
_forward = operation(_plan_forward, "scaled_dot_product_attention.tiled", late=("number",))


@direct(_FUSED)
def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    number = draw_key(None, query.device.index) if dropout else 0
    out, log_sums, seed = _forward(number, query, key, value, mask, dropout, causal, scale)
    return out, log_sums, None, None, query.shape[2], key.shape[2], seed, seed, None


@planned(f"{_FUSED}_backward")
def fused_attention_backward(
    plan: Plan, grad: View, query: View, key: View, value: View, mask: Any, wanted: Any, *saved: Any, scale: Any = None
) -> Any:
    out, log_sums, *_, dropout, causal, seed, _ = saved
    _require_fit(query, key, value)
    for what, view in ("the gradient", grad), ("the output", out):
        expect_shape(plan.name, what, view, (*query.shape[:3], value.shape[3]))
    expect_shape(plan.name, "the log sums", log_sums, query.shape[:3])
    grads = [like(plan, view, view.shape[3]) for view in (query, key, value)]
    given = grouped(grad, key), grouped(out, key), grouped(log_sums, key).unsqueeze(-1)
    problem = _problem(query, key, value, mask, dropout, causal, scale, seed)
    kernels.backward(plan, [grouped(view, key) for view in grads], *given, problem)
    return *grads, None
