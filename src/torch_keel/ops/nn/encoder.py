"""The ops that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in inference."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from torch_keel.bridge.registry import direct

_KEY_PADDING = 1  # the type of a mask of shape [batch, key]


def _hidden(mask: Tensor, mask_type: int | None) -> Tensor:
    """As on the CPU, any value but zero hides a key."""
    mask = mask.bool()
    return mask[:, None, None, :] if mask_type == _KEY_PADDING and mask.dim() == 2 else mask


@direct("_masked_softmax")
def masked_softmax(x: Tensor, mask: Tensor, dim: int | None = None, mask_type: int | None = None) -> Tensor:
    hidden = _hidden(mask, mask_type if x.dim() == 4 else None)
    return x.masked_fill(hidden, -math.inf).softmax(-1 if dim is None else dim)


@direct("_masked_softmax_backward")
def masked_softmax_backward(grad: Tensor, out: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    products = (grad * out).masked_fill(mask, 0)
    return (products - out * products.sum(-1 if dim is None else dim, keepdim=True)).masked_fill(mask, 0)


@direct("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if query.dim() != 3 or query.shape[2] != width or not query.shape == key.shape == value.shape or width % heads:
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise RuntimeError(
            f"multi_head_attention: expected three of [batch, length, {width}] for {heads} heads: {shapes}"
        )
    if query is key is value:
        projected = list(functional.linear(query, in_weight, in_bias).chunk(3, -1))
    else:
        projected = list(map(functional.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    query, key, value = (x.unflatten(2, (heads, width // heads)).transpose(1, 2) for x in projected)
    weights = None
    if need_weights:
        scores = query @ key.mT / math.sqrt(width // heads)
        weights = scores.softmax(-1) if mask is None else masked_softmax(scores, mask, -1, mask_type)
        mixed, weights = weights @ value, weights.mean(1) if average_weights else weights
    else:
        visible = None if mask is None else ~_hidden(mask, mask_type)
        mixed = functional.scaled_dot_product_attention(query, key, value, visible)
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@direct("_transformer_encoder_layer_fwd")
def encoder_layer(
    x: Tensor, width: int, heads: int, in_weight: Tensor, in_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    gelu: bool, norm_first: bool, epsilon: float,
    first_weight: Tensor, first_bias: Tensor, second_weight: Tensor, second_bias: Tensor,
    up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor,
    mask: Tensor | None = None, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    def attend(x: Tensor) -> Tensor:
        projections = in_weight, in_bias, out_weight, out_bias
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, mask_type=mask_type)[0]

    def feed(x: Tensor) -> Tensor:
        inner = functional.linear(x, up, up_bias)
        return functional.linear(functional.gelu(inner) if gelu else inner.relu_(), down, down_bias)

    for block, weight, bias in (attend, first_weight, first_bias), (feed, second_weight, second_bias):
        if norm_first:
            x = x + block(torch.layer_norm(x, [width], weight, bias, epsilon))
        else:
            x = torch.layer_norm(x + block(x), [width], weight, bias, epsilon)
    return x
