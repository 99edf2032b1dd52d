"""Finds the GPUs, and reads what their drivers say of them."""

from __future__ import annotations

import functools
from typing import Any

from torch_keel.drivers.adapter import Adapter, Shapes
from torch_keel.drivers.errors import NoDriverError
from torch_keel.drivers.vulkan import api
from torch_keel.drivers.vulkan.api import ffi
from torch_keel.drivers.vulkan.description import OLDEST_VERSION, describe
from torch_keel.drivers.vulkan.features import OPTIONAL, REQUIRED, SIZE_CONTROL, FeatureChain
from torch_keel.drivers.vulkan.report import Heap, MemoryType, Report, SubgroupSizes

_VERSION_1_3 = 1 << 22 | 3 << 12
_KINDS = {0: "other", 1: "integrated", 2: "discrete", 3: "virtual", 4: "software"}
_INDEPENDENCE = {0: "32 apart", 1: "all apart", 2: "all alike"}
_PORTABILITY = "VK_KHR_portability_enumeration"  # without it, the loader hides MoltenVK
_MAINTENANCE = "VK_KHR_maintenance4"
_MORE_PROPERTIES = {
    SIZE_CONTROL: "SubgroupSizeControlProperties",
    _MAINTENANCE: "Maintenance4Properties",
    "VK_NV_shader_sm_builtins": "ShaderSMBuiltinsPropertiesNV",
    "VK_AMD_shader_core_properties": "ShaderCorePropertiesAMD",
    "VK_AMD_shader_core_properties2": "ShaderCoreProperties2AMD",
}
_HALVES = {"float16": 0, "bfloat16": 1000141000}
_COMPUTE_STAGE, _GRAPHICS_QUEUE, _COMPUTE_QUEUE = 0x20, 1, 2
_SUBGROUP_OPERATIONS = 0x1 | 0x4 | 0x10  # basic, arithmetic, shuffle


def _properties(physical: Any) -> Any:
    properties = ffi.new("VkPhysicalDeviceProperties*")
    api.call("vkGetPhysicalDeviceProperties", physical, properties)
    return properties


def extensions(physical: Any) -> set[str]:
    found = api.listing("vkEnumerateDeviceExtensionProperties", "VkExtensionProperties", physical, ffi.NULL)
    return {api.text(each.extensionName) for each in found}


def queue_family(physical: Any) -> tuple[int, int] | None:
    """The family to use, and the valid bits of its timestamps."""
    families = api.listing("vkGetPhysicalDeviceQueueFamilyProperties", "VkQueueFamilyProperties", physical)
    able = [i for i, family in enumerate(families) if family.queueFlags & _COMPUTE_QUEUE]
    # A compute-only queue leaves the desktop responsive.
    able.sort(key=lambda i: (not families[i].timestampValidBits, families[i].queueFlags & _GRAPHICS_QUEUE))
    return (able[0], families[able[0]].timestampValidBits) if able else None


def _memory(physical: Any) -> tuple[tuple[Heap, ...], tuple[MemoryType, ...]]:
    found = ffi.new("VkPhysicalDeviceMemoryProperties*")
    api.call("vkGetPhysicalDeviceMemoryProperties", physical, found)
    heaps, types = found.memoryHeaps[0 : found.memoryHeapCount], found.memoryTypes[0 : found.memoryTypeCount]
    return (
        tuple(Heap(each.size, bool(each.flags & 1)) for each in heaps),
        tuple(MemoryType(each.heapIndex, each.propertyFlags) for each in types),
    )


def _float_controls(v12: Any) -> set[str]:
    modes = {
        "special_values": "SignedZeroInfNanPreserve",
        "round_even": "RoundingModeRTE",
        "denormals": "DenormPreserve",
    }
    return {
        f"{name}{bits}"
        for name, mode in modes.items()
        for bits in (16, 32, 64)
        if getattr(v12, f"shader{mode}Float{bits}")
    }


