"""Off CUDA, attention on jagged tensors keeps every score in memory, and cannot be causal.

Keel pads the sequences for its fused kernels instead, and masks the padding.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_keel.frontend import NAME
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import around


def _suits(x: Any) -> bool:
    """Whether it is [batch, head, jagged position, feature] on Keel, with no gaps between its sequences."""
    return (
        x.layout == torch.jagged
        and x.device.type == NAME
        and (x.dim(), x._ragged_idx) == (4, 2)
        and x.lengths() is None
    )


def _padded(x: Any) -> torch.Tensor:
    batch, heads, _, features = x.shape
    padded: torch.Tensor = x.transpose(1, 2).to_padded_tensor(0.0, (batch, x._get_max_seqlen(), heads, features))
    return padded.transpose(1, 2)


def _attention(
    original: Callable[..., Any],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if attn_mask is not None or not all(map(_suits, (query, key, value))) or key.shape[:3] != value.shape[:3]:
        return original(query, key, value, attn_mask, dropout_p, is_causal, **options)
    q, k, v = map(_padded, (query, key, value))
    mask = None
    if not (is_causal and query.offsets() is key.offsets()):  # in which case no query looks past its own sequence
        positions = torch.arange(k.shape[2], device=k.device)
        mask = positions < key.offsets().diff()[:, None, None, None]
        if is_causal:
            mask = mask & (positions <= torch.arange(q.shape[2], device=q.device)[:, None])
    attend = torch.nn.functional.scaled_dot_product_attention
    out = attend(q, k, v, mask, dropout_p, is_causal and mask is None, **options).transpose(1, 2)
    lengths = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": q.shape[2], "sum_S": query._values.shape[1]}
    return torch.nested._internal.nested_tensor.nested_from_padded(out, query.offsets(), **lengths).transpose(1, 2)


def _patch(ops: ModuleType) -> None:
    around(ops, "jagged_scaled_dot_product_attention")(_attention)


def install() -> None:
    when_imported("torch.nested._internal.ops", _patch)
