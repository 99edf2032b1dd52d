"""``torch.autocast("keel")``, with the policies that CUDA has (``ATen/autocast_mode.h``)."""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from torch_keel.bridge.arguments import tensors_in
from torch_keel.bridge.tensors import are_plain, is_ours
from torch_keel.frontend import NAME, dispatcher

LOWER_PRECISION = """
    _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm
    bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention
""".split()
# CUDA casts for these inside cuDNN. Without that, a half-precision cell would be mixed with a float32 state.
RECURRENT = [f"{kind}.{form}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]
FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim nuclear_norm
    nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss
    kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d
    upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
    upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa norm.Scalar norm.ScalarOpt_dim
""".split()
FLOAT32 += [name for name in ["linalg_matrix_sqrth"] if hasattr(torch.ops.aten, name)]  # new in PyTorch 2.14
FLOAT32_UNLESS_TOLD = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
""".split()
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add".split()

_CAST = (torch.float32, torch.float16, torch.bfloat16)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]
_Policy = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]


class _Weights(threading.local):
    """Casts of leaf weights, kept until the outermost autocast block ends, so that a loop casts each only once."""

    def __init__(self) -> None:
        self.casts: dict[tuple[int, torch.dtype, bool], tuple[torch.Tensor, int, torch.Tensor]] = {}

    def cast(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        has_gradient = torch.is_grad_enabled()
        if (cast := self.find(weight, dtype, has_gradient)) is None:
            self.keep(weight, cast := weight.to(dtype), has_gradient)
        return cast

    def find(self, weight: torch.Tensor, dtype: torch.dtype, has_gradient: bool) -> torch.Tensor | None:
        known = self.casts.get((id(weight), dtype, has_gradient))
        return known[2] if known and known[1] == weight._version else None

    def keep(self, weight: torch.Tensor, cast: torch.Tensor, has_gradient: bool) -> None:
        self.casts[id(weight), cast.dtype, has_gradient] = weight, weight._version, cast


_weights = _Weights()


def forget_weights() -> None:
    _weights.casts.clear()


def _eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _CAST and is_ours(value)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) is list and value and type(value[0]) is not int:
        return [_cast(item, dtype) for item in value]
    if getattr(value, "dtype", dtype) is dtype or not _eligible(value):
        return value
    return _weights.cast(value, dtype) if _is_parameter(value) and _may_be_kept(value) else value.to(dtype)


def _is_parameter(value: object) -> bool:
    return type(value) is torch.nn.Parameter and value.dtype is torch.float32


def _may_be_kept(weight: torch.Tensor) -> bool:
    return weight.requires_grad and torch.is_autocast_cache_enabled() and not weight.is_inference()


@functools.cache
def _layers() -> Any:
    return importlib.import_module("torch_keel.ops.nn.mixed_precision").LAYERS  # not before the device is used


def _layer(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As `_lower_precision`, for an op that can cast its own parameters."""
    dtype = torch.get_autocast_dtype(NAME)
    x, weight, bias = _cast(args[0], dtype), args[1], args[2] if len(args) > 2 else None
    suits = _is_parameter(weight) and (bias is None or _is_parameter(bias)) and x.dtype is dtype
    if suits and are_plain(x, weight, bias) and not (x.is_nested or torch._C._is_tracing()):
        keeps = _may_be_kept(weight)
        cast = _weights.find(weight, dtype, False) if keeps else None
        if found := _layers()[op._opname](x, weight, bias, args[3:], cast):
            if keeps and cast is None:
                _weights.keep(weight, found[1], False)
            return found[0]
    return _run_as(dtype, op, (x, *args[1:]), kwargs)


def _run_as(dtype: torch.dtype, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*[_cast(value, dtype) for value in args], **kwargs)


def _lower_precision(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _run_as(torch.get_autocast_dtype(NAME), op, args, kwargs)


def _float32_unless_told(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    told = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if _eligible(args[0]) and not told:
        kwargs["dtype"] = torch.float32
    return op(*args, **kwargs)


def _widest(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    low = torch.get_autocast_dtype(NAME)
    all_low = all(tensor.dtype == low for tensor in tensors_in(args) if _eligible(tensor))
    return _run_as(low if all_low else torch.float32, op, args, kwargs)


_overload = functools.cache(dispatcher.overload)  # looked up at first use, which keeps the import quick


def _kernel(name: str, policy: _Policy) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return policy(_overload(name), args, kwargs)

    return kernel


def install() -> None:
    policies: list[tuple[list[str], _Policy]] = [
        (LOWER_PRECISION + RECURRENT, _lower_precision),
        (["linear", "conv2d", "conv3d"], _layer),
        (FLOAT32, functools.partial(_run_as, torch.float32)),
        (FLOAT32_UNLESS_TOLD, _float32_unless_told),
        (WIDEST, _widest),
    ]
    dispatcher.catch_all(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    kernels = {name: _kernel(name, policy) for names, policy in policies for name in names}
    dispatcher.implement(kernels, "AutocastPrivateUse1")
