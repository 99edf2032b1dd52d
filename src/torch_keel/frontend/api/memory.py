"""Memory figures, in bytes."""

from torch_keel.frontend.api.selection import DeviceLike, index_of
from torch_keel.runtime import devices

_CUDA_NAMES = {
    "allocated_bytes.all.current": "allocated",
    "allocated_bytes.all.peak": "peak_allocated",
    "active_bytes.all.current": "allocated",
    "active_bytes.all.peak": "peak_allocated",
    "reserved_bytes.all.current": "reserved",
    "reserved_bytes.all.peak": "peak_reserved",
    "allocation.all.current": "storages",
    "segment.all.current": "slabs",
}
_SUMMARY = {
    "allocated": "In tensors",
    "peak_allocated": "  at the peak",
    "reserved": "Reserved on the GPU",
    "peak_reserved": "  at the peak",
    "budget": "Budget on the GPU",
    "spilled": "Spilled to host memory",
    "host_reserved": "Reserved in host memory",
}


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    """Keel's counters, and the same values under CUDA's names where CUDA has one."""
    stats = devices.get(index_of(device)).memory_stats()
    return {**stats, **{cudas: stats[ours] for cudas, ours in _CUDA_NAMES.items()}}


def memory_allocated(device: DeviceLike = None) -> int:
    return devices.get(index_of(device)).allocated()


def max_memory_allocated(device: DeviceLike = None) -> int:
    return memory_stats(device)["peak_allocated"]


def memory_reserved(device: DeviceLike = None) -> int:
    return memory_stats(device)["reserved"]


def max_memory_reserved(device: DeviceLike = None) -> int:
    return memory_stats(device)["peak_reserved"]


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The free and the total bytes of the GPU memory that Keel may use."""
    stats = memory_stats(device)
    return max(0, stats["budget"] - stats["reserved"]), stats["budget"]


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    index = index_of(device)
    stats = memory_stats(index)
    lines = [f"keel:{index}, {devices.get(index).adapter.name}"]
    lines += [f"{label:<24}{stats[key] / 2**20:>12,.1f} MiB" for key, label in _SUMMARY.items()]
    if not abbreviated:
        lines += [f"{key.capitalize():<24}{stats[key]:>12,}" for key in ("storages", "slabs", "spills")]
    return "\n".join(lines)


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    devices.get(index_of(device)).reset_peaks()


def empty_cache() -> None:
    """Returns unused memory to the driver, on every open device."""
    for device in devices.opened():
        device.empty_cache()
