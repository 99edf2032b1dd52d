"""Host copies of an op's tensors, with the same strides and the same overlaps as on the device."""

from collections import defaultdict
from typing import Any

import torch

from torch_keel.bridge.layouts import layout_of
from torch_keel.bridge.overlap import bytes_of, may_repeat
from torch_keel.bridge.tensors import replace_entries
from torch_keel.frontend import NAME

_WIDEST_ITEM = 16  # bytes in a complex128: a copy that starts at a multiple of this suits a view of any dtype


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _view(block: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    offset = like.storage_offset() - start // like.itemsize if like.numel() else 0
    view = block.new_empty(0, dtype=like.dtype).set_(block.untyped_storage(), offset, like.shape, like.stride())
    torch._C._set_conj(view, like.is_conj())
    torch._C._set_neg(view, like.is_neg())
    return view


def _repeats(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and may_repeat(layout_of(tensor))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """Every element from its first to its last, each once."""
    return tensor.as_strided((len(bytes_of(tensor)) // tensor.itemsize,), (1,))


class Mirror:
    """The host copies for one op on the CPU: it downloads the inputs, and uploads what the op wrote or returned."""

    def __init__(self, read: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        self._written = [tensor for tensor in written if tensor.device.type == NAME]
        self._hosts: dict[int, torch.Tensor] = {}
        needed = {id(tensor) for tensor in read + list(filter(_repeats, written))}
        sharing: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        for tensor in read + written:
            if tensor.device.type == NAME and not is_dense(tensor):
                self._hosts[id(tensor)] = tensor.cpu()
            elif tensor.device.type == NAME:
                sharing[tensor.untyped_storage().data_ptr() if tensor.numel() else -id(tensor)].append(tensor)
        for group in sharing.values():
            self._download(group, any(id(tensor) in needed for tensor in group))

    def _download(self, group: list[torch.Tensor], needed: bool) -> None:
        """Gives the tensors of one storage one block of host memory. A mere ``out=`` is never read."""
        base = group[0].untyped_storage().data_ptr()
        extents = [bytes_of(tensor) for tensor in group if tensor.numel()] or [range(base, base)]
        start = (min(each.start for each in extents) - base) // _WIDEST_ITEM * _WIDEST_ITEM
        size = max(each.stop for each in extents) - base - start
        # A few of the CPU's kernels ignore an output's strides, and write more than an expanded one has room for.
        written = [x for x in self._written if any(x is each for each in group) and _repeats(x)]
        room = max([size, *(x.data_ptr() - base - start + x.nbytes for x in written)])
        block = torch.empty(room, dtype=torch.uint8, device="cpu")
        if needed and size:
            source = group[0].new_empty(0, dtype=torch.uint8)
            block[:size].copy_(source.set_(group[0].untyped_storage(), start, (size,), (1,)))
        self._hosts.update((id(tensor), _view(block, start, tensor)) for tensor in group)

    def to_host(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.to_host(item) for item in value]
        if isinstance(value, torch.device) and value.type == NAME:
            return torch.device("cpu")
        return self._hosts.get(id(value), value)

    def write_back(self) -> None:
        for tensor in self._written:
            host = self._hosts[id(tensor)]
            if host.layout != torch.strided:
                replace_entries(tensor, host.to(tensor.device))
                continue
            if is_dense(host) and (host.shape != tensor.shape or host.stride() != tensor.stride()):
                tensor.set_(tensor.untyped_storage(), tensor.storage_offset(), host.shape, host.stride())
            if _repeats(tensor):
                tensor, host = _flat(tensor), _flat(host)
            tensor.copy_(host)

    def to_device(self, result: Any, device: torch.device) -> Any:
        """The op's result as it should leave the kernel: written arguments themselves, and uploads of the rest."""
        if isinstance(result, list | tuple):
            items = [self.to_device(item, device) for item in result]
            return items if isinstance(result, list) else tuple(items)
        if not isinstance(result, torch.Tensor):
            return result
        for tensor in self._written:
            if self._hosts[id(tensor)] is result:
                return tensor
        return result.to(device)
