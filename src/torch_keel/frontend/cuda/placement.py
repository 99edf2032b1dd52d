"""Tensors that are made on ``"cuda"``, moved there or loaded there end up on Keel.

This is done in the dispatcher, so it holds on every thread and costs the ops on those tensors nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_keel.frontend import NAME, dispatcher, names
from torch_keel.frontend.api.selection import DeviceLike, existing_index, index_of
from torch_keel.frontend.cuda.functions import asked_by_pytorch
from torch_keel.frontend.patches import current_index, pinned_factories
from torch_keel.frontend.wrapping import around

# The factories that have a kernel for each device. All the others begin with one of these.
FACTORIES = ("empty.memory_format", "empty_strided", "tril_indices", "triu_indices", "_efficientzerotensor")
LEGACY_TYPES = {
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


class _LegacyType(type):
    """``torch.cuda.FloatTensor`` and its kin."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, device: DeviceLike = None) -> torch.Tensor:
        return _cuda(getattr(torch, cls.__name__)(*args), device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.device.type == NAME and value.dtype == cls.dtype


def _legacy_dtype(kind: Any) -> torch.dtype | None:
    if isinstance(kind, str) and kind.startswith(("torch.cuda.", f"torch.{NAME}.")):
        return LEGACY_TYPES.get(kind.rpartition(".")[2])
    return kind.dtype if isinstance(kind, _LegacyType) else None


def _type(original: Callable[..., Any], tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if wanted := _legacy_dtype(dtype):
        return tensor.to(tensor.device if tensor.device.type == NAME else NAME, wanted)
    return original(tensor, dtype, *args, **kwargs)


def _set_default_tensor_type(original: Callable[..., None], kind: Any) -> None:
    if dtype := _legacy_dtype(kind):
        torch.set_default_dtype(dtype)
        torch.set_default_device(NAME)
    else:
        original(kind)


def _cuda(tensor: torch.Tensor, device: DeviceLike = None, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    return tensor.to(NAME if device is None else torch.device(NAME, index_of(device)), **options)


def _is_cuda(tensor: torch.Tensor) -> bool:
    return tensor.device.type == NAME and not asked_by_pytorch()


def _factory(name: str) -> Callable[..., torch.Tensor]:
    op = dispatcher.overload(name)
    return lambda *args, **kwargs: op(*args, **names.resolve_all(kwargs))


def _fake(original: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """``torch.compile`` traces with fake tensors, which are made before the dispatcher sees the device."""
    return original(mode, op, types, args, names.resolve_all(kwargs or {}))


def _restore(storage: Any, location: str) -> Any:
    return storage.to(device=torch.device(NAME, existing_index(location))) if location.startswith("cuda") else None


def install() -> None:
    current_index.install()
    pinned_factories.install()
    dispatcher.implement({name: _factory(name) for name in FACTORIES}, "CUDA")
    around(FakeTensorMode, "dispatch")(_fake)
    torch.serialization.register_package(19, lambda storage: None, _restore)  # just ahead of CUDA's own, at 20

    torch.Tensor.cuda = _cuda  # type: ignore[assignment, method-assign]
    torch.Tensor.is_cuda = property(_is_cuda)  # type: ignore[assignment]
    for name, dtype in LEGACY_TYPES.items():
        setattr(torch.cuda, name, _LegacyType(name, (), {"dtype": dtype, "__module__": "torch.cuda"}))
    around(torch.Tensor, "type")(_type)
    around(torch, "set_default_tensor_type")(_set_default_tensor_type)
