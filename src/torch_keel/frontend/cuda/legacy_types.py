"""``torch.cuda.FloatTensor`` and its kin, as constructors, in ``Tensor.type`` and as the default type."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_keel.frontend import NAME
from torch_keel.frontend.api.selection import DeviceLike
from torch_keel.frontend.cuda.placement import cuda
from torch_keel.frontend.wrapping import around

DTYPES = {
    "BFloat16Tensor": torch.bfloat16,
    "BoolTensor": torch.bool,
    "ByteTensor": torch.uint8,
    "CharTensor": torch.int8,
    "DoubleTensor": torch.float64,
    "FloatTensor": torch.float32,
    "HalfTensor": torch.float16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "ShortTensor": torch.int16,
}

_is_default = False  # whether one of these has been made the default tensor type


class _LegacyType(type):
    """The type of ``torch.cuda.FloatTensor``: a call makes a Keel tensor, and ``isinstance`` recognises one."""

    dtype: torch.dtype
    _original: type

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls._original, name)

    def __call__(cls, *args: Any, device: DeviceLike = None) -> torch.Tensor:
        return cuda(torch.empty(0, dtype=cls.dtype, device="cpu"), device).new(*args)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.device.type == NAME and value.dtype == cls.dtype


_LegacyType.__module__, _LegacyType.__qualname__ = "torch", "tensortype"  # Dynamo knows such types by this name


def _dtype_of(kind: Any) -> torch.dtype | None:
    if isinstance(kind, str) and kind.startswith(("torch.cuda.", f"torch.{NAME}.")):
        return DTYPES.get(kind.rpartition(".")[2])
    return kind.dtype if isinstance(kind, _LegacyType) else None


def _type(original: Callable[..., Any], tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if wanted := _dtype_of(dtype):
        return tensor.to(tensor.device if tensor.device.type == NAME else NAME, wanted)
    return original(tensor, dtype, *args, **kwargs)


@functools.cache
def _let_tensor_follow_the_default() -> None:
    """``torch.Tensor(2, 3)`` obeys the default type, but not the default device, which is all that Keel can set."""
    original = torch.Tensor.__new__

    def new(cls: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        made = original(cls, *args, **kwargs)
        stays = cls is not torch.Tensor or kwargs or any(isinstance(each, torch.Tensor) for each in args)
        return cuda(made) if _is_default and not stays else made

    torch.Tensor.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]


def _set_default_tensor_type(original: Callable[..., None], kind: Any) -> None:
    global _is_default
    if dtype := _dtype_of(kind):
        torch.set_default_dtype(dtype)
        torch.set_default_device(NAME)
        _let_tensor_follow_the_default()
    else:
        original(kind)
        if _is_default:
            torch.set_default_device(None)
    _is_default = dtype is not None


def install() -> None:
    for name, dtype in DTYPES.items():
        attributes = {"dtype": dtype, "__module__": "torch.cuda", "_original": getattr(torch.cuda, name)}
        setattr(torch.cuda, name, _LegacyType(name, (), attributes))
    around(torch.Tensor, "type")(_type)
    around(torch, "set_default_tensor_type")(_set_default_tensor_type)
