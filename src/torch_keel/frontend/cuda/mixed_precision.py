"""Autocast and ``GradScaler`` for ``"cuda"`` become Keel's."""

from collections.abc import Callable
from typing import Any

import torch

from torch_keel.frontend import NAME
from torch_keel.frontend.names import resolve_type
from torch_keel.frontend.wrapping import around, replace


def _autocast(original: Callable[..., None], self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    original(self, resolve_type(device_type), *args, **kwargs)


def _scaler(original: Callable[..., None], self: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
    original(self, resolve_type(device), *args, **kwargs)


def _autocast_state(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if "device_type" in kwargs:
        return original(*args, **kwargs | {"device_type": resolve_type(kwargs["device_type"])})
    if args and isinstance(args[0], str):
        return original(resolve_type(args[0]), *args[1:], **kwargs)
    return original(NAME, *args, **kwargs)  # the old spelling names no device, and means CUDA


def _cast_inputs(original: Callable[..., Any], value: Any, device_type: str, dtype: torch.dtype) -> Any:
    return original(value, resolve_type(device_type), dtype)


def install() -> None:
    around(torch.amp.autocast_mode, "_cast")(_cast_inputs)  # for custom_fwd
    around(torch.amp.autocast, "__init__")(_autocast)
    around(torch.amp.GradScaler, "__init__")(_scaler)
    for name in ("is_autocast_enabled", "get_autocast_dtype", "set_autocast_enabled", "set_autocast_dtype"):
        around(torch, name)(_autocast_state)
    replace(torch, "set_autocast_gpu_dtype", lambda dtype: torch.set_autocast_dtype(NAME, dtype))
    replace(torch, "get_autocast_gpu_dtype", lambda: torch.get_autocast_dtype(NAME))
