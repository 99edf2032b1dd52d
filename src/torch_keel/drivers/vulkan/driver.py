"""One open GPU: its memory, its pipelines and its queue."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

from torch_keel.drivers.adapter import Adapter
from torch_keel.drivers.errors import DriverError, DriverMemoryError, NoDriverError
from torch_keel.drivers.interface import CarveOut, Tier
from torch_keel.drivers.vulkan import api
from torch_keel.drivers.vulkan import instance as instances
from torch_keel.drivers.vulkan.api import ffi
from torch_keel.drivers.vulkan.commands import Commands, Recorder, Secondary
from torch_keel.drivers.vulkan.features import OPTIONAL, REQUIRED, FeatureChain
from torch_keel.drivers.vulkan.heaps import MAPPED, VISIBLE, Heaps

_USAGE = 0x1 | 0x2 | 0x20 | 0x20000  # copy from, copy to, storage, device address
_WHOLE_SIZE = 2**64 - 1
_ATOM = 256  # the most that a driver may ask ranges of memory that is not coherent to be a multiple of
_FULL_SUBGROUPS = 0x2


@dataclass(eq=False)
class Allocation:
    """A buffer, and the memory that it alone is bound to."""

    size: int
    heap: int
    address: int  # for kernels
    mapped: int  # for the host, or 0
    buffer: ctypes.c_uint64
    memory: Any


@functools.cache
def _keep_drivers_loaded() -> instances.Instance:
    """The loader unloads a driver with its last instance, and NVIDIA's can be loaded only so many times."""
    return instances.Instance()


