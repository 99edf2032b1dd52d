"""Autocast and ``GradScaler`` for ``"cuda"`` become Keel's."""

from collections.abc import Callable
from typing import Any

import torch

from torch_keel.frontend import NAME
from torch_keel.frontend.names import resolve_type
from torch_keel.frontend.wrapping import around


def _autocast(original: Callable[..., None], self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    original(self, resolve_type(device_type), *args, **kwargs)


def _scaler(original: Callable[..., None], self: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
    original(self, resolve_type(device), *args, **kwargs)


def _query(original: Callable[..., Any], device_type: str = "cuda") -> Any:
    return original(resolve_type(device_type))


def _set(original: Callable[..., None], *args: Any) -> None:
    *device, value = args  # the old spelling names no device, and means CUDA
    original(resolve_type(device[0] if device else "cuda"), value)


def _cast_inputs(original: Callable[..., Any], value: Any, device_type: str, dtype: torch.dtype) -> Any:
    return original(value, resolve_type(device_type), dtype)


def install() -> None:
    around(torch.amp.autocast_mode, "_cast")(_cast_inputs)  # for custom_fwd
    around(torch.amp.autocast, "__init__")(_autocast)
    around(torch.amp.GradScaler, "__init__")(_scaler)
    around(torch, "is_autocast_enabled")(_query)
    around(torch, "get_autocast_dtype")(_query)
    around(torch, "set_autocast_enabled")(_set)
    around(torch, "set_autocast_dtype")(_set)
    torch.set_autocast_gpu_dtype = lambda dtype: torch.set_autocast_dtype(NAME, dtype)
    torch.get_autocast_gpu_dtype = lambda: torch.get_autocast_dtype(NAME)
