"""``torch.cuda.*``, answered by ``torch.keel``."""

import contextlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from torch_keel.frontend import api, names
from torch_keel.frontend.api.selection import DeviceLike
from torch_keel.frontend.wrapping import around
from torch_keel.ops import generators

# Scripts compare this with 8.0 to learn whether they may use bfloat16, TF32 and fused attention.
CAPABILITY = (8, 0)


def asked_by_pytorch() -> bool:
    """Whether the caller's caller is PyTorch itself, which would take a yes as leave to call into CUDA's libraries."""
    module = sys._getframe(2).f_globals.get("__name__", "")
    # Dynamo asks on behalf of the code that it traces.
    return module.partition(".")[0] == "torch" and not module.startswith("torch._dynamo.variables")


def is_available() -> bool:
    return not asked_by_pytorch() and api.is_available()


def is_initialized() -> bool:
    return not asked_by_pytorch() and api.is_initialized()


def get_device_properties(device: DeviceLike = None) -> SimpleNamespace:
    major, minor = CAPABILITY
    return SimpleNamespace(**vars(api.get_device_properties(device)), major=major, minor=minor, multi_processor_count=1)


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    api.configure(memory_limit=int(fraction * api.get_device_properties(device).total_memory))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _DefaultGenerators:
    def __len__(self) -> int:
        return api.device_count()

    def __getitem__(self, index: int) -> torch.Generator:
        return generators.default_generator(range(len(self))[index])


def _replacements() -> dict[str, Any]:
    return {
        **{name: getattr(api, name) for name in api.__all__ if name != "amp"},
        "is_available": is_available,
        "is_initialized": is_initialized,
        "get_device_properties": get_device_properties,
        "get_device_capability": lambda device=None: CAPABILITY,
        "is_current_stream_capturing": lambda: False,
        "is_tf32_supported": lambda: True,
        "can_device_access_peer": lambda device, peer_device: False,
        "set_per_process_memory_fraction": set_per_process_memory_fraction,
        "default_generators": _DefaultGenerators(),
        "memory_cached": api.memory_reserved,
        "max_memory_cached": api.max_memory_reserved,
        "reset_max_memory_allocated": api.reset_peak_memory_stats,
        "reset_max_memory_cached": api.reset_peak_memory_stats,
        "_is_in_bad_fork": api._is_in_bad_fork,
        **dict.fromkeys(("_lazy_init", "ipc_collect", "reset_accumulated_memory_stats"), _nothing),
    }


def _use_gloo_for_nccl() -> None:
    dist = torch.distributed

    def translate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def gloo(value: Any) -> Any:
            return "gloo" if isinstance(value, str) and "nccl" in value.lower() and "://" not in value else value

        kwargs = {key: gloo(value) if key == "backend" else value for key, value in names.resolve_all(kwargs).items()}
        return original(*map(gloo, args), **kwargs)

    for name in ("init_process_group", "new_group"):
        setattr(dist, name, around(dist.distributed_c10d, name)(translate))
    dist.is_nccl_available = lambda: not asked_by_pytorch() and dist.is_gloo_available()


def install() -> None:
    for name, replacement in _replacements().items():
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.streams):
            if hasattr(module, name):
                setattr(module, name, replacement)
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(torch.cuda.nvtx, name, _nothing)
    torch.cuda.nvtx.range = contextlib.contextmanager(lambda *args, **kwargs: (yield))

    @around(torch.accelerator, "_get_device_index")
    def index(original: Callable[..., int], device: Any, optional: bool = False) -> int:
        return original(
            names.resolve(torch.device(device)) if isinstance(device, str | torch.device) else device, optional
        )

    torch.accelerator.memory._get_device_index = index
    if torch.distributed.is_available():
        _use_gloo_for_nccl()
