"""``multiprocessing`` sends a storage as shared host memory, which a Keel storage is not. Ours travel as copies.

``share_memory_()`` would do nothing and say nothing, and processes that meant to train one model would each train their
own. So it raises.
"""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import UntypedStorage
from torch.multiprocessing import reductions

from torch_keel.frontend import NAME, names
from torch_keel.frontend.wrapping import around


def _rebuild(data: Any, device: torch.device) -> UntypedStorage:
    return torch.from_numpy(data).to(device).untyped_storage()


def _reduce(storage: UntypedStorage) -> Any:
    if storage.device.type != NAME:
        return reductions.reduce_storage(storage)
    # As an array, in the message itself: shared memory would be gone before a new process could open it.
    return _rebuild, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.cpu()).numpy(), storage.device)


def _new_shared(original: Callable[..., Any], size: int, *, device: Any = "cpu") -> Any:
    """A ``DataLoader`` worker makes its batches with this."""
    return UntypedStorage(size, device=device) if names.means_keel(device) else original(size, device=device)


def _share_memory(original: Callable[..., Any], storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    if storage.device.type == NAME:
        raise RuntimeError("share_memory_: processes cannot share Keel's memory. Use DistributedDataParallel.")
    return original(storage, *args, **kwargs)


def install() -> None:
    ForkingPickler.register(UntypedStorage, _reduce)
    around(UntypedStorage, "_new_shared")(_new_shared)
    around(UntypedStorage, "share_memory_")(_share_memory)
