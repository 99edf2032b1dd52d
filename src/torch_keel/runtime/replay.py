"""Runs a warm plan from recorded command buffers, so that the host does nothing for each launch.

Every recorded launch reads its addresses from one block of GPU memory, which the command just before it rewrites.
So one recording serves any storages, and any number of runs in flight.
"""

from __future__ import annotations

import struct
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_keel.drivers.errors import DriverMemoryError
from torch_keel.drivers.vulkan.commands import MOST_UPDATED, Secondary
from torch_keel.drivers.vulkan.driver import Allocation, Driver
from torch_keel.plans.plan import Block, Plan, Step
from torch_keel.runtime.batch import MOST_LAUNCHES
from torch_keel.runtime.launcher import Launcher
from torch_keel.runtime.pace import WORTH_TIMING
from torch_keel.runtime.storage import Storage
from torch_keel.runtime.stream import Stream

_MOST_WARM_UPS = 16  # runs; a step whose time is still unknown after them is left to the launcher
_SHORT, _CHUNK = 1 / 8, 1 / 2  # shares of a submission's time. The launcher keeps timing a step that is not short


def _bytes_of(step: Step) -> int:
    return sum(block.size + 8 for block in (step.block, *(table for _, table in step.block.tables)))


def _waves(steps: list[Step]) -> list[list[Step]]:
    """Each step goes in the first wave after all those that it depends on, so that barriers are few.

    It compares byte ranges, since one storage may hold many buffers.
    """
    waves: list[list[Step]] = []
    touched: dict[int, list[tuple[int, int, bool, int]]] = defaultdict(list)
    for step in steps:
        mine = [(view, False) for view in step.views] + [(view, True) for view in step.written_views]
        ranges = [(view.slot, view.offset, view.offset + view.span, writes) for view, writes in mine]
        wave = 0
        for slot, start, end, writes in ranges:
            for at, to, wrote, earlier in touched[slot]:
                if (writes or wrote) and start < to and at < end:
                    wave = max(wave, earlier + 1)
        for slot, start, end, writes in ranges:
            touched[slot].append((start, end, writes, wave))
        if wave == len(waves):
            waves.append([])
        waves[wave].append(step)
    return waves


