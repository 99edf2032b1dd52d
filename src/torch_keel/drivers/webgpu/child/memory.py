"""The allocations by their numbers, and copies between any two addresses."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from torch_keel.drivers.errors import DriverMemoryError
from torch_keel.drivers.webgpu.child.api import Handle, lib
from torch_keel.drivers.webgpu.child.gpu import HOST_SLAB, SLAB, Gpu
from torch_keel.drivers.webgpu.child.submissions import Submissions
from torch_keel.drivers.webgpu.messages import LOW_WORD
from torch_keel.drivers.webgpu.shader import OWN_BINDINGS

_MOST_GROUPS = 1024
_RELAY = 2**21  # bytes. WebGPU has no copy within one buffer, so that goes through another
_SETTERS, _MOST_SETTING = 64, 32  # invocations in a workgroup, and workgroups: any device can launch so few
_SET = struct.Struct("4I")
_SET_BITS = f"""
struct Pushed {{ first: u32, end: u32, kept: u32, bits: u32 }}
var<immediate> pushed: Pushed;
@group(0) @binding({OWN_BINDINGS}) var<storage, read_write> slab: array<u32>;
@compute @workgroup_size({_SETTERS}) fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
  for (var i = pushed.first + id.x; i < pushed.end; i += {_SETTERS * _MOST_SETTING}u) {{
    slab[i] = (slab[i] & pushed.kept) | pushed.bits;
  }}
}}"""


class Memory:
    """Slabs are released and never destroyed, so work that is in flight keeps them alive."""

    def __init__(self, gpu: Gpu, submissions: Submissions, shared: memoryview) -> None:
        self._gpu, self._submissions, self._shared = gpu, submissions, shared
        self.slabs: dict[int, Handle] = {0: gpu.buffer(_RELAY, SLAB)}  # it is also bound for an operand with no bytes
        self._groups: dict[tuple[int, ...], Handle] = {}
        self._updates: dict[int, memoryview] = {0: shared}
        self._scratch: dict[int, int] = {}  # the sizes of the slabs whose numbers are negative
        self._set_bits = gpu.pipeline(_SET_BITS, OWN_BINDINGS + 1, _SET.size)

    def allocate(self, number: int, size: int, on_host: bool) -> None:
        if on_host and "MappablePrimaryBuffers" not in self._gpu.features:
            raise DriverMemoryError("kernels cannot reach host memory")
        self.slabs[number] = self._gpu.buffer(size, HOST_SLAB if on_host else SLAB)

    def release(self, *numbers: int) -> None:
        self._forget_groups()
        for number in numbers:
            lib.wgpuBufferRelease(self.slabs.pop(number))
            self._updates.pop(number, None)
            self._scratch.pop(number, None)

    def release_scratch(self) -> None:
        self.release(*self._scratch)

    def scratch(self, index: int, size: int) -> int:
        """The number of a slab of the driver's own, which has at least that size."""
        number = -1 - index
        if self._scratch.get(number, 0) < size:
            self.release(*self._scratch.keys() & {number})
            try:
                self.allocate(number, size, on_host=False)
            except DriverMemoryError:
                self.allocate(number, size, on_host=True)
            self._scratch[number] = size
        return number

    def group(self, numbers: tuple[int, ...]) -> Handle:
        """Binds whole slabs, so that few groups serve every launch. It lasts until the next call."""
        if numbers not in self._groups:
            if len(self._groups) == _MOST_GROUPS:
                self._forget_groups()
            self._groups[numbers] = self._gpu.group([*self._submissions.own_bindings, *map(self.slabs.get, numbers)])
        return self._groups[numbers]

    def _forget_groups(self) -> None:
        while self._groups:
            lib.wgpuBindGroupRelease(self._groups.popitem()[1])

    def arguments(self, address: int, size: int) -> memoryview:
        """A record or a table, from the shared memory or from an update."""
        start = address & LOW_WORD
        return self._updates[address >> 32][start : start + size]

    # Commands

    def update(self, target: int, data: bytes) -> None:
        self._updates[target >> 32] = memoryview(data)

    def fill(self, target: int, size: int, word: int, kept: int = 0) -> None:
        first = (target & LOW_WORD) // 4
        pushed, group = _SET.pack(first, first + size // 4, kept, word), self.group((target >> 32,))
        self._submissions.dispatch(self._set_bits, group, pushed, min(_MOST_SETTING, -(-size // 4 // _SETTERS)), 1)

    def _patch(self, target: int, data: Sequence[int]) -> None:
        """Writes part of one word, which no copy can."""
        if data:
            shift, ones = 8 * (target % 4), (1 << 8 * len(data)) - 1
            self.fill(target - target % 4, 4, int.from_bytes(data, "little") << shift, LOW_WORD ^ ones << shift)

    def copy(self, source: int, target: int, size: int) -> None:
        submissions, start, at = self._submissions, source & LOW_WORD, target & LOW_WORD
        if source == start:
            data = self._shared[source : source + size]
            head = min(size, -target % 4)
            tail = size - (size - head) % 4
            submissions.upload(data[head:tail], self.slabs[target >> 32], at + head)
            self._patch(target, data[:head])
            self._patch(target + tail, data[tail:])
        elif target == at:
            submissions.download(self.slabs[source >> 32], start, size, target)
        else:
            self._copy_words(source, target, size + -size % 4)

    def _copy_words(self, source: int, target: int, size: int) -> None:
        copy, slab, start, at = self._submissions.copy, self.slabs[source >> 32], source & LOW_WORD, target & LOW_WORD
        if source >> 32 != target >> 32:
            return copy(slab, start, self.slabs[target >> 32], at, size)
        for done in range(0, size, _RELAY):
            copy(slab, start + done, self.slabs[0], 0, part := min(_RELAY, size - done))
            copy(self.slabs[0], 0, slab, at + done, part)
