"""Copies: within a device, to and from the host, and between devices."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import capturing, overlap, registry, tensors
from torch_keel.bridge.arguments import as_tensor
from torch_keel.bridge.dtypes import DTYPES, element_of
from torch_keel.bridge.layouts import layout_of, preserved_strides
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general import elementwise as kernels
from torch_keel.ops.creating.storages import check_options, new_tensor, uploaded
from torch_keel.ops.moving import eight_bits
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_FORMATS = {
    getattr(torch, name): struct.Struct(code)
    for name, code in {"bool": "?", "int32": "i", "int64": "q", "float32": "f", "float64": "d"}.items()
}
_COMPUTED = frozenset(DTYPES.values())
# From complex to real is left to `copy_`, which gives PyTorch's warning.
_CASTS = {(a, b) for a in _COMPUTED for b in (*_COMPUTED, None) if not a.is_complex or b is None or b.is_complex}
_BETWEEN_DEVICES = 2**26  # bytes at a time


def _flipped(x: Any, conjugate: bool, negate: bool) -> Any:
    x = k.conj(x) if conjugate else x
    return -x if negate else x


def _plan_copy(plan: Plan, target: View, source: View, conjugate: bool = False, negate: bool = False) -> View:
    overlap.refuse_self_overlap(target)
    if conjugate or negate:
        kernels.elementwise(plan, _flipped, [target], [source, conjugate, negate])
    else:
        kernels.copy(plan, target, source)
    return target


def _plan_clone(plan: Plan, source: View, dtype: Any = None, memory_format: Any = None) -> View:
    element = element_of(dtype) if dtype else source.element
    return kernels.copy(plan, plan.empty(source.shape, element, preserved_strides(source, memory_format)), source)


_copy = operation(_plan_copy, "copy_.within", in_step=True)
_clone = operation(_plan_clone, "clone.within")


def _is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds just its values: it has no gaps, and is not a lazy conjugate or negative."""
    return (tensor.is_contiguous() or layout_of(tensor).is_dense) and not (tensor.is_conj() or tensor.is_neg())


def _alike(a: Tensor, b: Tensor) -> bool:
    same_order = a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous())
    return a.dtype == b.dtype and a.shape == b.shape and same_order and _is_plain(a) and _is_plain(b)


def _blank(like: Tensor, device: torch.device, dtype: Any = None, memory_format: Any = None) -> Tensor:
    plain = memory_format is None and like.is_contiguous()
    strides = like.stride() if plain else preserved_strides(layout_of(like), memory_format)
    if device.type == tensors.NAME:
        return new_tensor(like.shape, tuple(strides), None, dtype or like.dtype, tensors.index_of(device))
    return torch.empty_strided(like.shape, strides, dtype=dtype or like.dtype, device=device)


def _within(target: Tensor, source: Tensor) -> None:
    if target.dtype == source.dtype and target.dtype not in _COMPUTED and target.itemsize == 1:
        target, source = target.view(torch.uint8), source.view(torch.uint8)
    try:
        if target.dtype in eight_bits.FLOAT8 or source.dtype in eight_bits.FLOAT8:
            eight_bits.convert(target, source)
        else:
            _copy(target, source, target.is_conj() != source.is_conj(), target.is_neg() != source.is_neg())
    except k.UnsupportedError as error:
        registry.fallback(torch.ops.aten.copy_.default, (target, source), {}, str(error))


def _upload(target: Tensor, source: Tensor) -> None:
    if not _is_plain(target):
        staged = _blank(target, target.device)
        _upload(staged, source)
        _within(target, staged)
        return
    if not (source.is_cpu and _alike(target, source)):
        source = _blank(target, torch.device("cpu")).copy_(source)
    storage, offset = tensors.locate(target)
    tensors.device_of(storage).upload(storage, offset, source.data_ptr(), source.nbytes)


def _download(target: Tensor, source: Tensor) -> None:
    if not (source.is_contiguous() or layout_of(source).is_dense):
        staged = _blank(source, source.device)
        _within(staged, source)
        source = staged
    landing = target if target.is_cpu and _alike(target, source) else _blank(source, torch.device("cpu"))
    storage, offset = tensors.locate(source)
    tensors.device_of(storage).download(storage, offset, landing.data_ptr(), landing.nbytes)
    if landing is not target:
        torch._C._set_conj(landing, source.is_conj())
        torch._C._set_neg(landing, source.is_neg())
        target.copy_(landing)


def _between(target: Tensor, source: Tensor) -> None:
    """Through the host, in pieces: one device takes a piece while the other gives the next."""
    if not _is_plain(source):
        staged = _blank(source, source.device)
        _within(staged, source)
        source = staged
    landing = target if _alike(target, source) else _blank(source, target.device)
    (giver, start), (taker, at) = tensors.locate(source), tensors.locate(landing)
    relay = torch.empty(min(source.nbytes, _BETWEEN_DEVICES), dtype=torch.uint8, device="cpu")
    for done in range(0, source.nbytes, _BETWEEN_DEVICES):
        size = min(_BETWEEN_DEVICES, source.nbytes - done)
        tensors.device_of(giver).download(giver, start + done, relay.data_ptr(), size)
        tensors.device_of(taker).upload(taker, at + done, relay.data_ptr(), size)
    if landing is not target:
        _within(target, landing)


@direct("_copy_from")
def copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    """The source's bytes are taken before this returns, so `non_blocking` has nothing to change."""
    if not isinstance(source, Tensor):
        source = as_tensor(source)
    if source.shape != target.shape:
        source.expand(target.shape)  # raises if they do not fit
    if not target.numel():
        return target
    giver, taker = source.device, target.device
    if giver == taker:
        _within(target, source)
    elif giver.type == taker.type:
        _between(target, source)
    elif taker.type != tensors.NAME:
        _download(target, source)
    elif capturing.under_way and (observer := capturing.observer(taker.index)):
        _within(target, observer.stage(target, source))
    else:
        _upload(target, source)
    return target


@direct("_to_copy", "clone")
def to_copy(
    source: Tensor,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
    non_blocking: bool = False,
    memory_format: Any = None,
) -> Tensor:
    if not isinstance(source, Tensor):
        source = as_tensor(source)
    given = source.dtype
    if (given, dtype) in _CASTS and not (pin_memory or source.is_conj() or source.is_neg()):
        if device is None or device == source.device:
            return _clone(source, dtype, memory_format)  # type: ignore[no-any-return]
        is_same = (dtype or given) is given and memory_format is None and source.layout is torch.strided
        is_upload = source.is_cpu and not capturing.under_way
        if is_same and is_upload and layout in (None, torch.strided) and source.is_contiguous() and source.numel():
            return uploaded(source, tensors.index_of(device))
    check_options(layout if source.layout == torch.strided else source.layout, False)
    target = _blank(source, device or source.device, dtype, memory_format)
    if target.is_meta or source.is_complex():
        return target.copy_(source)
    copy_from(source, target)
    return target.pin_memory() if pin_memory and target.is_cpu else target


@direct("_local_scalar_dense")
def item(tensor: Tensor) -> Any:
    form = _FORMATS.get(tensor.dtype)
    if not tensor.numel():
        raise RuntimeError("_local_scalar_dense: Empty tensor not supported")
    if form is None:
        return tensor[(0,) * tensor.dim()].cpu().item()
    storage, offset = tensors.locate(tensor)
    landing = ctypes.c_uint64()
    tensors.device_of(storage).download(storage, offset, ctypes.addressof(landing), form.size)
    return form.unpack_from(landing)[0]
