"""NCCL becomes gloo, and a mesh of ``"cuda"`` devices one of Keel's."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_keel.frontend import names
from torch_keel.frontend.wrapping import around


def _gloo(value: Any) -> Any:
    """Replaces an argument that names NCCL, unless it is an address such as ``tcp://nccl-host``."""
    return "gloo" if isinstance(value, str) and "nccl" in value.lower() and "://" not in value else value


def _group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kwargs = {key: _gloo(value) if key == "backend" else value for key, value in names.resolve_all(kwargs).items()}
    return original(*map(_gloo, args), **kwargs)


def _mesh(original: Callable[..., None], self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    original(self, names.resolve_type(device_type), *args, **kwargs)


def install() -> None:
    if dist.is_available():
        for name in ("init_process_group", "new_group"):
            around(dist.distributed_c10d, name, also_in=[dist])(_group)
        around(dist.DeviceMesh, "__init__")(_mesh)
