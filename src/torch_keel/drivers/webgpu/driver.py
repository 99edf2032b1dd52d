"""One open GPU, as the runtime sees it. The addresses that it hands out are its own invention: see `messages`."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import itertools
from dataclasses import dataclass

from torch_keel.drivers.adapter import Adapter
from torch_keel.drivers.errors import DriverMemoryError
from torch_keel.drivers.interface import CarveOut, Tier
from torch_keel.drivers.webgpu.commands import Commands, Recorder
from torch_keel.drivers.webgpu.description import describe
from torch_keel.drivers.webgpu.messages import SHARED_BYTES, Report
from torch_keel.drivers.webgpu.process import Child

_GRAIN = 256
_reports: dict[str, tuple[Report, int]] = {}  # by an adapter's uuid, each with the number of its twins before it


def survey() -> list[Adapter]:
    """wgpu does not say how much memory a device has, so it is taken to have the machine's until it refuses some."""
    with contextlib.closing(Child()) as child:
        reports: list[Report] = child.ask("survey")
    adapters, memory = [], importlib.import_module("psutil").virtual_memory().total
    for position, report in enumerate(reports):
        twin = reports[:position].count(report)
        adapters.append(describe(position, report, twin, memory))
        _reports[adapters[-1].uuid] = report, twin
    return adapters


@dataclass(eq=False)
class Allocation:
    """A slab in the child, or a part of the shared memory."""

    size: int
    heap: int
    address: int
    mapped: int

    def __post_init__(self) -> None:
        self.buffer = self.address


class Driver:
    """See `drivers.interface.Driver`."""

    stamp_bits = 36  # wgpu does not say. Vulkan's least will do for any clock that is at least as wide

    def __init__(self, adapter: Adapter, cached_pipelines: bytes = b"") -> None:
        self.adapter, self._child = adapter, Child()
        self._numbers, self._serials = itertools.count(1), itertools.count(1)
        self._mapped, self._shared_end = ctypes.addressof(ctypes.c_char.from_buffer(self._child.shared)), _GRAIN
        self._taken, self._sizes = [0, 0], [adapter.memory] * 2  # of each heap
        try:
            limits = adapter.bindings, adapter.max_allocation // _GRAIN * _GRAIN
            self.tick_seconds = self._child.ask("open", *_reports[adapter.uuid], self._child.shared_name, *limits)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._child.close()

    def commands(self, stamps: int) -> Commands:
        return Commands(self._child, self._serials, self._share(8 * stamps))

    def reusable(self) -> Recorder:
        return Recorder()

    # Memory

    def _share(self, size: int) -> int:
        start, end = self._shared_end, self._shared_end + size + -size % _GRAIN
        if end > SHARED_BYTES:
            raise DriverMemoryError("the memory that is shared with WebGPU's process is full")
        self._shared_end = end
        return start

    def heap(self, tier: Tier) -> int:
        return int(tier != "device" and self.adapter.kind != "integrated")

    def headroom(self, heap: int) -> int:
        return self._sizes[heap] - self._taken[heap]

    def carved_out(self) -> CarveOut:
        return CarveOut(0, 0)

    def allocate(self, size: int, tier: Tier, peeked: bool = False) -> Allocation:
        heap = self.heap(tier)
        if tier in ("staging", "window"):
            start = self._share(size)
            return Allocation(size, heap, start, self._mapped + start)
        number = next(self._numbers)
        for on_host in (False, True) if self.adapter.kind == "integrated" else (tier == "host",):
            with contextlib.suppress(DriverMemoryError):
                self._child.ask("allocate", number, size, on_host)
                self._taken[heap] += size
                return Allocation(size, heap, number << 32, 0)
        self._sizes[heap] = self._taken[heap] + size // 2  # so that a few refusals find the true size
        raise DriverMemoryError(f"wgpu found no room for {size} bytes")

    def allocate_cached(self, size: int) -> None:
        return None

    def refresh(self, allocation: Allocation, start: int, size: int) -> None:
        """The shared memory is the host's own."""

    def release(self, allocation: Allocation) -> None:
        heap = allocation.heap
        self._child.tell("release", allocation.address >> 32)
        self._taken[heap] -= allocation.size
        if 4 * self._taken[heap] < self._sizes[heap]:  # another program may have held the rest, and freed it since
            self._sizes[heap] = self.adapter.memory

    # Pipelines

    def pipeline(self, code: bytes, uses_subgroups: bool) -> int:
        self._child.ask("compile", number := next(self._numbers), code)
        return number

    def destroy_pipeline(self, pipeline: int) -> None:
        self._child.tell("forget", pipeline)

    def cached_pipelines(self) -> bytes:
        return b""
