"""The quick way to make an op's result.

PyTorch gives Python no direct way to make a tensor on a device that has no C++ allocator. But it will adopt foreign
memory that is described in DLPack's format, in one call and without reading it. So the maker fills in such a
description, with the storage's number where the address would be.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge.tensors import wrap
from torch_keel.lang.symbols import peek, through
from torch_keel.runtime.device import Device
from torch_keel.runtime.storage import leases
from torch_keel.runtime.storage.storage import Storage

_OTHER_DEVICE = 12  # kDLExtDev, which PyTorch reads as the custom device
_DLPACK_CODES = {torch.int32: 0, torch.int64: 0, torch.uint8: 1, torch.bfloat16: 4, torch.bool: 6}
_DLPACK_CODES |= dict.fromkeys((torch.float16, torch.float32, torch.float64), 2)
_MOST_AXES = 8
# A header is the sizes and the strides, and then a DLManagedTensor that points to them: its address, its device and
# type, those two pointers, and an offset and a deleter that stay zero.
_AXES_BYTES = 16 * _MOST_AXES
_KIND = struct.Struct("=iiiBBH")
_fill_header = struct.Struct(f"={_AXES_BYTES}sQ{_KIND.size}s").pack_into
_CAPSULE_NAME = b"dltensor"

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object)(("PyCapsule_New", ctypes.pythonapi))
_from_dlpack, _storage_of = torch._C._from_dlpack, torch._C.TensorBase.untyped_storage
_headers: list[tuple[Any, Any]] = []  # one for each thread that is making a tensor at the same moment

Make = Callable[[Storage, Any], Tensor]  # takes the storage and the layout


def _new_header() -> tuple[Any, Any]:
    header = ctypes.create_string_buffer(_AXES_BYTES + 64)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(header))  # never freed: a dying tensor looks here for a deleter
    start = ctypes.addressof(header)
    struct.pack_into("=QQ", header, _AXES_BYTES + 8 + _KIND.size, start, start + _AXES_BYTES // 2)
    return header, ctypes.byref(header, _AXES_BYTES)


@functools.cache
def _quickly(device: Device, dtype: torch.dtype, ndim: int) -> tuple[Make, Callable[..., bytes]]:
    """In under half the time that `tensors.wrap` takes."""
    kind = _KIND.pack(_OTHER_DEVICE, device.index, ndim, _DLPACK_CODES[dtype], 8 * dtype.itemsize, 1)
    on_death, new_number, pointer_to, begin = device.gate.append, leases.new_number, leases.pointer_to, leases.begin

    def make(storage: Storage, axes: bytes) -> Tensor:
        number = new_number()
        try:
            header = _headers.pop()
        except IndexError:
            header = _new_header()
        _fill_header(header[0], 0, axes, pointer_to(number), kind)
        tensor: Tensor = _from_dlpack(_new_capsule(header[1], _CAPSULE_NAME, None))
        _headers.append(header)
        begin(storage, number, _storage_of(tensor), on_death)
        return tensor

    return make, struct.Struct(f"={ndim}q{8 * (_MOST_AXES - ndim)}x{ndim}q").pack


@functools.cache
def _generally(dtype: torch.dtype, ndim: int) -> Make:
    return lambda storage, numbers: wrap(storage, numbers[:ndim], numbers[ndim:-1], dtype, numbers[-1])


def _together(*numbers: int) -> tuple[int, ...]:
    return numbers


def maker(
    device: Device, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> tuple[Make, Any]:
    """What makes the first tensor over a storage, and the layout to give it. The sizes may be symbols.

    With no offset, the storage must be exactly as large as the layout needs.
    """
    if offset is None and dtype in _DLPACK_CODES and len(shape) <= _MOST_AXES:
        make, pack = _quickly(device, dtype, len(shape))
        if max(map(peek, (0, *shape, *strides))) < 2**63:
            return make, through(pack, *shape, *strides)
    return _generally(dtype, len(shape)), through(_together, *shape, *strides, offset or 0)
