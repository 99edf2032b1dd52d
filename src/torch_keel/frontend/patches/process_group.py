"""``init_process_group`` knows no back end for an added device, and NCCL cannot read Keel's memory.

Gloo serves Keel, by way of host copies (see `collectives`), so a group that has it for one must have it for the CPU.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_keel.frontend import NAME
from torch_keel.frontend.wrapping import around


def install() -> None:
    if not dist.is_available():
        return
    dist.Backend.default_device_backend_map[NAME] = "gloo"

    @around(dist.BackendConfig, "__init__")
    def _(original: Callable[..., None], config: dist.BackendConfig, *args: Any, **kwargs: Any) -> None:
        original(config, *args, **kwargs)
        backends = config.device_backend_map
        if "nccl" in backends.values():
            raise RuntimeError("init_process_group: NCCL needs CUDA. With Keel, use init_process_group('gloo').")
        if backend := backends.get(NAME) or backends.get("cpu"):
            backends.setdefault("cpu", backend)
            backends.setdefault(NAME, backend)