def read_report(physical: Any) -> Report:
    basic = _properties(physical)
    name, kind, version = api.text(basic.deviceName), _KINDS.get(basic.deviceType, "other"), basic.apiVersion
    api_version = (version >> 22 & 0x7F, version >> 12 & 0x3FF, version & 0xFFF)
    if api_version < OLDEST_VERSION:
        return Report(name, kind, api_version)

    offered = extensions(physical)
    known = {key: flags for key, (needs, flags) in (REQUIRED | OPTIONAL).items() if not needs or needs in offered}
    reported = FeatureChain(list(known.values()))
    api.call("vkGetPhysicalDeviceFeatures2", physical, reported.head)

    v11, v12 = api.new("PhysicalDeviceVulkan11Properties"), api.new("PhysicalDeviceVulkan12Properties")
    extra = {needs: api.new(f"PhysicalDevice{structure}") for needs, structure in _MORE_PROPERTIES.items()}
    sizes, buffers, nvidia, amd, amd2 = extra.values()
    offered |= {_MAINTENANCE} if api_version >= (1, 3) else set()  # it is part of Vulkan from there on
    head = api.new("PhysicalDeviceProperties2")
    api.chain(head, v11, v12, *(each for needs, each in extra.items() if needs in offered))
    api.call("vkGetPhysicalDeviceProperties2", physical, head)

    features = {key for key, flags in known.items() if reported.has(flags)} | _float_controls(v12)
    operations = v11.subgroupSupportedOperations if v11.subgroupSupportedStages & _COMPUTE_STAGE else 0
    if operations & _SUBGROUP_OPERATIONS != _SUBGROUP_OPERATIONS:
        features.discard("subgroups")
    if not sizes.requiredSubgroupSizeStages & _COMPUTE_STAGE:
        features.discard("pinned_subgroups")
    family, limits, (heaps, types) = queue_family(physical), basic.limits, _memory(physical)
    return Report(
        name,
        kind,
        api_version,
        vendor=basic.vendorID,
        device=basic.deviceID,
        driver=v12.driverID,
        driver_name=api.text(v12.driverName),
        driver_info=api.text(v12.driverInfo),
        uuid=bytes(v11.deviceUUID).hex(),
        build=bytes(basic.pipelineCacheUUID) + f"{name} {basic.driverVersion}".encode(),
        features=frozenset(features),
        denormal_modes=_INDEPENDENCE[v12.denormBehaviorIndependence],
        stamp_bits=family and family[1],
        tick_seconds=limits.timestampPeriod * 1e-9,
        subgroups=SubgroupSizes(v11.subgroupSize, sizes.minSubgroupSize, sizes.maxSubgroupSize),
        max_subgroups=sizes.maxComputeWorkgroupSubgroups,
        cores=nvidia.shaderSMCount or amd2.activeComputeUnitCount,
        simd_registers=amd.vgprsPerSimd,
        shared_memory=limits.maxComputeSharedMemorySize,
        max_invocations=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        max_groups=min(limits.maxComputeWorkGroupCount[0], limits.maxComputeWorkGroupCount[1]),
        max_allocation=v11.maxMemoryAllocationSize,
        max_buffer=buffers.maxBufferSize or None,
        max_allocations=limits.maxMemoryAllocationCount,
        push_bytes=limits.maxPushConstantsSize,
        heaps=heaps,
        memory_types=types,
    )


class Instance:
    """A connection to the loader, through which its devices are listed."""

    def __init__(self) -> None:
        offered = api.listing("vkEnumerateInstanceExtensionProperties", "VkExtensionProperties", ffi.NULL)
        wanted = [_PORTABILITY] if any(api.text(each.extensionName) == _PORTABILITY for each in offered) else []
        names, engine = api.Names(wanted), ffi.new("char[]", b"Keel")
        application = api.new("ApplicationInfo", pEngineName=engine, apiVersion=_VERSION_1_3)
        info = api.new(
            "InstanceCreateInfo",
            flags=len(wanted),
            pApplicationInfo=application,
            enabledExtensionCount=len(wanted),
            ppEnabledExtensionNames=names.pointer,
        )
        handle = ffi.new("VkInstance*")
        try:
            api.call("vkCreateInstance", info, ffi.NULL, handle)
        except NoDriverError:
            raise NoDriverError("the Vulkan loader found no driver") from None
        self.handle = handle[0]

    def close(self) -> None:
        api.call("vkDestroyInstance", self.handle, ffi.NULL)

    def physical_devices(self) -> list[Any]:
        return api.listing("vkEnumeratePhysicalDevices", "VkPhysicalDevice", self.handle)

    def function(self, name: str) -> Any:
        return ffi.cast(f"PFN_{name}", api.library().vkGetInstanceProcAddr(self.handle, name.encode()))

    def matrix_shapes(self, physical: Any, operands: str) -> Shapes:
        """For operands of "float16" or "bfloat16", and sums of float32."""
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query, count = self.function(name), ffi.new("uint32_t*")
        if not query:
            return ()
        api.check(name, query(physical, count, ffi.NULL))
        kinds = api.new_array("CooperativeMatrixPropertiesKHR", count[0])
        api.check(name, query(physical, count, kinds))
        half, single, subgroup_scope = _HALVES[operands], 1, 3
        wanted = (half, half, single, single, subgroup_scope)
        fit = [k for k in kinds if (k.AType, k.BType, k.CType, k.ResultType, k.scope) == wanted]
        return tuple(sorted({(k.MSize, k.NSize, k.KSize) for k in fit}, reverse=True))


def survey() -> list[Adapter]:
    """Every device that the loader lists, usable or not."""
    instance = Instance()
    try:
        return [
            describe(i, read_report(physical), functools.partial(instance.matrix_shapes, physical))
            for i, physical in enumerate(instance.physical_devices())
        ]
    finally:
        instance.close()
