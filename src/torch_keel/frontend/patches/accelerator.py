"""``torch.accelerator`` asks the C++ guard and allocator, which for a Python device do nothing or raise.

Its functions look their C++ halves up in ``torch._C`` at every call, so replacing those reaches code that has already
imported them by name.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_keel.frontend import api
from torch_keel.frontend.api.selection import exchange_device
from torch_keel.frontend.wrapping import replace


def _capability(index: int) -> dict[str, Any]:
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 complex64".split()
    if "float64" in api.get_device_properties(index).features:
        names += ["float64", "complex128"]
    return {"supported_dtypes": {getattr(torch, name) for name in names}}


def install() -> None:
    replacements: dict[str, Callable[..., Any]] = {
        "getDeviceIndex": api.current_device,
        "setDeviceIndex": api.set_device,
        "exchangeDevice": exchange_device,
        "maybeExchangeDevice": exchange_device,
        "getDeviceCapability": _capability,
        "getStream": api.current_stream,
        "setStream": api.set_stream,
        "synchronizeDevice": api.synchronize,
        "isAllocatorInitialized": api.is_initialized,
        "emptyCache": api.empty_cache,
        "emptyHostCache": lambda: None,  # Keel caches no pinned memory
        "getDeviceStats": api.memory_stats,
        "getMemoryInfo": api.mem_get_info,
        "resetPeakStats": api.reset_peak_memory_stats,
        "resetAccumulatedStats": lambda index: None,  # none of CUDA's running totals is kept
    }
    for name, replacement in replacements.items():
        if hasattr(torch._C, f"_accelerator_{name}"):  # older releases lack some
            replace(torch._C, f"_accelerator_{name}", replacement)
