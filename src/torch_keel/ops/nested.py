"""Nested tensors. The jagged layout is PyTorch's own Python over dense ops, and needs only the two that pad.

The strided layout is a buffer on the device with sizes on the host, so most of the CPU's kernels serve it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import registry, tensors
from torch_keel.bridge.checks import require
from torch_keel.bridge.registry import direct

_BORROWED = """
    _nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets _nested_from_padded_and_nested_example
    _to_copy alias clone copy_ detach empty_like ones_like is_same_size values to_padded_tensor fill_.Scalar
    fill_.Tensor zero_ normal_ cat chunk narrow select.int _nested_select_backward split_with_sizes squeeze
    squeeze.dim squeeze.dims transpose.int unbind.int unsqueeze view abs abs_ cos sin sqrt neg neg_ sgn sgn_ tanh
    tanh_ relu relu_ gelu gelu_ silu silu_ gelu_backward silu_backward threshold_backward isinf isnan isneginf
    isposinf logical_not logical_not_ mul.Scalar mul_.Scalar div.Scalar eq.Scalar eq.Tensor ge.Scalar gt.Scalar
    masked_fill.Scalar where.self all.dim embedding linear linear_backward bmm matmul matmul_backward _softmax
    _safe_softmax _softmax_backward_data native_dropout native_dropout_backward
"""
registry.borrow("NestedTensor", _BORROWED.split())


def _with_sizes_on_host(kernel: Callable[..., Tensor], values: Tensor, *layout: Tensor | bool) -> Tensor:
    """The CPU's kernel reads the sizes, strides and offsets through their pointers."""
    require(tensors.is_ours(values), f"a nested tensor's values are on {values.device}, so its sizes must be there too")
    return kernel(values, *(x.cpu() if isinstance(x, Tensor) else x for x in layout))


for _name in ("_nested_view_from_buffer", "_nested_from_padded"):
    registry.register(_name, partial(_with_sizes_on_host, tensors.cpu_kernel(_name)))


def _arithmetic(kernel: Callable[..., Tensor], *operands: Tensor | complex, **options: complex) -> Tensor:
    """PyTorch hands a kernel the number that it had wrapped in a tensor, and the CPU's wants that tensor."""
    nested = next(x for x in operands if isinstance(x, Tensor))
    wrapped = (
        x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.result_type(nested, x), device="cpu")
        for x in operands
    )
    return kernel(*wrapped, **options)


for _name in ("add.Tensor", "add_.Tensor", "sub.Tensor", "mul.Tensor", "mul_.Tensor", "div.Tensor"):
    registry.register_for("NestedTensor", _name, partial(_arithmetic, registry.borrowed("NestedTensor", _name)))


def _only(name: str, offsets: Sequence[Tensor]) -> Tensor:
    if len(offsets) != 1:
        raise k.UnsupportedError("Keel pads one jagged dimension")
    require(offsets[0].dim() == 1 and len(offsets[0]), f"{name}: expected a vector of offsets")
    return offsets[0].long()


@direct("_jagged_to_padded_dense_forward")
def pad(values: Tensor, offsets: Sequence[Tensor], lengths: Sequence[int], padding: float = 0.0) -> Tensor:
    bounds, (length,) = _only("to_padded_tensor", offsets), lengths
    rows = bounds[:-1, None] + torch.arange(length, device=values.device)
    is_padding, shape = rows >= bounds[1:, None], (*rows.shape, *values.shape[1:])
    if not values.is_floating_point() and values.dtype != torch.bool:  # it may be infinite
        padding = int(max(min(padding, torch.iinfo(values.dtype).max), torch.iinfo(values.dtype).min))
    if not len(values):
        return values.new_full(shape, padding)
    padded = values.index_select(0, rows.masked_fill_(is_padding, 0).flatten()).view(shape)
    return padded.masked_fill_(is_padding.view(*rows.shape, *[1] * (values.dim() - 1)), padding)


@direct("_padded_dense_to_jagged_forward")
def unpad(padded: Tensor, offsets: Sequence[Tensor], total: int | None = None) -> Tensor:
    bounds = _only("nested_from_padded", offsets)
    require(padded.dim() > 1 and len(padded) == len(bounds) - 1, "nested_from_padded: expected an offset for each item")
    rows = torch.arange(int(bounds[-1]) if total is None else total, device=padded.device)
    items = torch.searchsorted(bounds, rows, right=True) - 1
    return padded[items, rows - bounds[items]]
