"""Which device names mean Keel."""

from typing import Any

import torch

from torch_keel.frontend import NAME
from torch_keel.runtime import devices

TYPES = {NAME}  # emulate_cuda() adds "cuda"


def means_keel(device: Any) -> bool:
    return device is not None and torch.device(device).type in TYPES


def resolve(value: Any) -> Any:
    """A ``torch.device`` that means Keel, as ``keel:N``. Any other value is returned as it is."""
    if isinstance(value, torch.device) and value.type in TYPES:
        return torch.device(NAME, devices.current() if value.index is None else value.index)
    return value


def resolve_type(value: Any) -> Any:
    """For calls that take a kind of device: ``"keel"`` if the value means Keel, and otherwise the value."""
    return NAME if str(value).partition(":")[0] in TYPES else value


def resolve_all(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: resolve(value) for key, value in kwargs.items()}
