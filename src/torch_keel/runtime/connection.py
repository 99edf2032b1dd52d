"""Everything that belongs to one opening of a device, and goes when that is lost."""

from __future__ import annotations

import ctypes
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch_keel.drivers.limits import Limits
from torch_keel.drivers.vulkan.driver import Driver
from torch_keel.plans.plan import Plan
from torch_keel.plans.programs import Programs
from torch_keel.runtime import transfers
from torch_keel.runtime.allocator import Memory
from torch_keel.runtime.faults import Faults
from torch_keel.runtime.journal import Journal
from torch_keel.runtime.launcher import Launcher, revive
from torch_keel.runtime.pace import Pace
from torch_keel.runtime.replay import Replayer
from torch_keel.runtime.storage import Storage
from torch_keel.runtime.stream import Stream
from torch_keel.runtime.transfers import Range


class Connection:
    """Its methods `place`, `free`, `run` and `write` are the events that a journal repeats."""

    def __init__(
        self, driver: Driver, limits: Limits, programs: Programs, faults: Faults, counts: Counter[str]
    ) -> None:
        self.driver, self._faults = driver, faults
        self.stream = Stream(driver, limits, Pace(limits), faults, counts)
        self.memory = Memory(driver, self.stream, limits, counts)
        self.launcher = Launcher(driver, self.stream, self.memory, programs, limits)
        self._replayer = Replayer(driver, self.stream, self.launcher)
        self.place, self.free = self.memory.place, self.memory.free

    def run(self, plan: Plan, storages: list[Storage], offsets: list[int], late: Sequence[Any]) -> None:
        made = storages[plan.operands :]
        try:
            for storage in made:
                self.place(storage, storages)
            (self._replayer if plan.indirect else self.launcher).run(plan, storages, offsets, late)
        except BaseException:
            for storage in made:
                self.free(storage)
            raise
        for slot in plan.scratch:
            self.free(storages[slot])

    def upload(self, what: Range) -> None:
        revive(self.memory, what.storage, what.nbytes == what.storage.nbytes, "copy_")
        transfers.upload(self.stream, what)

    def write(self, storage: Storage, offset: int, data: Any) -> None:
        self.upload(Range(storage, offset, ctypes.addressof(data), len(data)))

    def snapshot(self) -> Journal:
        self.stream.synchronize()
        started = time.perf_counter()
        copies = [(storage, (ctypes.c_char * storage.nbytes)(), storage.spoiled) for storage in self.memory.storages()]
        transfers.download(self.stream, (Range(each, 0, ctypes.addressof(data), len(data)) for each, data, _ in copies))
        self.stream.journal_position = self.stream.batch.journal_position = 0
        return Journal(copies, time.perf_counter() - started)

    def restore(self, device: Any, journal: Journal, suspect: int, caution: float) -> None:
        """Repeats the journal on a new device. From event `suspect` on, submissions are cut smaller."""
        stream = self.stream
        stream.hurry = False
        for storage, data, _ in journal.snapshot:
            self.place(storage)
            self.write(storage, 0, data)
        stream.synchronize()
        for storage, _, cause in journal.snapshot:
            self._faults.spoil(storage, cause)
        for position, name, args in journal.calls(device):
            if position >= suspect and stream.pace.caution != caution:
                stream.submit()
                stream.pace.caution = caution
                stream.new_era()
            stream.journal_position = position
            getattr(self, name)(*args)
        stream.synchronize()
        stream.hurry, stream.pace.caution = True, 1.0
