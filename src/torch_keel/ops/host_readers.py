"""Ops whose C++ is the same for every device, and reads a tensor's memory directly.

On Keel's tensors that would crash, since their pointers are not addresses. Having a kernel, such an op never reaches
the fallback by itself, so each is given another kernel here. `python -m tools.aten` finds them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_keel.bridge import derived, registry, tensors


def _as_if_it_had_no_kernel(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    kernel = derived.route(op)
    return kernel(*args, **kwargs) if kernel else registry.fallback(op, args, kwargs, "Keel has no kernel for it")


def _refuse_packed(op: OpOverload, /, *args: Any, **kwargs: Any) -> NoReturn:
    """A packed weight is a C++ object disguised as a tensor, and a copy of it is of no use."""
    raise NotImplementedError(f"{op.name()}: weights are packed and used on the CPU alone. Move the tensors there.")


def _reshape_from_tensor(op: OpOverload, x: Tensor, shape: Tensor) -> Any:
    return tensors.cpu_kernel(op._opname)(x, shape.cpu())


def _replace(kernel: Callable[..., Any], *names: str) -> None:
    for name in names:
        if (op := registry.find(name)) is not None:
            registry.register(name, functools.partial(kernel, op))
            # PyTorch runs the C++ of these in place of an autograd formula, before the device is asked.
            if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                registry.AUTOGRAD_OPS[name] = registry.OPS[name]


_replace(
    _as_if_it_had_no_kernel,
    "_batch_norm_no_update",
    "_grid_sampler_2d_cpu_fallback",
    "_grid_sampler_2d_cpu_fallback_backward",
    "_nnpack_spatial_convolution",
    "_rowwise_prune",
    "_saturate_weight_to_fp16",
    "_sobol_engine_draw",
    "_sobol_engine_ff_",
    "_sobol_engine_initialize_state_",
    "_sobol_engine_scramble_",
    "choose_qparams_optimized",
    "fbgemm_linear_quantize_weight",
    "mkldnn_convolution",
)
_replace(
    _refuse_packed,
    "_wrapped_linear_prepack",
    "_wrapped_quantized_linear_prepacked",
    "fbgemm_linear_fp16_weight",
    "fbgemm_linear_fp16_weight.out",
    "fbgemm_linear_fp16_weight_fp32_activation",
    "fbgemm_linear_fp16_weight_fp32_activation.out",
    "fbgemm_linear_int8_weight",
    "fbgemm_linear_int8_weight_fp32_activation",
    "fbgemm_pack_gemm_matrix_fp16",
    "fbgemm_pack_quantized_matrix",
    "fbgemm_pack_quantized_matrix.KN",
)
_replace(_reshape_from_tensor, "_reshape_from_tensor")
