"""Runs a warm routine from recorded commands, so that the host does nothing for each launch.

Every recorded launch reads its arguments from one buffer on the GPU, which the command just before it rewrites. So one
recording serves any storages, and any number of runs in flight.
"""

from __future__ import annotations

import itertools
import struct
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_keel.drivers.errors import DriverMemoryError
from torch_keel.drivers.interface import MOST_UPDATED, Allocation, Driver, Reusable
from torch_keel.drivers.limits import Limits
from torch_keel.lang.symbols import resolved
from torch_keel.runtime.launch import arguments
from torch_keel.runtime.launch.launcher import Launcher
from torch_keel.runtime.launch.routine import Launch, Routine, Run
from torch_keel.runtime.launch.timing import SHORT
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.stream.batch import MOST_LAUNCHES
from torch_keel.runtime.stream.stream import Stream

_MOST_WARM_UPS = 16  # runs; a launch whose time is still unknown after them is left to the launcher
_CHUNK = 1 / 2  # of a submission's budget


class _Address(NamedTuple):
    """Takes the place of an address that each run supplies."""

    slot: int
    offset: int = 0

    def __add__(self, offset: Any) -> _Address:
        return _Address(self.slot, self.offset + offset)


class _Late(NamedTuple):
    """Takes the place of one of a run's late numbers."""

    number: int


def _bytes_of(launch: Launch) -> int:
    return arguments.bytes_in_memory(launch.form, launch.program)


