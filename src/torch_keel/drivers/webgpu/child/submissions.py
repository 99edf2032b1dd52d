"""Fills wgpu's submissions, and carries bytes between them and the shared memory.

wgpu has no lasting maps. So what the GPU reads from the host is copied through a chunk as it is recorded, and what it
writes for the host is copied out of a chunk when its submission has ended.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch_keel.drivers.errors import DriverLostError
from torch_keel.drivers.webgpu.child import api
from torch_keel.drivers.webgpu.child.api import NULL, Handle, ffi, lib
from torch_keel.drivers.webgpu.child.gpu import COPY_FROM, COPY_TO, MAP_READ, MAP_WRITE, SLAB, Gpu

_CHUNK = 2**20
_CHUNKS = 24  # each way. They are all made at the start, since a device that is full is still expected to work
_NOTES = 8 * _CHUNK
_REPORT, _REPORTS = 32, 1024  # the bytes of a fault's code and numbers, and how many a submission has room for
_SUCCESS = 1

Receiver = Callable[[Any], None]  # it is given a buffer of bytes, which lasts only for the call


class _Submission:
    """It has ended when wgpu has made every call back that it owes."""

    def __init__(self) -> None:
        self.chunks: dict[int, list[Handle]] = {MAP_WRITE: [], MAP_READ: []}
        self.filled = {MAP_WRITE: _CHUNK, MAP_READ: _CHUNK}  # of the last chunk
        self.downloads: list[tuple[Handle, int, int, Receiver]] = []
        self.owed = 1
        self.handle: Any = None
        self.then: Callable[[], None] | None = None


class Submissions:
    """One is always being recorded. It is sent early if it runs out of room."""

    def __init__(self, gpu: Gpu, shared: memoryview) -> None:
        self._gpu, self._shared = gpu, shared
        self.own_bindings = gpu.buffer(_NOTES, SLAB), gpu.buffer(_REPORTS * _REPORT, SLAB)
        self._free = {
            MAP_WRITE: [gpu.buffer(_CHUNK, MAP_WRITE | COPY_FROM, is_mapped=True) for _ in range(_CHUNKS)],
            MAP_READ: [gpu.buffer(_CHUNK, MAP_READ | COPY_TO) for _ in range(_CHUNKS)],
        }
        self.in_flight: deque[_Submission] = deque()
        self._problem = ""
        self._on_map = ffi.callback("WGPUBufferMapCallback", self._called_back)
        self._on_done = ffi.callback("WGPUQueueWorkDoneCallback", self._called_back)
        self._begin()

    def _begin(self) -> None:
        self._current, self._notes, self._reports = _Submission(), bytearray(), dict[int, int]()
        self._encoder, self._pass = lib.wgpuDeviceCreateCommandEncoder(self._gpu.device, NULL), None

    # Recording

    def encoder(self) -> Handle:
        """For commands other than launches."""
        if self._pass:
            lib.wgpuComputePassEncoderEnd(self._pass)
            lib.wgpuComputePassEncoderRelease(self._pass)
            self._pass = None
        return self._encoder

    def begin_pass(self, info: Any = NULL) -> Handle:
        self._pass = lib.wgpuCommandEncoderBeginComputePass(self.encoder(), info)
        return self._pass

    def compute_pass(self) -> Handle:
        return self._pass or self.begin_pass()

    def dispatch(self, pipeline: Handle, group: Handle, pushed: bytes, columns: int, rows: int) -> None:
        """wgpu puts a barrier between launches that share a buffer."""
        run = self.compute_pass()
        lib.wgpuComputePassEncoderSetPipeline(run, pipeline)
        lib.wgpuComputePassEncoderSetBindGroup(run, 0, group, 0, NULL)
        lib.wgpuComputePassEncoderSetImmediates(run, 0, pushed, len(pushed))
        lib.wgpuComputePassEncoderDispatchWorkgroups(run, columns, rows, 1)

    def copy(self, source: Handle, start: int, target: Handle, at: int, size: int) -> None:
        lib.wgpuCommandEncoderCopyBufferToBuffer(self.encoder(), source, start, target, at, size)

    def make_room(self) -> None:
        """For one launch's notes and report, or one more chunk."""
        most_chunks = max(map(len, self._current.chunks.values()))
        if len(self._notes) > _NOTES // 8 or len(self._reports) == _REPORTS or most_chunks > _CHUNKS // 2:
            self.send()

    def note(self, data: bytes | memoryview) -> int:
        """Where the kernels of this submission will find the bytes."""
        start = len(self._notes)
        self._notes += data
        self._notes += bytes(-len(self._notes) % 8)
        return start

    def report(self, address: int) -> int:
        """Where a kernel is to report a fault, for it to reach that address in the shared memory."""
        return self._reports.setdefault(address, len(self._reports) * _REPORT)

    def _pieces(self, way: int, size: int, may_send: bool) -> Iterator[tuple[Handle, int, int, int]]:
        """A chunk, a place in it, the bytes before this piece, and the piece's size."""
        done = 0
        while done < size:
            if self._current.filled[way] == _CHUNK:
                if may_send:
                    self.make_room()
                while not self._free[way]:
                    self.poll(wait=True)
                self._current.chunks[way].append(self._free[way].pop())
                self._current.filled[way] = 0
            at = self._current.filled[way]
            part = min(size - done, _CHUNK - at)
            self._current.filled[way] += part + -part % _REPORT  # so that no report lies across two chunks
            yield self._current.chunks[way][-1], at, done, part
            done += part

    def upload(self, data: memoryview, target: Handle, start: int, encoder: Handle = None) -> None:
        """Whole words, as in every copy."""
        for chunk, at, done, size in self._pieces(MAP_WRITE, len(data), may_send=not encoder):
            ffi.memmove(lib.wgpuBufferGetMappedRange(chunk, at, size), data[done:], size)
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder or self.encoder(), chunk, at, target, start + done, size)

    def download(self, source: Handle, start: int, size: int, address: int) -> None:
        """Any bytes, to the shared memory."""
        skip = start % 4
        for chunk, at, done, part in self._pieces(MAP_READ, (skip + size + 3) // 4 * 4, may_send=True):
            first, end = max(done - skip, 0), min(done + part - skip, size)

            def receive(data: Any, first: int = first, end: int = end, lead: int = skip * (not done)) -> None:
                self._shared[address + first : address + end] = data[lead : lead + end - first]

            self.copy(source, start - skip + done, chunk, at, part)
            self._current.downloads.append((chunk, at, part, receive))

    def _download_reports(self) -> None:
        addresses = list(self._reports)
        for chunk, at, done, part in self._pieces(MAP_READ, len(addresses) * _REPORT, may_send=False):

            def receive(data: Any, done: int = done) -> None:
                for address, start in zip(addresses[done // _REPORT :], range(0, len(data), _REPORT)):
                    if any(data[start : start + 4]):  # it has a code
                        self._shared[address : address + _REPORT] = data[start : start + _REPORT]

            self.copy(self.own_bindings[1], done, chunk, at, part)
            self._current.downloads.append((chunk, at, part, receive))

    # Sending and ending

    def send(self, then: Callable[[], None] | None = None) -> None:
        """`then` is called once all that has been recorded has ended, and its downloads have arrived."""
        gpu, submission, encoders = self._gpu, self._current, [self.encoder()]
        if self._notes or self._reports:
            encoders.insert(0, before := lib.wgpuDeviceCreateCommandEncoder(gpu.device, NULL))
            self.upload(memoryview(self._notes), self.own_bindings[0], 0, before)
            if self._reports:
                lib.wgpuCommandEncoderClearBuffer(before, self.own_bindings[1], 0, len(self._reports) * _REPORT)
                self._download_reports()
        for chunk in submission.chunks[MAP_WRITE]:
            lib.wgpuBufferUnmap(chunk)
        finished = [lib.wgpuCommandEncoderFinish(encoder, NULL) for encoder in encoders]
        lib.wgpuQueueSubmit(gpu.queue, len(finished), gpu.checked(finished))  # it aborts if they have an error
        for encoder, commands in zip(encoders, finished):
            lib.wgpuCommandBufferRelease(commands)
            lib.wgpuCommandEncoderRelease(encoder)

        submission.handle, submission.then = ffi.new_handle(submission), then
        submission.owed += sum(map(len, submission.chunks.values()))
        self.in_flight.append(submission)
        how = {"mode": api.ON_POLL, "userdata1": submission.handle}
        for way, chunks in submission.chunks.items():
            for chunk in chunks:
                lib.wgpuBufferMapAsync(chunk, way, 0, _CHUNK, {**how, "callback": self._on_map})
        lib.wgpuQueueOnSubmittedWorkDone(gpu.queue, {**how, "callback": self._on_done})
        self._begin()

    def _called_back(self, status: int, message: Any, handle: Any, _: object) -> None:
        ffi.from_handle(handle).owed -= 1
        if status != _SUCCESS:
            self._problem = self._problem or api.text(message) or f"status {status}"

    def poll(self, wait: bool = False) -> None:
        self._gpu.poll(wait)
        if self._problem:
            raise DriverLostError(self._problem)
        while self.in_flight and not self.in_flight[0].owed:
            submission = self.in_flight.popleft()
            for chunk, at, size, receive in submission.downloads:
                receive(memoryview(ffi.buffer(lib.wgpuBufferGetConstMappedRange(chunk, at, size), size)))
            for chunk in submission.chunks[MAP_READ]:
                lib.wgpuBufferUnmap(chunk)
            for way, chunks in submission.chunks.items():
                self._free[way] += chunks
            submission.handle = None
            if submission.then:
                submission.then()
