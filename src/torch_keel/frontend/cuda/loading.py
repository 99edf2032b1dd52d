"""What was saved on ``"cuda"``, or is mapped there, is loaded on Keel."""

from collections.abc import Callable
from typing import Any

import torch

from torch_keel.frontend import NAME, names
from torch_keel.frontend.api.selection import existing_index
from torch_keel.frontend.wrapping import around


def _restore(storage: Any, location: str) -> Any:
    return storage.to(device=torch.device(NAME, existing_index(location))) if location.startswith("cuda") else None


def _by_location(original: Callable[..., Any], map_location: Any) -> Any:
    """What the program saved from ``"cuda:0"`` is marked ``"keel:0"``, and a mapping has to find it."""
    if isinstance(map_location, dict):
        map_location = {str(old).replace("cuda", NAME): new for old, new in map_location.items()} | map_location
    return original(map_location)


def _for_torchscript(original: Callable[..., Any], map_location: Any = None) -> Any:
    return original(names.resolve(torch.device(map_location) if isinstance(map_location, str) else map_location))


def install() -> None:
    torch.serialization.register_package(19, lambda storage: None, _restore)  # just ahead of CUDA's own, at 20
    around(torch.serialization, "_get_restore_location")(_by_location)
    if hasattr(torch.jit, "load"):  # PyTorch 2.16 has none
        around(torch.jit._serialization, "validate_map_location")(_for_torchscript)
