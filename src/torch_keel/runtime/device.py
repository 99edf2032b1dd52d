"""A device, as the layers above see it. Any thread may call it, and it outlives a loss of the GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Collection

from torch_keel.drivers.adapter import Adapter
from torch_keel.drivers.interface import Backend
from torch_keel.drivers.limits import Limits
from torch_keel.lang.symbols import resolved
from torch_keel.plans.plan import Plan
from torch_keel.plans.programs import Programs
from torch_keel.runtime.calls import Free, Place, Resize, Run, Write
from torch_keel.runtime.connection import Connection
from torch_keel.runtime.errors import DeviceLostError
from torch_keel.runtime.gate import Gate
from torch_keel.runtime.launch.arguments import Keep
from torch_keel.runtime.launch.routine import Routine
from torch_keel.runtime.launch.timing import Span
from torch_keel.runtime.recovery.supervisor import Supervisor
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.stored_programs import StoredPrograms
from torch_keel.runtime.stream import transfers
from torch_keel.runtime.stream.stream import COPY_RATE, Moment
from torch_keel.runtime.stream.transfers import Range
from torch_keel.runtime.tuning.tuner import Tuner
from torch_keel.settings import settings

# An upload can wait in the backlog only as a copy. That is cheap for a small one, and worth it while kernels compile.
_SMALL_UPLOAD, _MOST_KEPT = 2**16, 2**26


class Mark:
    """A point in a device's work."""

    def __init__(self, gate: Gate, moment: Moment) -> None:
        self._gate, self._moment = gate, moment

    def _reached(self, connection: Connection, wait: bool) -> bool:
        stream, serial = connection.stream, self._moment.serial
        if stream is self._moment.stream:
            stream.wait_until(serial, interruptible=True) if wait else stream.poll()
        return stream is not self._moment.stream or stream.ended >= serial

    def done(self) -> bool:
        return self._gate.bypass("query", self._reached, False)

    def wait(self) -> None:
        self._gate.bypass("synchronize", self._reached, True)

    def seconds(self) -> float:
        self.wait()
        if self._moment.stream.ended < self._moment.serial:
            raise DeviceLostError("an event was lost with its device")
        return self._moment.time


class Device:
    """Builds the runtime's objects, and turns each request into a call or a question for the gate."""

    def __init__(self, index: int, adapter: Adapter, limits: Limits, backend: Backend) -> None:
        self.index, self.adapter, self.limits, self.name = index, adapter, limits, f"keel:{index}"
        self._programs = Programs(limits, backend.emit, StoredPrograms(limits.target, backend.emit))
        self._supervisor = Supervisor(index, adapter, limits, backend)
        self.gate = Gate(self.name, self._supervisor)
        self.tuner = Tuner(self.gate, self._supervisor.pipelines, self._programs, adapter)
        self.nothing = Storage(index, 0)  # stands for every empty tensor
        self.place(self.nothing)

    def plan(self, name: str) -> Plan:
        return Plan(name, self._programs, self.limits, self.tuner)

    def routine(self, plan: Plan, keep: Keep = lambda value: value) -> Routine:
        return Routine(plan, self._supervisor.pipelines, keep)

    def is_ready(self, routine: Routine) -> bool:
        """Whether a run would not have to wait for its kernels. They start to compile now, if they had not."""
        return self.gate.bypass(routine.name, self._supervisor.compile, routine.pipelines)

    def run(self, run: Run) -> None:
        self.gate.post(run, resolved(run.routine.nbytes, run.sizes), run.routine.seconds)

    def place(self, storage: Storage) -> None:
        self.gate.post(Place(storage), storage.nbytes, 0.0)

    def spoil(self, storages: Collection[Storage], reason: str) -> None:
        """Makes every read of them raise, until they are written whole."""
        self.gate.ask("empty", lambda _: self._supervisor.spoil(storages, (RuntimeError, reason)))

    def discard(self, storage: Storage) -> None:
        """Frees a storage that has no lease."""
        self.gate.post(Free(storage), 0, 0.0)

    def resize(self, storage: Storage, nbytes: int) -> None:
        self.gate.perform(Resize(storage, nbytes))

    def upload(self, storage: Storage, offset: int, address: int, nbytes: int) -> None:
        if nbytes <= _SMALL_UPLOAD:
            if nbytes:
                self.gate.post(Write(storage, offset, ctypes.string_at(address, nbytes)), nbytes, nbytes * COPY_RATE)
        elif settings.recover or (nbytes <= _MOST_KEPT and self._supervisor.pipelines.are_busy):
            call = Write(storage, offset, bytearray(nbytes))
            transfers.move(Range.of(*call).address, address, nbytes)
            self.gate.post(call, nbytes, nbytes * COPY_RATE)
        else:
            self.gate.wait("copy_", Connection.upload, Range(storage, offset, address, nbytes))

    def download(self, storage: Storage, offset: int, address: int, nbytes: int) -> None:
        if nbytes:
            self.gate.wait("copy_", self._supervisor.download, Range(storage, offset, address, nbytes))
            self.tuner.after_wait()

    def synchronize(self) -> None:
        self.gate.wait("synchronize", lambda connection: connection.stream.synchronize(interruptible=True))
        self.tuner.after_wait()

    def idle(self) -> bool:
        def drained(connection: Connection) -> bool:
            connection.stream.submit()
            connection.stream.poll()
            return not connection.stream.in_flight

        return self.gate.wait("query", drained)

    def mark(self) -> Mark:
        def record(connection: Connection) -> Moment:
            moment = connection.stream.mark()
            connection.stream.submit()
            return moment

        return Mark(self.gate, self.gate.ask("record", record))

    def allocated(self) -> int:
        """The same as in `memory_stats`, without its walk over every block."""
        return self.gate.ask("memory_allocated", lambda connection: connection.allocator.allocated)

    def memory_stats(self) -> dict[str, int]:
        def read(connection: Connection) -> dict[str, int]:
            allocator, counts = connection.allocator, self._supervisor.counts
            return {
                "allocated": allocator.allocated,
                "peak_allocated": allocator.peak_allocated,
                "reserved": allocator.reserved("device"),
                "peak_reserved": allocator.peak_reserved,
                "spilled": allocator.held("host"),
                "host_reserved": allocator.reserved("host"),
                "budget": allocator.budget("device"),
                "slabs": allocator.slab_count(),
                "storages": len(allocator.storages()),
                "spills": counts["spills"],
                "launches": counts["launches"] + connection.stream.batch.launches,
                "submissions": counts["submissions"],
            }

        return self.gate.ask("memory_stats", read)

    def reset_peaks(self) -> None:
        self.gate.ask("reset_peak_memory_stats", lambda connection: connection.allocator.reset_peaks())

    def empty_cache(self) -> None:
        self.gate.ask("empty_cache", lambda connection: connection.allocator.release_all())

    def start_profile(self) -> None:
        self.gate.ask("profile", self._supervisor.set_profile, [])

    def stop_profile(self) -> list[Span]:
        return self.gate.ask("profile", self._supervisor.set_profile, None) or []

    def finish(self) -> None:
        """At exit: ends the work in flight, saves the caches, and keeps other threads out from now on."""
        self.tuner.finish()
        self.gate.finish()
