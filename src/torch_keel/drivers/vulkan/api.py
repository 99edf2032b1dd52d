"""Vulkan's declarations, the loader, and the check of return codes."""

from __future__ import annotations

import ctypes.util
import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_keel.drivers.errors import DriverError, DriverLostError, DriverMemoryError, NoDriverError
from torch_keel.drivers.vulkan.known import ENVIRONMENT


def _declarations() -> Any:
    # Importing the `vulkan` package raises where it finds no loader, so run only its file of declarations.
    package = importlib.util.find_spec("vulkan")
    if package is None or package.origin is None:
        raise ImportError("Keel needs the Python package 'vulkan': pip install vulkan")
    spec = importlib.util.spec_from_file_location("_keel_vulkan", Path(package.origin).with_name("_vulkancache.py"))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ffi


ffi = _declarations()

_FAILURES: dict[int, tuple[str, type[DriverError]]] = {
    -1: ("VK_ERROR_OUT_OF_HOST_MEMORY", DriverMemoryError),
    -2: ("VK_ERROR_OUT_OF_DEVICE_MEMORY", DriverMemoryError),
    -3: ("VK_ERROR_INITIALIZATION_FAILED", DriverError),
    -4: ("VK_ERROR_DEVICE_LOST", DriverLostError),
    -5: ("VK_ERROR_MEMORY_MAP_FAILED", DriverMemoryError),
    -6: ("VK_ERROR_LAYER_NOT_PRESENT", DriverError),
    -7: ("VK_ERROR_EXTENSION_NOT_PRESENT", DriverError),
    -8: ("VK_ERROR_FEATURE_NOT_PRESENT", DriverError),
    -9: ("VK_ERROR_INCOMPATIBLE_DRIVER", NoDriverError),
    -10: ("VK_ERROR_TOO_MANY_OBJECTS", DriverMemoryError),
    -13: ("VK_ERROR_UNKNOWN", DriverError),
}

_STRUCTURE_TYPES = {
    "ApplicationInfo": 0,
    "InstanceCreateInfo": 1,
    "DeviceQueueCreateInfo": 2,
    "DeviceCreateInfo": 3,
    "SubmitInfo": 4,
    "MemoryAllocateInfo": 5,
    "MappedMemoryRange": 6,
    "FenceCreateInfo": 8,
    "QueryPoolCreateInfo": 11,
    "BufferCreateInfo": 12,
    "ShaderModuleCreateInfo": 16,
    "PipelineCacheCreateInfo": 17,
    "PipelineShaderStageCreateInfo": 18,
    "ComputePipelineCreateInfo": 29,
    "PipelineLayoutCreateInfo": 30,
    "CommandPoolCreateInfo": 39,
    "CommandBufferAllocateInfo": 40,
    "CommandBufferInheritanceInfo": 41,
    "CommandBufferBeginInfo": 42,
    "MemoryBarrier": 46,
    "PhysicalDeviceVulkan11Features": 49,
    "PhysicalDeviceVulkan11Properties": 50,
    "PhysicalDeviceVulkan12Features": 51,
    "PhysicalDeviceVulkan12Properties": 52,
    "PhysicalDeviceFeatures2": 1000059000,
    "PhysicalDeviceProperties2": 1000059001,
    "PhysicalDeviceMemoryProperties2": 1000059006,
    "MemoryAllocateFlagsInfo": 1000060000,
    "PhysicalDeviceShaderBfloat16FeaturesKHR": 1000141000,
    "PhysicalDeviceShaderSMBuiltinsPropertiesNV": 1000154001,
    "PhysicalDeviceShaderCorePropertiesAMD": 1000185000,
    "PhysicalDeviceShaderCoreProperties2AMD": 1000227000,
    "PhysicalDeviceSubgroupSizeControlProperties": 1000225000,
    "PipelineShaderStageRequiredSubgroupSizeCreateInfo": 1000225001,
    "PhysicalDeviceSubgroupSizeControlFeatures": 1000225002,
    "PhysicalDeviceMemoryBudgetPropertiesEXT": 1000237000,
    "BufferDeviceAddressInfo": 1000244001,
    "PhysicalDeviceShaderAtomicFloatFeaturesEXT": 1000260000,
    "PhysicalDevicePipelineExecutablePropertiesFeaturesKHR": 1000269000,
    "PipelineExecutableInfoKHR": 1000269003,
    "PipelineExecutableStatisticKHR": 1000269004,
    "PhysicalDeviceMaintenance4Properties": 1000413001,
    "PhysicalDeviceCooperativeMatrixFeaturesKHR": 1000506000,
    "CooperativeMatrixPropertiesKHR": 1000506001,
}

