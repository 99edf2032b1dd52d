"""wgpu's C API, read from the header and the library in the `wgpu` package. None of that package's Python is run."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import cffi

from torch_keel.drivers.errors import NoDriverError
from torch_keel.drivers.webgpu.messages import Report

_MAJOR_VERSION = 29  # the C API changes with each
_KINDS = {1: "discrete", 2: "integrated", 3: "software"}
# One API for each system, so that a GPU is listed once: wgpu's bit for it, and its name.
_BENEATH = {"win32": (8, "Direct3D 12"), "darwin": (4, "Metal")}.get(sys.platform, (1, "Vulkan"))
_FEATURES: tuple[str, ...] = ("Immediates", "MappablePrimaryBuffers", "TimestampQuery", "TimestampQueryInsidePasses")
_FEATURES += ("ShaderF64", "ShaderInt64")
_NONCONFORMANT_TOO = 0x8  # drivers that do not claim conformance, such as software ones
_BUDGET_PERCENT = 95  # of what the system allows the process. Past it, a buffer is refused rather than paged

_spec = importlib.util.find_spec("wgpu")
assert _spec and _spec.origin, "the parent has found it"
_resources = Path(_spec.origin).with_name("resources")
ffi = cffi.FFI()
ffi.cdef((_resources / "combined_header.h").read_text(encoding="utf-8"))
lib: Any = ffi.dlopen(os.fspath(next(_resources.glob("*wgpu_native-release.*"))))
NULL = ffi.NULL
Handle = Any
ON_POLL = 2  # the mode of every callback


def new(kind: str, **fields: object) -> Any:
    return ffi.new(f"WGPU{kind}*", fields)


def text(view: Any) -> str:
    return " ".join(ffi.unpack(view.data, view.length).decode(errors="replace").split()) if view.data else ""


def feature(name: str) -> int:
    return getattr(lib, f"WGPUNativeFeature_{name}", None) or getattr(lib, f"WGPUFeatureName_{name}")


def limits_of(adapter: Handle) -> Any:
    limits = new("Limits")
    lib.wgpuAdapterGetLimits(adapter, limits)
    return limits


def _report(adapter: Handle, version: bytes) -> Report:
    info, limits = new("AdapterInfo"), limits_of(adapter)
    lib.wgpuAdapterGetInfo(adapter, info)
    return Report(
        text(info.device),
        text(info.description),
        _KINDS.get(info.adapterType, "other"),
        _BENEATH[1],
        ".".join(map(str, version[:3])),
        info.vendorID,
        info.deviceID,
        frozenset(name for name in _FEATURES if lib.wgpuAdapterHasFeature(adapter, feature(name))),
        {name: getattr(limits, name) for name in dir(limits) if name.startswith("max")},
    )


def adapters() -> list[tuple[Handle, Report]]:
    version = lib.wgpuGetVersion().to_bytes(4, "big")
    if version[0] != _MAJOR_VERSION:
        raise NoDriverError(f"the wgpu package holds version {version[0]} of wgpu, and Keel needs {_MAJOR_VERSION}")
    budget = ffi.new("uint8_t*", _BUDGET_PERCENT)
    extras = new(
        "InstanceExtras",
        chain={"sType": lib.WGPUSType_InstanceExtras},
        backends=_BENEATH[0],
        flags=_NONCONFORMANT_TOO,
        dx12ShaderCompiler=lib.WGPUDx12Compiler_Fxc,  # it comes with Windows
        budgetForDeviceCreation=budget,
    )
    instance = lib.wgpuCreateInstance(new("InstanceDescriptor", nextInChain=ffi.addressof(extras.chain)))
    found = ffi.new("WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance, NULL, NULL))
    if len(found):
        lib.wgpuInstanceEnumerateAdapters(instance, NULL, found)
    return [(adapter, _report(adapter, version)) for adapter in found]
