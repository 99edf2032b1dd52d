"""Ops that make tensors, view them, or change what storage they cover. None computes anything."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge import registry, tensors
from torch_keel.bridge.layouts import strides_for
from torch_keel.bridge.maker import Make, maker
from torch_keel.bridge.registry import direct
from torch_keel.plans.view import dense_strides
from torch_keel.runtime import devices
from torch_keel.runtime.storage import leases
from torch_keel.runtime.storage.storage import Storage

_is_deterministic = torch._C._get_deterministic_algorithms

for _name in tensors.METADATA_OPS:
    registry.register(_name, tensors.cpu_kernel(_name))


def check_options(layout: Any, pin_memory: bool | None) -> None:
    if layout not in (None, torch.strided):
        raise NotImplementedError(f"Keel holds strided tensors alone, not {layout}")
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")


@functools.lru_cache(maxsize=1024)
def _recipe(shape: Any, strides: Any, memory_format: Any, dtype: torch.dtype, index: int) -> tuple[int, Make, Any]:
    """The bytes to allocate, and what makes the tensor from them."""
    strides = strides_for(shape, memory_format) if strides is None else strides
    return tensors.span(shape, strides) * dtype.itemsize, *maker(devices.get(index), dtype, shape, strides)


def new_tensor(shape: Any, strides: Any, memory_format: Any, dtype: torch.dtype, index: int) -> Tensor:
    nbytes, make, axes = _recipe(shape, strides, memory_format, dtype, index)
    tensor = make(storage := Storage(index, nbytes), axes)
    devices.get(index).place(storage)
    return tensor


def uploaded(source: Tensor, index: int) -> Tensor:
    """From a contiguous CPU tensor that has some elements."""
    nbytes, make, axes = _recipe(source.shape, source.stride(), None, source.dtype, index)
    tensor = make(storage := Storage(index, nbytes), axes)
    devices.get(index).upload(storage, 0, source.data_ptr(), nbytes)
    return tensor


@direct("empty_strided", "empty.memory_format")
def empty(
    shape: Any,
    strides: Any = None,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
    memory_format: Any = None,
) -> Tensor:
    check_options(layout, pin_memory)
    strides, dtype = None if strides is None else tuple(strides), dtype or torch.get_default_dtype()
    tensor = new_tensor(tuple(shape), strides, memory_format, dtype, tensors.index_of(device))
    if _is_deterministic():
        _fill_new_memory(tensor, 0)
    return tensor


def _fill_new_memory(tensor: Tensor, old_bytes: int) -> None:
    """With deterministic algorithms, PyTorch promises NaN or the largest integer in place of undefined contents."""
    dtype, first = tensor.dtype, -(-old_bytes // tensor.itemsize)
    count = tensor.untyped_storage().nbytes() // tensor.itemsize - first
    if count > 0 and torch._C._get_deterministic_fill_uninitialized_memory():
        is_float = dtype.is_floating_point or dtype.is_complex
        value = math.nan if is_float else True if dtype is torch.bool else torch.iinfo(dtype).max
        with torch._C._AutoDispatchBelowADInplaceOrView():
            tensor.as_strided((count,), (1,), first).fill_(value)


@functools.cache
def _place_of_size() -> int:
    """Where PyTorch keeps a storage's size, in bytes from the start of its C++ object. It has no call to change it."""
    unlikely = 0x1234_5678_9A
    probe = torch._C._construct_storage_from_data_pointer(0, torch.device("cpu"), unlikely)
    for place in range(0, 128, 8):
        if ctypes.c_int64.from_address(probe._cdata + place).value == unlikely:  # type: ignore[attr-defined]
            return place
    raise NotImplementedError(f"resize_: Keel cannot resize a storage on PyTorch {torch.__version__}.")


def resize_storage(handle: torch.UntypedStorage, nbytes: int) -> None:
    """Resizes a handle in place, so that every view follows. Its memory never shrinks, unless to nothing."""
    storage = leases.find(handle.data_ptr())
    if storage is None or leases.owner(storage) is not handle:  # it is a part of a storage, or another's alias of one
        raise RuntimeError("Trying to resize storage that is not resizable")
    size = ctypes.c_int64.from_address(handle._cdata + _place_of_size())
    tensors.device_of(storage).resize(storage, nbytes)
    size.value = nbytes


@direct("set_.source_Storage_storage_offset")
def set_(tensor: Tensor, source: Any, offset: int, shape: Sequence[int], strides: Sequence[int] = ()) -> Tensor:
    handle = getattr(source, "_untyped_storage", source)
    if handle.device != tensor.device:
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage on different '
            f'device "{handle.device}". The devices must match.'
        )
    strides = strides or dense_strides(shape)
    needed = tensors.span(shape, strides, offset) * tensor.element_size()
    if needed > handle.nbytes():
        if handle.data_ptr():
            resize_storage(handle, needed)
        else:  # PyTorch made this empty one, and Keel has no storage behind it
            handle = tensors.new_storage(needed, tensor.device.index)
    return tensors.set_metadata(tensor, handle, offset, shape, strides)  # type: ignore[no-any-return]


@direct("set_.source_Storage")
def set_to_storage(tensor: Tensor, source: Any) -> Tensor:
    handle = getattr(source, "_untyped_storage", source)
    return set_(tensor, handle, 0, [handle.nbytes() // tensor.element_size()])


@direct("set_.source_Tensor")
def set_to_tensor(tensor: Tensor, source: Tensor) -> Tensor:
    return set_(tensor, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride())


@direct("set_")
def set_to_nothing(tensor: Tensor) -> Tensor:
    return set_(tensor, tensors.new_storage(0, tensor.device.index), 0, [0])


@direct("resize_")
def resize_(tensor: Tensor, shape: Sequence[int], *, memory_format: Any = None) -> Tensor:
    if memory_format is None and tensor.shape == tuple(shape):
        return tensor
    handle = tensor.untyped_storage()
    old_bytes = handle.nbytes()
    set_(tensor, handle, int(tensor.storage_offset()), shape, strides_for(shape, memory_format))
    if _is_deterministic():
        _fill_new_memory(tensor, old_bytes)
    return tensor
