"""One open GPU: its memory, its pipelines and its queue."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

from torch_keel.drivers.adapter import Adapter
from torch_keel.drivers.errors import DriverError, DriverMemoryError, NoDriverError
from torch_keel.drivers.interface import Tier
from torch_keel.drivers.vulkan import api
from torch_keel.drivers.vulkan import instance as instances
from torch_keel.drivers.vulkan.api import ffi
from torch_keel.drivers.vulkan.commands import Commands, Recorder, Secondary

_LOCAL, _MAPPED, _CACHED = 0x1, 0x2 | 0x4, 0x8
_EXOTIC = ~0xF  # lazy, protected and uncached types
_USAGE = 0x1 | 0x2 | 0x20 | 0x20000  # copy from, copy to, storage, device address
_WHOLE_SIZE = 2**64 - 1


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
        matching = (physical for i, physical in listed if self._instance.describe(i, physical).uuid == adapter.uuid)
        self._physical = physical = next(matching, None)
        if physical is None:
            raise NoDriverError(f"{adapter.name} is no longer listed by the Vulkan loader")

        wanted = [*instances.REQUIRED.values(), *(v for k, v in instances.OPTIONAL.items() if k in adapter.features)]
        features = instances.FeatureChain([flags for _, flags in wanted])
        for _, flags in wanted:
            features.enable(flags)
        needed = [name for name, _ in wanted if name]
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
        found = ffi.new("VkQueue*")
        api.call("vkGetDeviceQueue", self.handle, self.family, 0, found)
        self.queue = found[0]

        properties = ffi.new("VkPhysicalDeviceProperties*")
        api.call("vkGetPhysicalDeviceProperties", physical, properties)
        self.tick_seconds = properties.limits.timestampPeriod * 1e-9
        self._memory = instances.memory_properties(physical)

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

    def _memory_type(self, tier: Tier, allowed: int = -1) -> int:
        def merit(i: int) -> tuple[int, ...]:
            flags, heap = self._memory.memoryTypes[i].propertyFlags, self._memory.memoryTypes[i].heapIndex
            local, mapped, size = flags & _LOCAL, flags & _MAPPED == _MAPPED, self._memory.memoryHeaps[heap].size
            if tier == "device":
                return local, size, mapped == (self.adapter.kind == "discrete")
            return (mapped, flags & _CACHED, not local, size) if tier == "host" else (mapped, local, size)

        types = range(self._memory.memoryTypeCount)
        usable = [i for i in types if allowed >> i & 1 and not self._memory.memoryTypes[i].propertyFlags & _EXOTIC]
        return max(usable, key=merit)

    def heap(self, tier: Tier) -> int:
        return int(self._memory.memoryTypes[self._memory_type(tier)].heapIndex)

    def headroom(self, heap: int) -> int:
        size = int(self._memory.memoryHeaps[heap].size)
        ours = sum(each.size for each in self._allocations if each.heap == heap)
        if "memory_budget" not in self.adapter.features:
            return size - size // 8 - ours  # the desktop and the driver need some too
        head, budget = api.new("PhysicalDeviceMemoryProperties2"), api.new("PhysicalDeviceMemoryBudgetPropertiesEXT")
        api.call("vkGetPhysicalDeviceMemoryProperties2", self._physical, api.chain(head, budget))
        return int(min(budget.heapBudget[heap] - budget.heapUsage[heap], size - ours)) - min(size // 32, 2**28)

    def allocate(self, size: int, tier: Tier) -> Allocation:
        if len(self._allocations) >= self.adapter.max_allocations:
            raise DriverMemoryError("the driver allows no more allocations")
        buffer = api.create("Buffer", self.handle, api.new("BufferCreateInfo", size=size, usage=_USAGE))
        memory = ffi.new("VkDeviceMemory*")
        try:
            needs = ffi.new("VkMemoryRequirements*")
            api.call("vkGetBufferMemoryRequirements", self.handle, buffer, needs)
            kind = self._memory_type(tier, needs.memoryTypeBits)
            addressable = api.new("MemoryAllocateFlagsInfo", flags=2)
            info = api.new("MemoryAllocateInfo", pNext=addressable, allocationSize=needs.size, memoryTypeIndex=kind)
            api.call("vkAllocateMemory", self.handle, info, ffi.NULL, memory)
            api.call("vkBindBufferMemory", self.handle, buffer, memory[0], 0)
            mapped = ffi.new("void**")
            if self._memory.memoryTypes[kind].propertyFlags & _MAPPED == _MAPPED:
                api.call("vkMapMemory", self.handle, memory[0], 0, _WHOLE_SIZE, 0, mapped)
        except DriverError:
            api.call("vkDestroyBuffer", self.handle, buffer, ffi.NULL)
            api.call("vkFreeMemory", self.handle, memory[0], ffi.NULL)
            raise
        address = api.library().vkGetBufferDeviceAddress(self.handle, api.new("BufferDeviceAddressInfo", buffer=buffer))
        heap = self._memory.memoryTypes[kind].heapIndex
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
        if uses_subgroups and "pinned_subgroups" in self.adapter.features:
            size.requiredSubgroupSize = self.adapter.subgroup_size
            stage.pNext, stage.flags = size, 0x2  # full subgroups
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
