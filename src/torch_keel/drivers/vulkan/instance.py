"""Finds the GPUs, and reads their features and limits."""

from __future__ import annotations

import hashlib
from typing import Any

from torch_keel.drivers.adapter import Adapter
from torch_keel.drivers.errors import NoDriverError
from torch_keel.drivers.vulkan import api
from torch_keel.drivers.vulkan.api import ffi

_VERSION_1_2 = 1 << 22 | 2 << 12
_VERSION_1_3 = 1 << 22 | 3 << 12
_KINDS = {0: "other", 1: "integrated", 2: "discrete", 3: "virtual", 4: "software"}
_PORTABILITY = "VK_KHR_portability_enumeration"  # without it, the loader hides MoltenVK
_FLOAT16, _BFLOAT16 = 0, 1000141000
_COMPUTE_STAGE, _GRAPHICS_QUEUE, _COMPUTE_QUEUE = 0x20, 1, 2
_SUBGROUP_OPERATIONS = 0x1 | 0x4 | 0x10  # basic, arithmetic, shuffle

# Our name for a feature: the extension that it needs, and the flags to set in each structure.
REQUIRED: dict[str, tuple[str | None, dict[str, tuple[str, ...]]]] = {
    "buffer device addresses": (None, {"Vulkan12Features": ("bufferDeviceAddress",)}),
    "64-bit integers": (None, {"Features2": ("shaderInt64",)}),
    "8-bit storage": (None, {"Vulkan12Features": ("storageBuffer8BitAccess",)}),
    "16-bit storage": (None, {"Vulkan11Features": ("storageBuffer16BitAccess",)}),
}
OPTIONAL: dict[str, tuple[str | None, dict[str, tuple[str, ...]]]] = {
    "float16": (None, {"Vulkan12Features": ("shaderFloat16",)}),
    "float64": (None, {"Features2": ("shaderFloat64",)}),
    "int64_atomics": (None, {"Vulkan12Features": ("shaderBufferInt64Atomics",)}),
    "subgroups": (None, {"Vulkan12Features": ("shaderSubgroupExtendedTypes",)}),
    "float_atomics": (
        "VK_EXT_shader_atomic_float",
        {"ShaderAtomicFloatFeaturesEXT": ("shaderBufferFloat32Atomics", "shaderBufferFloat32AtomicAdd")},
    ),
    "pinned_subgroups": (
        "VK_EXT_subgroup_size_control",
        {"SubgroupSizeControlFeatures": ("subgroupSizeControl", "computeFullSubgroups")},
    ),
    "matrices": (
        "VK_KHR_cooperative_matrix",
        {
            "CooperativeMatrixFeaturesKHR": ("cooperativeMatrix",),
            "Vulkan12Features": ("vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
        },
    ),
    "bfloat16_matrices": (
        "VK_KHR_shader_bfloat16",  # its first and third flags, under the names of the structure that stands in
        {"ShaderBfloat16FeaturesKHR": ("multiview", "multiviewTessellationShader")},
    ),
    "memory_budget": ("VK_EXT_memory_budget", {}),
    "statistics": (
        "VK_KHR_pipeline_executable_properties",
        {"PipelineExecutablePropertiesFeaturesKHR": ("pipelineExecutableInfo",)},
    ),
}


class FeatureChain:
    """The linked structures in which some features are reported, or asked for."""

    def __init__(self, needs: list[dict[str, tuple[str, ...]]]) -> None:
        names = dict.fromkeys(["Features2", *(name for flags in needs for name in flags)])
        self._structures = {name: api.new(f"PhysicalDevice{name}") for name in names}
        self.head = api.chain(*self._structures.values())

    def _holder(self, name: str) -> Any:
        return self.head.features if name == "Features2" else self._structures[name]

    def has(self, flags: dict[str, tuple[str, ...]]) -> bool:
        return all(getattr(self._holder(name), flag) for name, group in flags.items() for flag in group)

    def enable(self, flags: dict[str, tuple[str, ...]]) -> None:
        for name, group in flags.items():
            for flag in group:
                setattr(self._holder(name), flag, 1)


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


def memory_properties(physical: Any) -> Any:
    properties = ffi.new("VkPhysicalDeviceMemoryProperties*")
    api.call("vkGetPhysicalDeviceMemoryProperties", physical, properties)
    return properties


class Instance:
    """A connection to the loader, through which its devices are listed and described."""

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

    def describe(self, position: int, physical: Any) -> Adapter:
        basic = _properties(physical)
        name, kind, version = api.text(basic.deviceName), _KINDS.get(basic.deviceType, "other"), basic.apiVersion
        api_version = f"{version >> 22 & 0x7F}.{version >> 12 & 0x3FF}.{version & 0xFFF}"
        if version < _VERSION_1_2:
            return Adapter(position, name, kind, "unknown", api_version, "", ("Vulkan 1.2",))

        offered = extensions(physical)
        known = {key: flags for key, (needs, flags) in (REQUIRED | OPTIONAL).items() if not needs or needs in offered}
        reported = FeatureChain(list(known.values()))
        api.call("vkGetPhysicalDeviceFeatures2", physical, reported.head)
        present = {key for key, flags in known.items() if reported.has(flags)}

        v11, v12 = api.new("PhysicalDeviceVulkan11Properties"), api.new("PhysicalDeviceVulkan12Properties")
        sizes = api.new("PhysicalDeviceSubgroupSizeControlProperties")
        head = api.new("PhysicalDeviceProperties2")
        nvidia = api.new("PhysicalDeviceShaderSMBuiltinsPropertiesNV")
        amd = api.new("PhysicalDeviceShaderCoreProperties2AMD")
        extra = {
            "EXT_subgroup_size_control": sizes,
            "NV_shader_sm_builtins": nvidia,
            "AMD_shader_core_properties2": amd,
        }
        api.chain(head, v11, v12, *(each for needs, each in extra.items() if f"VK_{needs}" in offered))
        api.call("vkGetPhysicalDeviceProperties2", physical, head)

        family = queue_family(physical)
        missing = [key for key in REQUIRED if key not in present] + ([] if family else ["a compute queue"])
        features = (present & set(OPTIONAL)) | _float_controls(v12)
        if family and family[1]:
            features.add("timestamps")
        subgroup_size = v11.subgroupSize
        if sizes.requiredSubgroupSizeStages & _COMPUTE_STAGE:
            subgroup_size = min(max(32, sizes.minSubgroupSize), sizes.maxSubgroupSize)
        elif sizes.minSubgroupSize != sizes.maxSubgroupSize or "pinned_subgroups" not in features:
            features.discard("subgroups")  # kernels count on the size
        if not sizes.requiredSubgroupSizeStages & _COMPUTE_STAGE:
            features.discard("pinned_subgroups")
        operations = v11.subgroupSupportedOperations if v11.subgroupSupportedStages & _COMPUTE_STAGE else 0
        if operations & _SUBGROUP_OPERATIONS != _SUBGROUP_OPERATIONS:
            features.discard("subgroups")
        shapes = self._matrix_shapes(physical, _FLOAT16) if {"matrices", "float16", "subgroups"} <= features else ()
        if not shapes:
            features.discard("matrices")
        if not shapes or shapes[0] not in self._matrix_shapes(physical, _BFLOAT16):
            features.discard("bfloat16_matrices")

        memory, limits = memory_properties(physical), basic.limits
        heaps = memory.memoryHeaps[0 : memory.memoryHeapCount]
        build = bytes(basic.pipelineCacheUUID) + f"{name} {basic.driverVersion}".encode()
        return Adapter(
            position=position,
            name=name,
            kind=kind,
            driver=f"{api.text(v12.driverName)} {api.text(v12.driverInfo)}".strip(),
            api_version=api_version,
            uuid=bytes(v11.deviceUUID).hex(),
            missing=tuple(missing),
            memory=max((heap.size for heap in heaps if heap.flags & 1), default=0),
            features=frozenset(features),
            subgroup_size=subgroup_size if "subgroups" in features else 1,
            vendor=basic.vendorID,
            cores=nvidia.shaderSMCount or amd.activeComputeUnitCount,
            shared_memory=limits.maxComputeSharedMemorySize,
            max_invocations=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
            max_groups=min(limits.maxComputeWorkGroupCount[0], limits.maxComputeWorkGroupCount[1]),
            max_allocation=v11.maxMemoryAllocationSize,
            max_allocations=limits.maxMemoryAllocationCount,
            push_bytes=min(limits.maxPushConstantsSize, 256),
            matrix_shapes=shapes,
            cache_key=hashlib.sha256(build).hexdigest()[:16],
        )

    def _matrix_shapes(self, physical: Any, half: int) -> tuple[tuple[int, int, int], ...]:
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query, count = self.function(name), ffi.new("uint32_t*")
        if not query:
            return ()
        api.check(name, query(physical, count, ffi.NULL))
        kinds = api.new_array("CooperativeMatrixPropertiesKHR", count[0])
        api.check(name, query(physical, count, kinds))
        single, subgroup_scope = 1, 3
        wanted = (half, half, single, single, subgroup_scope)
        fit = [k for k in kinds if (k.AType, k.BType, k.CType, k.ResultType, k.scope) == wanted]
        return tuple(sorted({(k.MSize, k.NSize, k.KSize) for k in fit}, reverse=True))


def _float_controls(v12: Any) -> set[str]:
    found = set()
    for bits in (16, 32, 64):
        if getattr(v12, f"shaderSignedZeroInfNanPreserveFloat{bits}"):
            found.add(f"special_values{bits}")
        if getattr(v12, f"shaderRoundingModeRTEFloat{bits}"):
            found.add(f"round_even{bits}")
    return found


def survey() -> list[Adapter]:
    """Every device that the loader lists, usable or not."""
    instance = Instance()
    try:
        return [instance.describe(i, physical) for i, physical in enumerate(instance.physical_devices())]
    finally:
        instance.close()
