"""``pin_memory()`` needs a C++ allocator, and raises without one.

Keel stages every transfer through its own mapped memory, so pinning could gain nothing: it is a copy with a label.
"""

import torch

from torch_keel.frontend import dispatcher
from torch_keel.frontend.patches import pinned_factories


def _pin_memory(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    copy = tensor.clone()
    copy.untyped_storage()._keel_pinned = True  # type: ignore[attr-defined]
    return copy


def _is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    return hasattr(tensor.untyped_storage(), "_keel_pinned") or pinned_factories.made(tensor)


def install() -> None:
    dispatcher.implement({"_pin_memory": _pin_memory, "is_pinned": _is_pinned}, "CPU")