class _Chunk:
    """Consecutive launches in one reusable command buffer, and the arguments that they read."""

    def __init__(self, launches: list[Launch], seconds: float, commands: Reusable, address: int) -> None:
        self.launches, self.seconds, self.commands, self._address = launches, seconds, commands, address
        self.faults: list[tuple[int, Launch]] = []  # each with the word that says where it reports
        self._data = bytearray()
        self._addresses: list[tuple[int, int, int]] = []  # word, slot, offset
        self._late: list[tuple[Callable[..., None], int, int]] = []  # what packs it, its byte, its number

    def record(self, limits: Limits, slots: int) -> None:
        commands, bases = self.commands, [_Address(slot) for slot in range(slots)]
        commands.begin()
        for launch in self.launches:
            form, groups = launch.form, resolved(launch.groups, ())
            if launch.waits and launch is not self.launches[0]:
                commands.kernel_barrier()
            late = map(_Late, itertools.count(launch.first_late))
            address = self._write(form, arguments.fill(form, bases, late, (), self._write))  # type: ignore[arg-type]
            start = address - self._address
            commands.bind(launch.pipeline.handle)
            data = bytes(self._data[start : start + form.size])
            arguments.dispatch(commands, limits, True, data, address, 0, groups)
            if launch.program.faults:
                self.faults.append(((start + form.size) // 8 - 1, launch))
        commands.end()
        self.words = np.frombuffer(self._data, np.uint64)
        places, self._slots, offsets = np.array(self._addresses, np.int64).reshape(-1, 3).T.copy()
        self._places, self._offsets = places, offsets.view(np.uint64)  # one that is negative wraps round

    def _write(self, form: arguments.Form, values: arguments.Values) -> int:
        start = len(self._data)
        for place, (at, value) in enumerate(zip(form.starts(), values)):
            if isinstance(value, _Address):
                self._addresses.append(((start + at) // 8, *value))
            elif isinstance(value, _Late):
                self._late.append((struct.Struct(form.codes[place]).pack_into, start + at, value.number))
        self._data += form.pack(*(0 if isinstance(each, tuple) else each for each in values)) + bytes(-form.size % 8)
        return self._address + start

    def fill(self, bases: np.ndarray, late: Sequence[float]) -> None:
        self.words[self._places] = bases[self._slots] + self._offsets
        for pack, at, number in self._late:
            pack(self._data, at, late[number])


class _Recording:
    """A routine's chunks, and between them the launches that are too long for one."""

    def __init__(self) -> None:
        self.warm_ups = 0
        self.pieces: list[_Chunk | Launch] = []


class Replayer:
    """Records routines whose kernels have the indirect lowering, and replays them."""

    def __init__(self, driver: Driver, stream: Stream, launcher: Launcher, limits: Limits) -> None:
        self._driver, self._stream, self._launcher, self._limits = driver, stream, launcher, limits
        self._buffer: Allocation | None = None
        self._spare: deque[Reusable] = deque()  # finalizers append here

    def is_ready(self, routine: Routine) -> bool:
        """Makes the routine's recording, once it is warm."""
        if routine.recording is None:
            routine.recording = _Recording()
        return bool(routine.recording.pieces) or self._record(routine, routine.recording)

    def replay(self, run: Run, storages: Sequence[Storage], bases: Sequence[int]) -> float:
        """Gives the estimated seconds."""
        recording, words, total = run.routine.recording, np.array(bases, np.uint64), 0.0
        for piece in recording.pieces:
            if type(piece) is _Chunk and piece.seconds <= self._stream.pace.budget:
                piece.fill(words, run.late)
                self._replay(run, piece, recording)
                total += piece.seconds
                continue
            for launch in piece.launches if type(piece) is _Chunk else (piece,):
                total += self._launcher.launch(run, launch, storages, bases, plain=True)
            if type(piece) is Launch and self._is_short(piece, self._seconds(piece), margin=2):
                run.routine.recording = None  # a busy or cold GPU had made it seem long
        return total

    def _replay(self, run: Run, chunk: _Chunk, recording: _Recording) -> None:
        stream = self._stream
        assert self._buffer
        stream.make_room(chunk.seconds, len(chunk.launches))
        for number, (word, launch) in enumerate(chunk.faults):
            chunk.words[word] = stream.report(run, launch.op, launch.origin, launch.program, number)
        if stream.batch.launches:
            stream.barriers.full()  # an earlier chunk may still be reading the buffer
        stream.batch.commands.update(self._buffer.buffer, chunk.words.tobytes())
        stream.barriers.full()
        stream.execute(chunk.commands, recording)
        stream.recorded(chunk.seconds, len(chunk.launches))

    def _seconds(self, launch: Launch) -> float | None:
        return launch.seconds(resolved(launch.work, ()))

    def _is_short(self, launch: Launch, seconds: float | None, margin: int = 1) -> bool:
        is_brief = seconds is not None and margin * seconds <= SHORT * self._stream.pace.budget
        return is_brief and _bytes_of(launch) <= MOST_UPDATED

    def _record(self, routine: Routine, recording: _Recording) -> bool:
        recording.warm_ups += 1
        if recording.warm_ups == 1 or not all(pipeline.has_run for pipeline in routine.pipelines):
            return False
        times = [self._seconds(launch) for launch in routine.launches]
        if None in times and recording.warm_ups <= _MOST_WARM_UPS:
            return False
        try:
            buffer = self._buffer = self._buffer or self._driver.allocate(MOST_UPDATED, "device")
        except DriverMemoryError:
            return False
        pieces: list[_Chunk | Launch] = []
        for launches, seconds in self._grouped(routine.launches, times):
            if seconds is None:
                pieces += launches
                continue
            if (commands := self._spare.pop() if self._spare else self._driver.reusable()) is None:
                return False
            weakref.finalize(recording, self._spare.append, commands)
            pieces.append(chunk := _Chunk(launches, seconds, commands, buffer.address))
            chunk.record(self._limits, routine.operands + len(routine.allocations))
        recording.pieces = pieces
        return True

    def _grouped(self, launches: list[Launch], times: list[float | None]) -> list[tuple[list[Launch], float | None]]:
        """The launches of each chunk, with their time; or a launch that is left out, with None."""
        groups: list[tuple[list[Launch], float | None]] = []
        size = 0
        for launch, seconds in zip(launches, times):
            members, total = groups[-1] if groups else ([], None)
            size += _bytes_of(launch)
            if seconds is None or not self._is_short(launch, seconds):
                groups.append(([launch], None))
            elif (
                total is not None
                and len(members) < MOST_LAUNCHES // 2
                and size <= MOST_UPDATED
                and total + seconds <= _CHUNK * self._stream.pace.budget
            ):
                groups[-1] = [*members, launch], total + seconds
            else:
                groups.append(([launch], seconds))
                size = _bytes_of(launch)
        return groups