class Driver:
    """See `drivers.interface.Driver`."""

    def __init__(self, adapter: Adapter, cached_pipelines: bytes = b"") -> None:
        self.adapter = adapter
        self._allocations: set[Allocation] = set()
        self._commands: list[Recorder] = []
        self._pipelines: set[int] = set()
        self.handle: Any = None
        self._layout = self._cache = ffi.NULL
        _keep_drivers_loaded()
        # Its own instance, since some drivers give no new device from an instance that lost one.
        self._instance = instances.Instance()
        try:
            self._open(cached_pipelines)
        except BaseException:
            self.close()
            raise

    def _open(self, cached_pipelines: bytes) -> None:
        adapter = self.adapter
        listed = list(enumerate(self._instance.physical_devices()))
        listed.sort(key=lambda pair: pair[0] != adapter.position)
        reports = ((physical, instances.read_report(physical)) for _, physical in listed)
        found = next(((physical, report) for physical, report in reports if report.uuid == adapter.uuid), None)
        if found is None:
            raise NoDriverError(f"{adapter.name} is no longer listed by the Vulkan loader")
        self._physical, self._report = physical, report = found
        self.tick_seconds = report.tick_seconds

        wanted = [*REQUIRED.values(), *(needs for name, needs in OPTIONAL.items() if name in adapter.features)]
        features = FeatureChain([flags for _, flags in wanted])
        for _, flags in wanted:
            features.enable(flags)
        needed = list({name: None for name, _ in wanted if name})
        needed += {"VK_KHR_portability_subset"} & instances.extensions(physical)
        names, priority = api.Names(needed), ffi.new("float*", 1.0)
        self.family, self.stamp_bits = instances.queue_family(physical) or (0, 0)
        queue = api.new("DeviceQueueCreateInfo", queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=priority)
        info = api.new(
            "DeviceCreateInfo",
            pNext=features.head,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(needed),
            ppEnabledExtensionNames=names.pointer,
        )
        self.handle = api.create("Device", physical, info)
        made = ffi.new("VkQueue*")
        api.call("vkGetDeviceQueue", self.handle, self.family, 0, made)
        self.queue = made[0]
        self._heaps = Heaps(report, self._allowed_types())

        push = ffi.new("VkPushConstantRange*", {"stageFlags": 0x20, "size": adapter.push_bytes})
        layout = api.new("PipelineLayoutCreateInfo", pushConstantRangeCount=1, pPushConstantRanges=push)
        self._layout = api.create("PipelineLayout", self.handle, layout)
        data = ffi.from_buffer(cached_pipelines)
        cache = api.new("PipelineCacheCreateInfo", initialDataSize=len(cached_pipelines), pInitialData=data)
        self._cache = api.create("PipelineCache", self.handle, cache)

    def close(self) -> None:
        if self.handle is not None:
            api.library().vkDeviceWaitIdle(self.handle)  # a failure means a loss, which ends all work as well
            for commands in self._commands:
                commands.close()
            for allocation in list(self._allocations):
                self.release(allocation)
            for pipeline in list(self._pipelines):
                self.destroy_pipeline(ctypes.c_uint64(pipeline))
            api.call("vkDestroyPipelineCache", self.handle, self._cache, ffi.NULL)
            api.call("vkDestroyPipelineLayout", self.handle, self._layout, ffi.NULL)
            api.call("vkDestroyDevice", self.handle, ffi.NULL)
            self.handle = None
        self._instance.close()

    def commands(self, stamps: int) -> Commands:
        made = Commands(self.handle, self.queue, self.family, self._layout, stamps if self.stamp_bits else 0)
        self._commands.append(made)
        return made

    def reusable(self) -> Secondary:
        made = Secondary(self.handle, self.family, self._layout)
        self._commands.append(made)
        return made

    # Memory

    def _new_buffer(self, size: int) -> tuple[Any, Any]:
        """A buffer, and what it needs of its memory."""
        buffer = api.create("Buffer", self.handle, api.new("BufferCreateInfo", size=size, usage=_USAGE))
        needs = ffi.new("VkMemoryRequirements*")
        api.call("vkGetBufferMemoryRequirements", self.handle, buffer, needs)
        return buffer, needs

    def _allowed_types(self) -> int:
        """As bits. They are the same for every buffer of one usage."""
        buffer, needs = self._new_buffer(_ATOM)
        api.call("vkDestroyBuffer", self.handle, buffer, ffi.NULL)
        return int(needs.memoryTypeBits)

    def heap(self, tier: Tier) -> int:
        return self._heaps.heap(tier)

    def _taken(self) -> list[int]:
        heaps = range(len(self._report.heaps))
        return [sum(each.size for each in self._allocations if each.heap == heap) for heap in heaps]

    def _rooms(self) -> list[int]:
        """The headroom of each of Vulkan's heaps."""
        heaps = zip((heap.size for heap in self._report.heaps), self._taken())
        if "memory_budget" not in self.adapter.features:
            return [size - size // 8 - ours for size, ours in heaps]  # the desktop and the driver need some too
        head, budget = api.new("PhysicalDeviceMemoryProperties2"), api.new("PhysicalDeviceMemoryBudgetPropertiesEXT")
        api.call("vkGetPhysicalDeviceMemoryProperties2", self._physical, api.chain(head, budget))
        return [
            min(budget.heapBudget[i] - budget.heapUsage[i], size - ours) - min(size // 32, 2**28)
            for i, (size, ours) in enumerate(heaps)
        ]

    def headroom(self, heap: int) -> int:
        rooms = self._rooms()
        return sum(max(0, rooms[part]) for part in self._heaps.parts(heap))

    def carved_out(self) -> CarveOut:
        return self._heaps.carved_out(self._taken(), self._rooms())

    def allocate(self, size: int, tier: Tier, peeked: bool = False) -> Allocation:
        kinds = self._heaps.types(tier, peeked)
        if len(kinds) > 1:  # the system would page a heap that is overfilled, rather than refuse
            rooms = self._rooms()
            kinds = [kind for kind in kinds if rooms[self._report.memory_types[kind].heap] >= size]
        refusal = DriverMemoryError(f"no heap has {size} bytes to spare")
        for kind in kinds:
            try:
                return self._allocate(size, kind, MAPPED)
            except DriverMemoryError as error:
                refusal = error.with_traceback(None)
        raise refusal

    def allocate_cached(self, size: int) -> Allocation | None:
        kind = self._heaps.cached_type()
        return None if kind is None else self._allocate(size, kind, VISIBLE)

    def refresh(self, allocation: Allocation, start: int, size: int) -> None:
        part = api.new("MappedMemoryRange", memory=allocation.memory, offset=start, size=size + -size % _ATOM)
        api.call("vkInvalidateMappedMemoryRanges", self.handle, 1, part)

    def _allocate(self, size: int, kind: int, mapped_if: int) -> Allocation:
        heap, flags = self._report.memory_types[kind]
        if len(self._allocations) >= self.adapter.max_allocations:
            raise DriverMemoryError("the driver allows no more allocations")
        (buffer, needs), memory = self._new_buffer(size), ffi.new("VkDeviceMemory*")
        try:
            addressable = api.new("MemoryAllocateFlagsInfo", flags=2)
            info = api.new("MemoryAllocateInfo", pNext=addressable, allocationSize=needs.size, memoryTypeIndex=kind)
            api.call("vkAllocateMemory", self.handle, info, ffi.NULL, memory)
            api.call("vkBindBufferMemory", self.handle, buffer, memory[0], 0)
            mapped = ffi.new("void**")
            if flags & mapped_if == mapped_if:
                api.call("vkMapMemory", self.handle, memory[0], 0, _WHOLE_SIZE, 0, mapped)
        except DriverError:
            api.call("vkDestroyBuffer", self.handle, buffer, ffi.NULL)
            api.call("vkFreeMemory", self.handle, memory[0], ffi.NULL)
            raise
        address = api.library().vkGetBufferDeviceAddress(self.handle, api.new("BufferDeviceAddressInfo", buffer=buffer))
        made = Allocation(size, heap, address, api.number(mapped[0]), ctypes.c_uint64(api.number(buffer)), memory[0])
        self._allocations.add(made)
        return made

    def release(self, allocation: Allocation) -> None:
        self._allocations.remove(allocation)
        api.call("vkDestroyBuffer", self.handle, ffi.cast("VkBuffer", allocation.buffer.value), ffi.NULL)
        api.call("vkFreeMemory", self.handle, allocation.memory, ffi.NULL)

    # Pipelines

    def pipeline(self, code: bytes, uses_subgroups: bool, statistics: bool = False) -> ctypes.c_uint64:
        words = ffi.from_buffer("uint32_t[]", code)
        source = api.new("ShaderModuleCreateInfo", codeSize=len(code), pCode=words)
        module = api.create("ShaderModule", self.handle, source)
        entry = ffi.new("char[]", b"main")
        stage = api.new("PipelineShaderStageCreateInfo", stage=0x20, module=module, pName=entry)
        size = api.new("PipelineShaderStageRequiredSubgroupSizeCreateInfo")
        stage.flags = _FULL_SUBGROUPS * uses_subgroups
        if uses_subgroups and "pinned_subgroups" in self.adapter.features:
            size.requiredSubgroupSize, stage.pNext = self.adapter.subgroup_size, size
        info = api.new("ComputePipelineCreateInfo", flags=0x40 * statistics, stage=stage[0], layout=self._layout)
        made = ffi.new("VkPipeline*")
        try:
            api.call("vkCreateComputePipelines", self.handle, self._cache, 1, info, ffi.NULL, made)
        finally:
            api.call("vkDestroyShaderModule", self.handle, module, ffi.NULL)
        self._pipelines.add(api.number(made[0]))
        return ctypes.c_uint64(api.number(made[0]))

    def destroy_pipeline(self, pipeline: ctypes.c_uint64) -> None:
        self._pipelines.remove(pipeline.value)
        api.call("vkDestroyPipeline", self.handle, ffi.cast("VkPipeline", pipeline.value), ffi.NULL)

    def statistics(self, pipeline: ctypes.c_uint64) -> dict[str, int]:
        """The compiler's counts (registers, spills) for a pipeline that was built with `statistics`."""
        name = "vkGetPipelineExecutableStatisticsKHR"
        query, count = self._instance.function(name), ffi.new("uint32_t*")
        info = api.new("PipelineExecutableInfoKHR", pipeline=ffi.cast("VkPipeline", pipeline.value))
        api.check(name, query(self.handle, info, count, ffi.NULL))
        found = api.new_array("PipelineExecutableStatisticKHR", count[0])
        api.check(name, query(self.handle, info, count, found))
        return {api.text(each.name): each.value.u64 for each in found if each.format in (1, 2)}

    def cached_pipelines(self) -> bytes:
        size = ffi.new("size_t*")
        api.call("vkGetPipelineCacheData", self.handle, self._cache, size, ffi.NULL)
        data = ffi.new("char[]", size[0])
        api.call("vkGetPipelineCacheData", self.handle, self._cache, size, data)
        return bytes(ffi.buffer(data, size[0]))
