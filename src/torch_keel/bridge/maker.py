"""The quick way to make an op's result.

PyTorch gives Python no direct way to make a tensor on a device that has no C++ allocator. But it will adopt foreign
memory that is described in DLPack's format, in one call and without reading it. So the maker fills in such a
description, with the storage's number where the address would be.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge.tensors import wrap
from torch_keel.runtime.device import Device
from torch_keel.runtime.storage import leases
from torch_keel.runtime.storage.storage import Storage

_OTHER_DEVICE = 12  # kDLExtDev, which PyTorch reads as the custom device
_DLPACK_CODES = {torch.int32: 0, torch.int64: 0, torch.uint8: 1, torch.bfloat16: 4, torch.bool: 6}
_DLPACK_CODES |= dict.fromkeys((torch.float16, torch.float32, torch.float64), 2)
_FIELDS = struct.Struct("=iiiBBHQQ")  # of a DLManagedTensor, after its pointer; its offset and deleter stay zero
_HEADER_BYTES, _CAPSULE_NAME = 64, b"dltensor"

_fill_header = struct.Struct(f"=Q{_FIELDS.size}s").pack_into
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object)(("PyCapsule_New", ctypes.pythonapi))
_from_dlpack, _storage_of = torch._C._from_dlpack, torch._C.TensorBase.untyped_storage
_headers: list[Any] = []  # one for each thread that is making a tensor at the same moment


def _new_header() -> Any:
    header = ctypes.create_string_buffer(_HEADER_BYTES)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(header))  # never freed: a dying tensor looks here for a deleter
    return header


class _Maker:
    """Makes the first tensors over storages, for one layout, in under half the time that `tensors.wrap` takes."""

    def __init__(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Device) -> None:
        self._on_death = device.gate.append
        self._numbers = (ctypes.c_int64 * (2 * len(shape) + 1))(*shape, *strides)
        start, code = ctypes.addressof(self._numbers), _DLPACK_CODES[dtype]
        self._fields = _FIELDS.pack(
            _OTHER_DEVICE, device.index, len(shape), code, 8 * dtype.itemsize, 1, start, start + 8 * len(shape)
        )

    def make(self, storage: Storage) -> Tensor:
        number = leases.new_number()
        try:
            header = _headers.pop()
        except IndexError:
            header = _new_header()
        _fill_header(header, 0, leases.pointer_to(number), self._fields)
        tensor: Tensor = _from_dlpack(_new_capsule(header, _CAPSULE_NAME, None))
        _headers.append(header)
        leases.begin(storage, number, _storage_of(tensor), self._on_death)
        return tensor


def maker(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Device
) -> Callable[[Storage], Tensor]:
    """For storages that are exactly as large as the layout needs."""
    if dtype in _DLPACK_CODES:
        return _Maker(shape, strides, dtype, device).make
    return partial(wrap, shape=shape, strides=strides, dtype=dtype)
