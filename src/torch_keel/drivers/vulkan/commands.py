"""Reusable command buffers: one for a submission, with its fence and its timestamps, and one for replay."""

from __future__ import annotations

import ctypes
import struct
from functools import partial
from typing import Any

from torch_keel.drivers.vulkan import api
from torch_keel.drivers.vulkan.api import ffi

_COMPUTE, _TRANSFER, _BOTTOM, _HOST = 0x800, 0x1000, 0x2000, 0x4000
_SHADER_READ, _SHADER_WRITE, _TRANSFER_READ, _TRANSFER_WRITE, _HOST_READ = 0x20, 0x40, 0x800, 0x1000, 0x2000
_WRITES = _SHADER_WRITE | _TRANSFER_WRITE
_RESET_TOGETHER = 32  # timestamps. A reset between two of them would add more than a small launch takes
_REGION = struct.Struct("QQQ")


def _pointer(handle: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(api.number(handle))


class Recorder:
    """A command buffer in a pool of its own. The calls on every op's path go straight to the driver."""

    def __init__(self, device: Any, family: int, layout: Any, level: int) -> None:
        self._device = device
        self._pool = api.create("CommandPool", device, api.new("CommandPoolCreateInfo", queueFamilyIndex=family))
        self._buffer = ffi.new("VkCommandBuffer*")
        info = api.new("CommandBufferAllocateInfo", commandPool=self._pool, level=level, commandBufferCount=1)
        try:
            api.call("vkAllocateCommandBuffers", device, info, self._buffer)
        except BaseException:
            Recorder.close(self)
            raise
        handle = self._handle = _pointer(self._buffer[0])
        quick = partial(api.quick_function, device)
        self.bind = api.bound(quick("vkCmdBindPipeline"), handle, 1)
        self.push = api.bound(quick("vkCmdPushConstants"), handle, ctypes.c_uint64(api.number(layout)), 0x20, 0)
        self.dispatch = api.bound(quick("vkCmdDispatch"), handle)

        both = _COMPUTE | _TRANSFER
        self._between = api.new("MemoryBarrier", srcAccessMask=_WRITES)
        self._between.dstAccessMask = _WRITES | _SHADER_READ | _TRANSFER_READ
        self._barrier = api.bound(quick("vkCmdPipelineBarrier"), handle, both)
        self.barrier = api.bound(self._barrier, both, 0, 1, _pointer(self._between), 0, None, 0, None)
        self._kernels = api.new("MemoryBarrier", srcAccessMask=_SHADER_WRITE)
        self._kernels.dstAccessMask = _SHADER_READ | _SHADER_WRITE
        narrow = (handle, _COMPUTE, _COMPUTE, 0, 1, _pointer(self._kernels), 0, None, 0, None)
        self.kernel_barrier = api.bound(quick("vkCmdPipelineBarrier"), *narrow)  # it does not order copies

    def close(self) -> None:
        api.call("vkDestroyCommandPool", self._device, self._pool, ffi.NULL)


class Secondary(Recorder):
    """See `drivers.interface.Reusable`."""

    def __init__(self, device: Any, family: int, layout: Any) -> None:
        super().__init__(device, family, layout, level=1)
        self.reference = _pointer(self._buffer)

    def begin(self) -> None:
        api.call("vkResetCommandPool", self._device, self._pool, 0)
        inheritance, simultaneous = api.new("CommandBufferInheritanceInfo"), 0x4
        info = api.new("CommandBufferBeginInfo", flags=simultaneous, pInheritanceInfo=inheritance)
        api.call("vkBeginCommandBuffer", self._buffer[0], info)

    def end(self) -> None:
        api.call("vkEndCommandBuffer", self._buffer[0])


class Commands(Recorder):
    """See `drivers.interface.Commands`."""

    def __init__(self, device: Any, queue: Any, family: int, layout: Any, stamps: int) -> None:
        super().__init__(device, family, layout, level=0)
        self._queue, self._fence, self._queries, self._slots = queue, ffi.NULL, ffi.NULL, stamps
        try:
            self._fence = api.create("Fence", device, api.new("FenceCreateInfo"))
            if stamps:
                info = api.new("QueryPoolCreateInfo", queryType=2, queryCount=stamps)
                self._queries = api.create("QueryPool", device, info)
        except BaseException:
            self.close()
            raise
        quick = partial(api.quick_function, device)
        self._copy, self._fill = quick("vkCmdCopyBuffer"), quick("vkCmdFillBuffer")
        self._update, self._execute = quick("vkCmdUpdateBuffer"), quick("vkCmdExecuteCommands")
        self._reset_queries, self._stamp = quick("vkCmdResetQueryPool"), quick("vkCmdWriteTimestamp")
        self._query_pool = ctypes.c_uint64(api.number(self._queries))
        self._to_host = api.new("MemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_HOST_READ)
        self._host_barrier = api.bound(self._barrier, _HOST, 0, 1, _pointer(self._to_host), 0, None, 0, None)

        self._begin_info = api.new("CommandBufferBeginInfo", flags=1)
        self._submit_info = api.new("SubmitInfo", commandBufferCount=1, pCommandBuffers=self._buffer)
        self._fences = ffi.new("VkFence*", self._fence)
        fence = ctypes.c_uint64(api.number(self._fence))
        self._status = partial(quick("vkGetFenceStatus", ctypes.c_int), _pointer(device), fence)
        self._to_begin = [
            (name, partial(quick(name, ctypes.c_int), *args))
            for name, *args in (
                ("vkResetCommandPool", _pointer(device), ctypes.c_uint64(api.number(self._pool)), 0),
                ("vkResetFences", _pointer(device), 1, _pointer(self._fences)),
                ("vkBeginCommandBuffer", self._handle, _pointer(self._begin_info)),
            )
        ]
        self._end = partial(quick("vkEndCommandBuffer", ctypes.c_int), self._handle)

    def close(self) -> None:
        api.call("vkDestroyQueryPool", self._device, self._queries, ffi.NULL)
        api.call("vkDestroyFence", self._device, self._fence, ffi.NULL)
        super().close()

    def begin(self) -> None:
        for name, function in self._to_begin:
            if code := function():
                api.check(name, code)

    def update(self, target: ctypes.c_uint64, data: bytes) -> None:
        self._update(self._handle, target, ctypes.c_uint64(0), ctypes.c_uint64(len(data)), data)

    def execute(self, secondary: Secondary) -> None:
        self._execute(self._handle, 1, secondary.reference)

    def copy(self, source: ctypes.c_uint64, start: int, target: ctypes.c_uint64, at: int, size: int) -> None:
        self._copy(self._handle, source, target, 1, _REGION.pack(start, at, size))

    def fill(self, target: ctypes.c_uint64, at: int, size: int, word: int) -> None:
        self._fill(self._handle, target, ctypes.c_uint64(at), ctypes.c_uint64(size), ctypes.c_uint32(word))

    def stamp(self, slot: int) -> None:
        if slot % _RESET_TOGETHER == 0:
            self._reset_queries(self._handle, self._query_pool, slot, min(_RESET_TOGETHER, self._slots - slot))
        self._stamp(self._handle, _BOTTOM, self._query_pool, slot)

    def submit(self) -> None:
        self._host_barrier()
        api.check("vkEndCommandBuffer", self._end())
        api.call("vkQueueSubmit", self._queue, 1, self._submit_info, self._fence)

    def done(self) -> bool:
        return api.check("vkGetFenceStatus", self._status()) == 0

    def wait(self, seconds: float) -> bool:
        return api.call("vkWaitForFences", self._device, 1, self._fences, 1, int(seconds * 1e9)) == 0

    def stamps(self, count: int) -> list[int]:
        ticks, wide_and_wait = ffi.new("uint64_t[]", count), 0x3
        api.call("vkGetQueryPoolResults", self._device, self._queries, 0, count, 8 * count, ticks, 8, wide_and_wait)
        return list(ticks)
