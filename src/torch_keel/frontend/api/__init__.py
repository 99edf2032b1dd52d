"""The calls of ``torch.keel``: those of ``torch.cuda``, and a few of Keel's own."""

from torch_keel.frontend.api import amp
from torch_keel.frontend.api.amp import get_amp_supported_dtype, is_bf16_supported
from torch_keel.frontend.api.configuration import configure, get_settings
from torch_keel.frontend.api.graphed import make_graphed_callables
from torch_keel.frontend.api.graphs import Graph, graph, graph_pool_handle, is_current_stream_capturing
from torch_keel.frontend.api.kernels import elementwise, kernel
from torch_keel.frontend.api.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_peak_memory_stats,
)
from torch_keel.frontend.api.profiler import profile
from torch_keel.frontend.api.seeds import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_keel.frontend.api.selection import (
    current_device,
    device,
    device_count,
    device_of,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)
from torch_keel.frontend.api.streams import Event, Stream, current_stream, default_stream, set_stream, stream
from torch_keel.frontend.fallback import fallbacks
from torch_keel.runtime.errors import DeviceLostError, DeviceUnavailableError

__all__ = [
    "DeviceLostError",
    "DeviceUnavailableError",
    "Event",
    "Graph",
    "Stream",
    "amp",
    "configure",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "elementwise",
    "empty_cache",
    "fallbacks",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "get_settings",
    "graph",
    "graph_pool_handle",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "kernel",
    "make_graphed_callables",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "profile",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]