class _Chunk:
    """Consecutive steps in one command buffer, and the contents of the block that they read."""

    def __init__(self, commands: Secondary, launcher: Launcher, address: int, timed: list[tuple[Step, float]]) -> None:
        self.commands, self._address = commands, address
        self.steps, self.seconds = [step for step, _ in timed], sum(seconds for _, seconds in timed)
        self.reads = list({slot for step in self.steps for slot in step.reads})
        self.writes = list({slot for step in self.steps for slot in step.writes})
        self.faults: list[tuple[int, Step]] = []  # each with the word that says where it reports
        self._data = bytearray()
        self._regions: list[tuple[int, int, int]] = []  # word, slot, offset
        self._late: list[tuple[Any, int, int, Any]] = []

        commands.begin()
        for wave, steps in enumerate(_waves(self.steps)):
            if wave:
                commands.kernel_barrier()
            for step in steps:
                values, start = self._add(step.block)
                commands.bind(step.program.pipeline)
                launcher.dispatch(commands, step.block, values, 0, step.groups, address + start)
                if step.program.faults:
                    self.faults.append(((start + step.block.size) // 8 - 1, step))
        commands.end()
        self.words = np.frombuffer(self._data, np.int64)
        self._words, self._slots, self._offsets = np.array(self._regions, np.int64).reshape(-1, 3).T.copy()

    def _add(self, block: Block) -> tuple[list[Any], int]:
        values = block.values.copy()
        for place, table in block.tables:
            values[place] = self._address + self._add(table)[1]
        start = len(self._data)
        self._data += block.pack(*values) + bytes(-block.size % 8)
        places = [start + place for place in block.places()]
        self._regions += [(places[place] // 8, slot, offset) for place, slot, offset, _ in block.regions]
        for place, source, convert in block.late:
            self._late.append((struct.Struct(block.codes[place]).pack_into, places[place], source, convert))
        return values, start

    def fill(self, bases: Any, late: Sequence[Any]) -> None:
        self.words[self._words] = bases[self._slots] + self._offsets
        for pack, place, source, convert in self._late:
            pack(self._data, place, convert(late[source]))


class _Recording:
    """A plan's chunks, and between them the steps that are too long for one.

    It stands in the log of each submission that holds a chunk, so it lives until the GPU has finished with them.
    """

    reads = writes = ()

    def __init__(self, name: str, era: int) -> None:
        self.name, self.era = name, era
        self.overwritten: dict[int, int] = {}
        self.warm_ups = 0
        self.pieces: list[_Chunk | Step] = []
        self.left_out: list[Step] = []


class Replayer:
    def __init__(self, driver: Driver, stream: Stream, launcher: Launcher) -> None:
        self._driver, self._stream, self._launcher = driver, stream, launcher
        self._block: Allocation | None = None
        self._spare: deque[Secondary] = deque()  # finalizers append here

    def run(self, plan: Plan, storages: list[Storage], offsets: list[int], late: Sequence[Any]) -> None:
        stream, recording = self._stream, plan.recording
        if recording is None or recording.era != stream.era:
            recording = plan.recording = _Recording(plan.name, stream.era)
        addresses: list[Any] = [storage.address for storage in storages]
        usual = stream.profile is None and None not in addresses
        if not (usual and (recording.pieces or self._record(plan, recording))):
            self._launcher.run(plan, storages, offsets, late)
            return
        bases = (np.array(addresses, np.uint64) + np.array(offsets, np.uint64)).view(np.int64)
        stream.batch.log.append((plan, storages))
        for piece in recording.pieces:
            if type(piece) is _Chunk and piece.seconds <= stream.pace.budget:
                piece.fill(bases, late)
                self._replay(plan, piece, storages)
            else:
                for step in piece.steps if type(piece) is _Chunk else (piece,):
                    self._launcher.launch(plan, step, storages, offsets, late)
        if any(self._is_short(step, self._seconds(step), margin=2) for step in recording.left_out):
            plan.recording = None  # a busy or cold GPU had made it seem long

    def _replay(self, plan: Plan, chunk: _Chunk, storages: list[Storage]) -> None:
        stream = self._stream
        assert self._block
        stream.make_room(chunk.seconds)
        if stream.batch.launches + len(chunk.steps) > MOST_LAUNCHES:
            stream.submit()
        batch = stream.batch
        batch.log.append((plan.recording, ()))
        for number, (word, step) in enumerate(chunk.faults):
            chunk.words.view(np.uint64)[word] = stream.report(plan, storages, step.program, step, number)
        if batch.launches:
            stream.barrier()  # an earlier chunk may still be reading the block
        batch.commands.update(self._block.buffer, chunk.words.tobytes())
        stream.barrier()
        batch.commands.execute(chunk.commands)
        stream.bound, epoch = None, stream.epoch
        for slot in chunk.reads:
            storages[slot].used = epoch
        for slot in chunk.writes:
            storages[slot].used = storages[slot].written = epoch
        batch.launches += len(chunk.steps) - 1
        stream.recorded(chunk.seconds)

    def _seconds(self, step: Step) -> float | None:
        """None while the launcher is still learning a step's time."""
        if step.samples > 1:
            return step.estimate
        seconds = self._stream.pace.estimate(step, step.program, step.groups)
        return seconds if seconds <= WORTH_TIMING or step.varies else None

    def _is_short(self, step: Step, seconds: float | None, margin: int = 1) -> bool:
        is_brief = seconds is not None and margin * seconds <= _SHORT * self._stream.pace.budget
        return is_brief and _bytes_of(step) <= MOST_UPDATED

    def _record(self, plan: Plan, recording: _Recording) -> bool:
        recording.warm_ups += 1
        if recording.warm_ups == 1 or not all(step.program.pipeline and step.program.has_run for step in plan.steps):
            return False
        times = [self._seconds(step) for step in plan.steps]
        if None in times and recording.warm_ups <= _MOST_WARM_UPS:
            return False
        try:
            block = self._block = self._block or self._driver.allocate(MOST_UPDATED, "device")
        except DriverMemoryError:
            return False
        for group in self._grouped(plan.steps, times):
            if isinstance(group, Step):
                recording.pieces.append(group)
                recording.left_out.append(group)
                continue
            commands = self._spare.pop() if self._spare else self._driver.secondary()
            weakref.finalize(recording, self._spare.append, commands)
            recording.pieces.append(_Chunk(commands, self._launcher, block.address, group))
        return True

    def _grouped(self, steps: list[Step], times: list[float | None]) -> list[Any]:
        budget = self._stream.pace.budget
        groups: list[Any] = []
        size, total = 0, 0.0
        for step, seconds in zip(steps, times):
            if seconds is None or not self._is_short(step, seconds):
                groups.append(step)
                continue
            size, total = size + _bytes_of(step), total + seconds
            is_open = groups and isinstance(groups[-1], list) and len(groups[-1]) < MOST_LAUNCHES // 2
            if not is_open or size > MOST_UPDATED or total > _CHUNK * budget:
                groups.append([])
                size, total = _bytes_of(step), seconds
            groups[-1].append((step, seconds))
        return groups
