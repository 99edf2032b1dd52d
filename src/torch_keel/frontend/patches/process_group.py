"""``init_process_group`` knows no back end for an added device, and NCCL cannot read Keel's memory.

Gloo serves Keel, by way of host copies (see `collectives`), so a group that has it for one must have it for the CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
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
        nccl_can_run = dist.is_nccl_available() and torch.cuda.device_count() > 0
        if backends.get(NAME) == "nccl" or ("nccl" in backends.values() and not nccl_can_run):
            raise RuntimeError("init_process_group: NCCL needs CUDA. For Keel, use init_process_group('gloo').")
        if backend := backends.get(NAME) or backends.get("cpu"):
            backends.setdefault("cpu", backend)
            backends.setdefault(NAME, backend)
