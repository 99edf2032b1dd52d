"""bitsandbytes has formulas for any device, which write weights out as floats, and they win over Keel's catch-all.

So Keel's versions of its ops are registered by name. Its optimizers have no such formulas, or ones that compile at each
step. Their CPU kernels only call other ops, so those serve.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_keel.bridge import registry
from torch_keel.frontend import NAME, dispatcher, loading
from torch_keel.frontend.cuda.library_ops import NoPointers
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import around

_SPACE = "bitsandbytes"
_WITH_OUT = ("gemv_4bit", "dequantize_4bit", "dequantize_blockwise", "int8_linear_matmul")
_OURS = ("gemm_4bit", "quantize_blockwise", "int8_double_quant", *_WITH_OUT, *(f"{name}.out" for name in _WITH_OUT))
_THE_CPUS = ("optimizer_update_32bit", "optimizer_update_8bit_blockwise")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _ours(name: str) -> Callable[..., Any]:
    def kernel(*args: Any) -> Any:
        loading.load_ops()
        return registry.LIBRARY_OPS[f"{_SPACE}::{name}"](*args)

    return kernel


def _the_cpus(op: torch._ops.OpOverload, *args: Any) -> None:
    with NoPointers():
        op.redispatch(_CPU, *args)


def _state(
    original: Callable[..., torch.Tensor], optimizer: object, like: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """A paged optimizer asks CUDA for memory that can move to the host, as all of Keel's can."""
    if like.device.type != NAME:
        return original(optimizer, like, *args, **kwargs)
    return torch.zeros_like(like, dtype=args[0] if args else kwargs.get("dtype", torch.float32))


def _register(module: ModuleType) -> None:
    kernels = {name: _ours(name) for name in _OURS if registry.find(f"{_SPACE}::{name}")}
    for name in _THE_CPUS:
        if (op := registry.find(f"{_SPACE}::{name}")) and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU):
            kernels[name] = functools.partial(_the_cpus, op)
    dispatcher.implement(kernels, "PrivateUse1", namespace=_SPACE)
    getattr(module, "supported_torch_devices", set[str]()).add(NAME)
    around(module.optim.optimizer.Optimizer8bit, "get_state_buffer")(_state)


def install() -> None:
    when_imported(_SPACE, _register)
