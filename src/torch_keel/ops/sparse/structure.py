"""The ops that only keep a sparse tensor's books, or call other ops. The CPU's kernels for those serve any device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge import registry, tensors
from torch_keel.bridge.registry import Kernel

COO, COMPRESSED = "Sparse", "SparseCsr"  # PyTorch's names for their dispatch keys

_KEEP_ZEROS = """
    abs asin asinh atan atanh ceil deg2rad erf erfinv expm1 floor frac isinf isnan isneginf isposinf log1p nan_to_num
    neg rad2deg relu round sgn sign signbit sin sinh sqrt tan tanh trunc angle conj_physical
"""
_EITHER = """
    _nnz values sparse_dim dense_dim empty.memory_format empty_like clone copy_ zero_ resize_as_sparse_ _conj_physical
    sum sum.dim_IntList threshold_backward threshold_backward.grad_input
"""
_ONLY = {
    COO: """
        _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _indices _values indices _dimI _dimV
        is_coalesced _coalesced_ copy_sparse_to_sparse_ sparse_resize_ sparse_resize_and_clear_ zeros.out
        _sparse_broadcast_to cat narrow_copy permute unsqueeze view_as_real view_as_complex any pow.Tensor_Scalar
        pow.Tensor_Scalar_out native_norm native_norm.ScalarOpt_dim_dtype norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype
        _to_sparse.sparse_dim
    """,
    COMPRESSED: """
        crow_indices col_indices ccol_indices row_indices resize_ fill_.Scalar normal_ select.int select_copy.int
        mul.Scalar mul_.Scalar _to_sparse.sparse_dim
    """,
}

for _layout, _names in _ONLY.items():
    _forms = [name + form for name in _KEEP_ZEROS.split() for form in ("", "_", ".out")]
    registry.borrow(_layout, [*_forms, *_EITHER.split(), *_names.split()])

for _name in ("", ".sparse_dim", "_csr", "_csc", "_bsr", "_bsc"):  # from a dense tensor
    registry.register(f"_to_sparse{_name}", tensors.cpu_kernel(f"_to_sparse{_name}"))


def assign(target: Tensor, result: Tensor) -> Tensor:
    """Puts a result in an op's `out`, or in the argument that it changes."""
    if target.layout != result.layout or target.device != result.device:
        raise RuntimeError(
            f"expected a {result.layout} tensor on {result.device} for the result, "
            f"but got a {target.layout} one on {target.device}"
        )
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    if target.layout == torch.strided:
        return target.resize_(result.shape).copy_(result)
    return tensors.replace_entries(target, result.to(target.dtype))


def sparse(*names: str, layouts: tuple[str, ...] = (COO, COMPRESSED)) -> Callable[[Kernel], Kernel]:
    """Registers a function as ops on sparse tensors. Names of in-place and `out=` forms get those forms of it."""

    def decorate(function: Kernel) -> Kernel:
        def in_place(first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            result = function(first, *args, **kwargs)
            if result.shape != first.shape:
                raise RuntimeError(f"output with shape {list(first.shape)} doesn't match {list(result.shape)}")
            return assign(first, result)

        def with_out(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
            return assign(out, function(*args, **kwargs))

        for name in names:
            op, _, overload = name.partition(".")
            kernel = with_out if overload.startswith("out") else in_place if op.endswith("_") else function
            for layout in layouts:
                registry.register_for(layout, name, kernel)
        return function

    return decorate
