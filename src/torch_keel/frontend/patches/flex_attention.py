"""``flex_attention`` has a list of the devices that it takes, and its two ops are not in the C++ dispatcher."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_keel.frontend import NAME, dispatcher, loading
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import around

_Key: Any = torch._C.DispatchKey
_AUTOCAST = torch._C.DispatchKeySet(_Key.AutocastPrivateUse1)


def _kernel(name: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        loading.load_ops()
        return getattr(importlib.import_module("torch_keel.ops.nn.flex"), name)(*args, **kwargs)

    return dispatcher.untraced(kernel)


def _register(module: ModuleType) -> None:
    def in_lower_precision(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> Any:
        low = torch.get_autocast_dtype(NAME)
        sides = [x if x.dtype == torch.float64 or x.device.type != NAME else x.to(low) for x in (query, key, value)]
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return module.flex_attention(*sides, *rest)

    module.flex_attention.py_impl(_Key.PrivateUse1)(_kernel("forward"))
    module.flex_attention_backward.py_impl(_Key.PrivateUse1)(_kernel("backward"))
    if _Key.AutocastPrivateUse1 not in module.flex_attention.py_kernels:  # PyTorch 2.16 has its own rule
        module.flex_attention.py_impl(_Key.AutocastPrivateUse1)(in_lower_precision)
        module.flex_attention_backward.fallthrough(_Key.AutocastPrivateUse1)


def _admit(module: ModuleType) -> None:
    @around(module, "_validate_device")
    def validate(original: Callable[..., None], query: torch.Tensor, *others: torch.Tensor) -> None:
        if query.device.type != NAME:
            original(query, *others)
        elif not torch.compiler.is_compiling():  # it would warn that an eager call is not fused, but on Keel it is
            module._WARNINGS_SHOWN.add("flex_attention_performance")


def install() -> None:
    when_imported("torch._higher_order_ops.flex_attention", _register)
    when_imported("torch.nn.attention.flex_attention", _admit)
