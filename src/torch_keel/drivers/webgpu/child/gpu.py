"""An open device, and the objects that are made on it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, TypeVar

from torch_keel.drivers.errors import DriverError, DriverLostError, DriverMemoryError
from torch_keel.drivers.webgpu.child import api
from torch_keel.drivers.webgpu.child.api import NULL, Handle, ffi, lib, new
from torch_keel.drivers.webgpu.messages import Report

T = TypeVar("T")

MAP_READ, MAP_WRITE, COPY_FROM, COPY_TO, STORAGE, QUERIES = 0x1, 0x2, 0x4, 0x8, 0x80, 0x200
SLAB = STORAGE | COPY_FROM | COPY_TO
HOST_SLAB = SLAB | MAP_READ  # it is never mapped, but this is how wgpu is asked for host memory
WHOLE = 2**64 - 1
_COMPUTE_STAGE = 4


class _Errors(threading.local):
    """wgpu reports an error on the thread whose call caused it."""

    first: DriverError | None = None


class Gpu:
    """`pipeline` may be called on any thread."""

    def __init__(self, adapter: Handle, report: Report) -> None:
        self.features, self._errors = report.features, _Errors()
        self._loss: DriverLostError | None = None
        self._layouts: dict[int, Handle] = {}
        self._making_layout = threading.Lock()

        @ffi.callback("WGPUUncapturedErrorCallback")
        def failed(_: Handle, kind: int, message: Any, *__: object) -> None:
            said = api.text(message)
            is_full = kind == lib.WGPUErrorType_OutOfMemory or "Not enough memory" in said
            self._errors.first = self._errors.first or (DriverMemoryError if is_full else DriverError)(said)

        @ffi.callback("WGPUDeviceLostCallback")
        def lost(_: Handle, reason: int, message: Any, *__: object) -> None:
            self._loss = DriverLostError(api.text(message))

        @ffi.callback("WGPURequestDeviceCallback")
        def opened(_: int, device: Handle, message: Any, *__: object) -> None:
            self.device = device
            self._errors.first = None if device else DriverError(api.text(message))

        self._callbacks = failed, lost  # without them, every error aborts
        features, limits = ffi.new("WGPUFeatureName[]", list(map(api.feature, self.features))), api.limits_of(adapter)
        info = new(
            "DeviceDescriptor", requiredFeatureCount=len(features), requiredFeatures=features, requiredLimits=limits
        )
        info.uncapturedErrorCallbackInfo.callback, info.deviceLostCallbackInfo.callback = self._callbacks
        lib.wgpuAdapterRequestDevice(adapter, info, {"mode": api.ON_POLL, "callback": opened})
        self.queue = lib.wgpuDeviceGetQueue(self.checked(self.device))

    def checked(self, result: T) -> T:
        """Raises the first error of this thread's calls since the last check."""
        error, self._errors.first = self._loss or self._errors.first, None
        if error:
            raise error
        return result

    def buffer(self, size: int, usage: int, is_mapped: bool = False) -> Handle:
        info = new("BufferDescriptor", size=size, usage=usage, mappedAtCreation=is_mapped)
        made = lib.wgpuDeviceCreateBuffer(self.device, info)
        try:
            return self.checked(made)
        except DriverError:
            lib.wgpuBufferRelease(made)
            raise

    def _layout(self, count: int) -> Handle:
        """The first binding is for reading. wgpu refuses a buffer that is bound both ways, so the others all write."""
        with self._making_layout:
            if count not in self._layouts:
                kinds = [lib.WGPUBufferBindingType_ReadOnlyStorage, *[lib.WGPUBufferBindingType_Storage] * (count - 1)]
                fields = [
                    {"binding": i, "visibility": _COMPUTE_STAGE, "buffer": {"type": k}} for i, k in enumerate(kinds)
                ]
                entries = ffi.new("WGPUBindGroupLayoutEntry[]", fields)
                info = new("BindGroupLayoutDescriptor", entryCount=count, entries=entries)
                self._layouts[count] = self.checked(lib.wgpuDeviceCreateBindGroupLayout(self.device, info))
            return self._layouts[count]

    def group(self, buffers: Sequence[Handle]) -> Handle:
        fields = [{"binding": i, "buffer": buffer, "size": WHOLE} for i, buffer in enumerate(buffers)]
        entries = ffi.new("WGPUBindGroupEntry[]", fields)
        info = new("BindGroupDescriptor", layout=self._layout(len(buffers)), entryCount=len(buffers), entries=entries)
        return self.checked(lib.wgpuDeviceCreateBindGroup(self.device, info))

    def pipeline(self, source: str, bindings: int, pushed_bytes: int, checks_bounds: bool = False) -> Handle:
        data, groups = ffi.new("char[]", source.encode()), ffi.new("WGPUBindGroupLayout[]", [self._layout(bindings)])
        code = new("ShaderSourceWGSL", chain={"sType": lib.WGPUSType_ShaderSourceWGSL}, code=(data, len(data) - 1))
        info = new("PipelineLayoutDescriptor", bindGroupLayoutCount=1, bindGroupLayouts=groups)
        info.immediateSize = pushed_bytes
        layout = lib.wgpuDeviceCreatePipelineLayout(self.device, info)
        info = new("ShaderModuleDescriptor", nextInChain=ffi.addressof(code.chain))
        module = lib.wgpuDeviceCreateShaderModuleTrusted(self.device, info, int(checks_bounds))
        try:
            stage = {"module": self.checked(module), "entryPoint": (NULL, WHOLE)}
            info = new("ComputePipelineDescriptor", layout=layout, compute=stage)
            return self.checked(lib.wgpuDeviceCreateComputePipeline(self.device, info))
        finally:
            lib.wgpuShaderModuleRelease(module)
            lib.wgpuPipelineLayoutRelease(layout)

    def poll(self, wait: bool = False) -> None:
        """Runs the callbacks of the work that has ended."""
        self.checked(lib.wgpuDevicePoll(self.device, wait, NULL))
