"""A copy-on-write clone needs a C++ allocator. A plain clone means the same."""

import torch

from torch_keel.frontend import dispatcher


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def install() -> None:
    dispatcher.implement({"_lazy_clone": _clone}, "PrivateUse1")
