"""``torch.cuda.*``, answered by ``torch.keel``."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from torch_keel.bridge import generators
from torch_keel.frontend import NAME, api, names
from torch_keel.frontend.api.selection import DeviceLike, exchange_device, index_of
from torch_keel.frontend.wrapping import around, replace
from torch_keel.runtime import devices

# Scripts compare this with 8.0 to learn whether they may use bfloat16, TF32 and fused attention.
CAPABILITY = (8, 0)
MODULES = (torch.cuda, torch.cuda.graphs, torch.cuda.memory, torch.cuda.random, torch.cuda.streams)

# Training loops log these. Keel never retries an allocation, and keeps no count of the ones that failed.
_UNCOUNTED = {"num_alloc_retries": 0, "num_ooms": 0}
# These do nothing. They tune CUDA's allocator, or leave marks for NVIDIA's tools, and neither is running.
_IDLE = {
    torch.cuda: (
        "_lazy_init ipc_collect set_sync_debug_mode caching_allocator_enable reset_accumulated_memory_stats "
        "reset_accumulated_host_memory_stats reset_peak_host_memory_stats"
    ),
    torch.cuda.memory: "_set_allocator_settings",
    torch.cuda.nvtx: "range_push range_pop range_start range_end mark",
    torch.cuda.profiler: "start stop",
}


class Properties(SimpleNamespace):
    """Keel's properties of a device, and those that scripts read from CUDA's."""


def get_device_properties(device: DeviceLike = None) -> Properties:
    ours, (major, minor) = api.get_device_properties(device), CAPABILITY
    return Properties(
        **vars(ours), major=major, minor=minor, multi_processor_count=1, is_integrated=ours.kind == "integrated"
    )


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    return api.memory_stats(device) | _UNCOUNTED


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    api.configure(memory_limit=int(fraction * api.get_device_properties(device).total_memory))


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    return min(1.0, api.mem_get_info(device)[1] / api.get_device_properties(device).total_memory)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _DefaultGenerators:
    """``torch.cuda.default_generators``. It is not a tuple, since counting the devices would load the driver."""

    def __len__(self) -> int:
        return api.device_count()

    def __getitem__(self, index: int) -> torch.Generator:
        return generators.default_generator(range(len(self))[index])


def _replacements() -> dict[str, Any]:
    return {
        **{name: getattr(api, name) for name in api.__all__ if name not in ("amp", "is_available", "is_initialized")},
        "get_device_properties": get_device_properties,
        "get_device_capability": lambda device=None: CAPABILITY,
        "is_tf32_supported": lambda: True,
        "can_device_access_peer": lambda device, peer_device: False,
        "set_per_process_memory_fraction": set_per_process_memory_fraction,
        "get_per_process_memory_fraction": get_per_process_memory_fraction,
        "memory_stats": memory_stats,
        "device_memory_used": api.memory_reserved,
        "get_sync_debug_mode": lambda: 0,
        "get_allocator_backend": lambda: NAME,
        "cudart": lambda: SimpleNamespace(cudaProfilerStart=lambda: 0, cudaProfilerStop=lambda: 0),
        "_get_device_index": lambda device, optional=False, allow_cpu=False: index_of(device),
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "default_generators": _DefaultGenerators(),
        "memory_cached": api.memory_reserved,
        "max_memory_cached": api.max_memory_reserved,
        "reset_max_memory_allocated": api.reset_peak_memory_stats,
        "reset_max_memory_cached": api.reset_peak_memory_stats,
        "_is_in_bad_fork": devices.in_bad_fork,
    }


def put(name: str, replacement: Any) -> None:
    """Replaces a name in ``torch.cuda`` and its modules, if this PyTorch has it."""
    owners = [module for module in MODULES if hasattr(module, name)]
    if owners and inspect.isfunction(replacement):
        replacement = replace(owners[0], name, replacement)
    for module in owners:
        setattr(module, name, replacement)


def install() -> None:
    for name, replacement in _replacements().items():
        put(name, replacement)
    api.Stream.cuda_stream = api.Event.cuda_event = 0  # type: ignore[attr-defined]  # CUDA's null handle
    for module, idle in _IDLE.items():
        for name in filter(vars(module).__contains__, idle.split()):
            replace(module, name, _nothing, also_in=MODULES)
    replace(torch.autograd.profiler.emit_nvtx, "__enter__", lambda self: self)
    replace(torch.autograd.profiler.emit_nvtx, "__exit__", _nothing)

    @around(torch.accelerator, "_get_device_index", also_in=[torch.accelerator.memory])
    def _(original: Callable[..., int], device: Any, optional: bool = False) -> int:
        return original(
            names.resolve(torch.device(device)) if isinstance(device, str | torch.device) else device, optional
        )
