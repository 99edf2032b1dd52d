"""``UntypedStorage`` uses a C++ allocator and a real address, and a Keel storage has neither.

Unpatched, making one segfaults (``deepcopy`` and ``torch.load`` do that) and unpickling one returns garbage.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from torch_keel.bridge import tensors
from torch_keel.frontend import NAME, names
from torch_keel.frontend.api.selection import index_of
from torch_keel.frontend.wrapping import around
from torch_keel.ops.creating import storages


def _construct(cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
    device: Any = kwargs.get("device")
    if not names.means_keel(device):
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)  # type: ignore[arg-type]
    index = index_of(torch.device(device))
    content = args[0] if args else kwargs.get("size", kwargs.get("sequence", 0))
    if hasattr(content, "__len__"):
        return tensors.new_storage(len(content), index).copy_(UntypedStorage(content))
    return tensors.new_storage(_checked_size(content), index)


def _checked_size(nbytes: int) -> int:
    if nbytes < 0:
        raise RuntimeError(f"UntypedStorage: the size must not be negative, but is {nbytes}.")
    return int(nbytes)


def _new(storage: UntypedStorage) -> UntypedStorage:
    return tensors.new_storage(0, storage.device.index)


def _resize(storage: Any, nbytes: int) -> UntypedStorage:
    storages.resize_storage(storage, _checked_size(nbytes))
    return storage


def _to(storage: UntypedStorage, *, device: Any, non_blocking: bool = False) -> Any:
    return torch._utils._to(storage, names.resolve(torch.device(device)))  # non_blocking would ask for pinned memory


def _through_host(method: str) -> Callable[..., UntypedStorage]:
    def change(storage: UntypedStorage, *args: Any) -> UntypedStorage:
        host = storage.cpu()
        getattr(host, method)(*args)
        return storage.copy_(host)

    return change


def _on_keel(method: str, replacement: Callable[..., Any]) -> None:
    @around(UntypedStorage, method)
    def _(original: Callable[..., Any], storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        return (replacement if storage.device.type == NAME else original)(storage, *args, **kwargs)


def install() -> None:
    UntypedStorage.__new__ = staticmethod(_construct)  # type: ignore[assignment, method-assign]
    _on_keel("new", _new)
    _on_keel("resize_", _resize)
    _on_keel("to", _to)
    _on_keel("_set_from_file", _through_host("_set_from_file"))
    _on_keel("_byteswap", _through_host("_byteswap"))
