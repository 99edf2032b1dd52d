"""PyTorch tensors over Keel's storages."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_keel.runtime import devices, errors
from torch_keel.runtime.device import Device
from torch_keel.runtime.storage import leases
from torch_keel.runtime.storage.storage import Storage

NAME = torch._C._get_privateuse1_backend_name()

errors.out_of_memory = torch.OutOfMemoryError
PLAIN = frozenset((Tensor, torch.nn.Parameter))
METADATA_OPS = ("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to")
_construct: Any = torch._C._construct_storage_from_data_pointer
_in_inference_mode = torch.is_inference_mode_enabled
_templates: dict[tuple[int, torch.dtype, bool], Tensor] = {}


def cpu_kernel(name: str) -> Callable[..., Any]:
    """For ops that touch a tensor's metadata alone, the CPU's kernel serves any device."""
    kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
    return functools.partial(kernel.call_boxed, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))


set_metadata = cpu_kernel("set_.source_Storage_storage_offset")


@functools.cache
def torch_device(index: int) -> torch.device:
    return torch.device(NAME, index)


def index_of(device: torch.device | None) -> int:
    return devices.current() if device is None or device.index is None else device.index


@functools.cache
def _is_keel(device: torch.device) -> bool:
    return device.type == NAME  # that makes a string, which takes longer than a look-up


def is_ours(tensor: Tensor) -> bool:
    return _is_keel(tensor.device)


def are_recorded(*given: Tensor | None) -> bool:
    """Whether autograd follows an op on these."""
    if torch.is_grad_enabled():
        for x in given:
            if x is not None and x.requires_grad:
                return True
    return False


def are_plain(*given: Tensor | None) -> bool:
    """Whether an op may go its own way with these. Tracers, transforms and subclasses know only PyTorch's formulas."""
    for x in given:
        if x is not None and (type(x) not in PLAIN or x.is_neg() or x.layout is not torch.strided):
            return False
    return not are_watched() and forward_ad._current_level < 0


def are_watched() -> bool:
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


class _Seed(Tensor):
    """A subclass may claim any device without memory, and its ``.data`` is then a plain tensor there."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError


def _template(key: tuple[int, torch.dtype, bool]) -> Tensor:
    # Python has no other way to make a plain tensor on a device with no allocator.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        made = Tensor._make_wrapper_subclass(_Seed, (0,), dtype=key[1], device=torch_device(key[0])).data
    return _templates.setdefault(key, made)


def lease(storage: Storage) -> torch.UntypedStorage:
    """PyTorch's handle for a storage, which is freed when the handle dies."""
    number = leases.new_number()
    handle = _construct(leases.pointer_to(number), torch_device(storage.index), storage.nbytes)
    leases.begin(storage, number, handle, devices.get(storage.index).gate.append)
    return handle  # type: ignore[no-any-return]


def wrap(storage: Storage, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int = 0) -> Tensor:
    """The first tensor over a storage."""
    key = (storage.index, dtype, _in_inference_mode())
    template = _templates.get(key)
    if template is None:
        template = _template(key)
    return set_metadata(template.data, lease(storage), offset, shape, strides)  # type: ignore[no-any-return]


def span(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> int:
    """The elements that a storage needs."""
    if len(shape) != len(strides):
        raise RuntimeError(f"dimensionality of sizes ({len(shape)}) must match that of strides ({len(strides)})")
    if min(shape, default=1) <= 0:
        if min(shape) < 0:
            raise RuntimeError(f"Trying to create tensor with negative dimension {min(shape)}: {list(shape)}")
        return 0
    if min(strides, default=0) < 0:
        raise RuntimeError(f"Negative strides are not supported, got strides: {list(strides)}")
    return offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def new_storage(nbytes: int, index: int) -> torch.UntypedStorage:
    handle = lease(storage := Storage(index, nbytes))
    devices.get(index).place(storage)
    return handle


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, index: int) -> Tensor:
    tensor = wrap(storage := Storage(index, span(shape, strides) * dtype.itemsize), shape, strides, dtype)
    devices.get(index).place(storage)
    return tensor


def replace_entries(target: Tensor, source: Tensor) -> Tensor:
    """Makes a sparse tensor equal another of its layout and dtype, whatever entries each has."""
    if not target.is_sparse:
        return target.resize_as_sparse_(source).copy_(source)
    target.data = source  # PyTorch will not shrink a COO tensor that has entries
    return target


def locate(tensor: Tensor) -> tuple[Storage, int]:
    """A tensor's storage, and the byte offset of its first element."""
    pointer = tensor.data_ptr()
    if storage := leases.find(pointer):
        return storage, leases.offset_of(pointer)
    if tensor.numel():
        raise RuntimeError(f"a {tensor.device} tensor of shape {list(tensor.shape)} has no memory on a Keel device")
    return devices.get(tensor.device.index).nothing, 0


def device_of(storage: Storage) -> Device:
    return devices.get(storage.index)
