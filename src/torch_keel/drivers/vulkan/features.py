"""Keel's names for Vulkan's features, and the structures in which they are reported and asked for."""

from __future__ import annotations

from typing import Any

from torch_keel.drivers.vulkan import api

SIZE_CONTROL = "VK_EXT_subgroup_size_control"

# Our name for a feature: the extension that it needs, and the flags to set in each structure.
REQUIRED: dict[str, tuple[str | None, dict[str, tuple[str, ...]]]] = {
    "buffer device addresses": (None, {"Vulkan12Features": ("bufferDeviceAddress",)}),
}
OPTIONAL: dict[str, tuple[str | None, dict[str, tuple[str, ...]]]] = {
    "int64": (None, {"Features2": ("shaderInt64",)}),
    "storage8": (None, {"Vulkan12Features": ("storageBuffer8BitAccess",)}),
    "storage16": (None, {"Vulkan11Features": ("storageBuffer16BitAccess",)}),
    "float16": (None, {"Vulkan12Features": ("shaderFloat16",)}),
    "float64": (None, {"Features2": ("shaderFloat64",)}),
    "int64_atomics": (None, {"Vulkan12Features": ("shaderBufferInt64Atomics",)}),
    "subgroups": (None, {"Vulkan12Features": ("shaderSubgroupExtendedTypes",)}),
    "float_atomics": (
        "VK_EXT_shader_atomic_float",
        {"ShaderAtomicFloatFeaturesEXT": ("shaderBufferFloat32Atomics", "shaderBufferFloat32AtomicAdd")},
    ),
    "pinned_subgroups": (SIZE_CONTROL, {"SubgroupSizeControlFeatures": ("subgroupSizeControl",)}),
    "full_subgroups": (SIZE_CONTROL, {"SubgroupSizeControlFeatures": ("computeFullSubgroups",)}),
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
