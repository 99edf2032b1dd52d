"""What a Vulkan driver says of a device, as plain data, so that tests can stand in for hardware."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple


class Heap(NamedTuple):
    """A pool of memory. The GPU's own is local."""

    size: int
    is_local: bool


class MemoryType(NamedTuple):
    """One way to use a heap, with Vulkan's flags for it."""

    heap: int
    flags: int


class SubgroupSizes(NamedTuple):
    """The last two are zero where the driver does not say."""

    usual: int
    least: int
    most: int


@dataclass(frozen=True)
class Report:
    """Nothing here has been judged: `description` decides what Keel will use."""

    name: str
    kind: str
    api_version: tuple[int, ...]
    vendor: int = 0  # PCI numbers
    device: int = 0
    driver: int = 0  # a VkDriverId
    driver_name: str = "unknown"
    driver_info: str = ""
    uuid: str = ""
    build: bytes = b""  # changes with the driver's compiler
    features: frozenset[str] = frozenset()  # by the names in `features`, and the modes of floats
    denormal_modes: str = "all alike"  # which widths may treat denormals in their own way: "all apart" or "32 apart"
    stamp_bits: int | None = None  # of the compute queue's timestamps; None if there is no such queue
    tick_seconds: float = 1e-9
    subgroups: SubgroupSizes = SubgroupSizes(1, 0, 0)
    max_subgroups: int = 0  # in a workgroup, when their size is pinned
    cores: int = 0
    simd_registers: int = 0  # AMD's count of vector registers in one SIMD unit
    shared_memory: int = 16384
    max_invocations: int = 128
    max_groups: int = 65535
    max_allocation: int = 2**30
    max_buffer: int | None = None
    max_allocations: int = 4096
    push_bytes: int = 128
    heaps: tuple[Heap, ...] = ()
    memory_types: tuple[MemoryType, ...] = ()

    @property
    def release(self) -> tuple[int, ...]:
        """The driver's version as its maker writes it, such as (26, 1, 6). Each packs the numeric one differently."""
        found = re.search(r"\d+(\.\d+)+", self.driver_info)
        return tuple(map(int, found[0].split("."))) if found else ()
