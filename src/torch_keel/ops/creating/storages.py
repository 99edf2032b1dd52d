"""Ops that make tensors, view them, or change what storage they cover. None computes anything."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import registry, tensors
from torch_keel.bridge.layouts import strides_for
from torch_keel.bridge.maker import maker
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.elementwise import copy
from torch_keel.plans.view import dense_strides
from torch_keel.runtime import devices
from torch_keel.runtime.storage import Storage, by_number

for _name in ("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"):
    registry.register(_name, tensors.cpu_kernel(_name))


def check_options(layout: Any, pin_memory: bool | None) -> None:
    if layout not in (None, torch.strided):
        raise NotImplementedError(f"Keel holds strided tensors alone, not {layout}")
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")


@functools.lru_cache(maxsize=1024)
def _recipe(shape: Any, strides: Any, memory_format: Any, dtype: torch.dtype, index: int) -> tuple[int, Any]:
    """The bytes to allocate, and what makes the tensor from them."""
    strides = strides_for(shape, memory_format) if strides is None else strides
    return tensors.span(shape, strides) * dtype.itemsize, maker(shape, strides, dtype, index)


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
    index, strides = tensors.index_of(device), None if strides is None else tuple(strides)
    nbytes, make = _recipe(tuple(shape), strides, memory_format, dtype or torch.get_default_dtype(), index)
    return make(devices.get(index).allocate(nbytes))  # type: ignore[no-any-return]


def resize_storage(handle: torch.UntypedStorage, nbytes: int) -> None:
    """Changes the memory behind a handle. It never holds less than its views may reach, unless it holds nothing."""
    number = handle.data_ptr() >> tensors.OFFSET_BITS
    old = by_number[number]
    device, size = old.device, max(nbytes, old.nbytes)
    keeps_data = nbytes and device.has_memory(old)
    if keeps_data and size == old.nbytes:
        return
    new = device.allocate(size) if nbytes else Storage(device, old.nbytes)
    if keeps_data:
        plan = device.plan("resize_")
        copy(plan, *[plan.operand(k.uint8, (old.nbytes,), (1,)) for _ in range(2)])
        device.run(plan, [new, old], [0, 0])
    by_number[number], new.lease, old.lease = new, old.lease, None
    device.discard(old)


def _grown(handle: torch.UntypedStorage, nbytes: int, index: int) -> torch.UntypedStorage:
    """PyTorch cannot grow our handles, so make a larger one for the same storage. Old views still alias it."""
    storage = by_number.get(handle.data_ptr() >> tensors.OFFSET_BITS)
    if storage is None or storage.lease is None:
        return tensors.new_storage(nbytes, index)
    larger: Any = torch._C._construct_storage_from_data_pointer(handle.data_ptr(), handle.device, nbytes)
    larger._first_handle = storage.lease()  # the lease ends with that one
    resize_storage(handle, nbytes)
    return larger  # type: ignore[no-any-return]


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
    if needed > torch._C.StorageBase.nbytes(handle):  # type: ignore[attr-defined]
        handle = _grown(handle, needed, tensor.device.index)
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
    strides = strides_for(shape, memory_format)
    return set_(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), shape, strides)