# Structures newer than the declarations, and a declared one whose fields are laid out alike.
_SAME_LAYOUT = {"PhysicalDeviceShaderBfloat16FeaturesKHR": "PhysicalDeviceMultiviewFeatures"}

_LOADERS = {
    "win32": ["vulkan-1.dll"],
    "darwin": [
        "libvulkan.1.dylib",
        "/opt/homebrew/lib/libvulkan.1.dylib",
        "/usr/local/lib/libvulkan.1.dylib",
        "libMoltenVK.dylib",
        "/opt/homebrew/lib/libMoltenVK.dylib",
        "/usr/local/lib/libMoltenVK.dylib",
    ],
}


@functools.cache
def library() -> Any:
    for variable, value in ENVIRONMENT.get(sys.platform, {}).items():
        os.environ.setdefault(variable, value)
    names = list(_LOADERS.get(sys.platform, ["libvulkan.so.1"]))
    if sdk := os.environ.get("VULKAN_SDK"):
        names.append(str(Path(sdk, "lib", names[0])))
    for name in names:
        try:
            return ffi.dlopen(name)
        except OSError:
            continue
    if found := ctypes.util.find_library("vulkan"):
        try:
            return ffi.dlopen(found)
        except OSError:
            pass
    raise NoDriverError(f"the Vulkan loader ({names[0]}) is not installed")


def check(name: str, code: int) -> int:
    """Raises for a failure; the codes that are not failures pass through."""
    if code >= 0:
        return code
    label, kind = _FAILURES.get(code, (f"error {code}", DriverError))
    raise kind(f"{name} returned {label}")


def call(name: str, *args: Any) -> int:
    """Calls a core function, and checks its return code if it has one."""
    return check(name, getattr(library(), name)(*args) or 0)


def new(name: str, **fields: Any) -> Any:
    """A structure with its type set. The caller keeps alive whatever it points to."""
    return ffi.new(f"Vk{_SAME_LAYOUT.get(name, name)}*", {"sType": _STRUCTURE_TYPES[name], **fields})


def new_array(name: str, count: int) -> Any:
    return ffi.new(f"Vk{name}[]", [{"sType": _STRUCTURE_TYPES[name]}] * count)


def chain(*structures: Any) -> Any:
    for first, second in zip(structures, structures[1:], strict=False):
        first.pNext = second
    return structures[0]


def create(kind: str, parent: Any, info: Any) -> Any:
    handle = ffi.new(f"Vk{kind}*")
    call(f"vkCreate{kind}", parent, info, ffi.NULL, handle)
    return handle[0]


def listing(name: str, element: str, *args: Any) -> list[Any]:
    """Runs one of Vulkan's count-then-fill queries. Structures come back as owning copies."""
    count = ffi.new("uint32_t*")
    call(name, *args, count, ffi.NULL)
    items = ffi.new(f"{element}[]", count[0])
    call(name, *args, count, items)
    if ffi.typeof(element).kind == "struct":
        return [ffi.new(f"{element}*", items[i]) for i in range(count[0])]
    return list(items[0 : count[0]])


class Names:
    """An array of C strings that owns its strings."""

    def __init__(self, names: list[str]) -> None:
        self._strings = [ffi.new("char[]", name.encode()) for name in names]
        self.pointer = ffi.new("char*[]", self._strings) if names else ffi.NULL


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def number(handle: Any) -> int:
    return int(ffi.cast("uintptr_t", handle))


def bound(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """A quick function with its first arguments given, which are converted for C now and not at each call."""
    return functools.partial(function, *(type(x).from_param(x.value) if hasattr(x, "value") else x for x in args))


_function_type = functools.cache(ctypes.PYFUNCTYPE)  # it makes a new class at each call


def quick_function(device: Any, name: str, result: Any = None) -> Callable[..., Any]:
    """A device function that keeps the GIL. Pass handles and 64-bit values as ctypes objects."""
    return _function_type(result)(number(library().vkGetDeviceProcAddr(device, name.encode())))
