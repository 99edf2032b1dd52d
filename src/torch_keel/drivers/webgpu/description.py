"""Decides, from wgpu's report of a device, what Keel will use of it.

Kernels are in standard WGSL, which all three APIs beneath can run. The one exception is float64, which only Vulkan has.
"""

from __future__ import annotations

import hashlib

from torch_keel.drivers.adapter import Adapter
from torch_keel.drivers.makers import REGISTERS
from torch_keel.drivers.webgpu.messages import Report
from torch_keel.drivers.webgpu.shader import OWN_BINDINGS
from torch_keel.settings import settings

_MOST_BINDINGS = 128  # a switched kernel has a case for each at every access
_VOTE = 16  # bytes of shared memory that the emitter may take


def identity(report: Report, twin: int) -> str:
    """wgpu has no name for a card. `twin` counts the devices with the same report that come before it."""
    return hashlib.sha256(repr((report[:7], twin)).encode()).hexdigest()[:32]


def describe(position: int, report: Report, twin: int, memory: int) -> Adapter:
    limits, least = report.limits, Adapter
    has_clock = "TimestampQuery" in report.features
    has_doubles = report.beneath == "Vulkan" and {"ShaderF64", "ShaderInt64"} <= report.features  # for their bits
    return Adapter(
        position,
        report.name,
        report.kind,
        f"WebGPU on {report.beneath}, {report.description}".rstrip(", "),
        f"by wgpu {report.version}",
        identity(report, twin),
        missing=() if "Immediates" in report.features and limits["maxImmediateSize"] >= 64 else ("immediates",),
        memory=memory,
        features=frozenset(["half_conversion", *["timestamps"] * has_clock, *["float64"] * has_doubles]),
        traits=frozenset(["translated"] * (report.beneath != "Vulkan")),
        registers=REGISTERS.get(report.vendor, least.registers),
        vendor=report.vendor,
        model=report.model,
        shared_memory=max(least.shared_memory, limits["maxComputeWorkgroupStorageSize"] - _VOTE),
        max_invocations=min(limits["maxComputeInvocationsPerWorkgroup"], limits["maxComputeWorkgroupSizeX"]),
        max_groups=limits["maxComputeWorkgroupsPerDimension"],
        max_allocation=min(limits["maxBufferSize"], limits["maxStorageBufferBindingSize"], 2**31),
        push_bytes=min(limits["maxImmediateSize"], 256),
        cache_key=identity(report, 0)[:16],
        api="WebGPU",
        bindings=min(limits["maxStorageBuffersPerShaderStage"] - OWN_BINDINGS, _MOST_BINDINGS),
    ).without(settings.disable, "KEEL_DISABLE names it")
