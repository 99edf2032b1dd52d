"""Everything that belongs to one opening of a device, and goes when that is lost."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence

from torch_keel.drivers.interface import Driver
from torch_keel.drivers.limits import Limits
from torch_keel.lang.symbols import resolved
from torch_keel.runtime.calls import Call, Free, Place, Resize, Run, Write
from torch_keel.runtime.errors import Refusal
from torch_keel.runtime.launch import shortcut
from torch_keel.runtime.launch.arguments import base_of
from torch_keel.runtime.launch.launcher import Launcher
from torch_keel.runtime.launch.pipelines import Pipelines
from torch_keel.runtime.launch.replay import Replayer
from torch_keel.runtime.memory.allocator import Allocator, NoRoomError
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.stream import transfers
from torch_keel.runtime.stream.faults import Faults
from torch_keel.runtime.stream.stream import Stream
from torch_keel.runtime.stream.transfers import Range


class Connection:
    """Performs calls on an open driver."""

    def __init__(
        self, driver: Driver, limits: Limits, pipelines: Pipelines, faults: Faults, counts: Counter[str]
    ) -> None:
        self.driver, self._limits, self._faults = driver, limits, faults
        self.stream = Stream(driver, limits, faults, counts)
        self.allocator = Allocator(driver, self.stream, limits, counts)
        self.launcher = Launcher(driver, self.stream, self.allocator, pipelines, limits)
        self._replayer = Replayer(driver, self.stream, self.launcher, limits)

    def perform(self, call: Call) -> None:
        if isinstance(call, Run):
            self.run(call)
        elif isinstance(call, Place):
            self.allocator.place(call.storage)
        elif isinstance(call, Free):
            self.allocator.free(call.storage)
            self._faults.gone.discard(call.storage)
        elif isinstance(call, Write):
            self.upload(Range.of(call.storage, call.offset, call.data))
        else:
            self._resize(call)

    def perform_at_once(self, call: object) -> bool:
        """False unless the call is a small one for which all is at hand. It must then be performed as usual."""
        if type(call) is Place:
            return self.allocator.place_at_once(call.storage)
        if type(call) is not Write:
            return False
        if not call.storage.blocks and len(call.data) == call.storage.nbytes:
            self.allocator.place_at_once(call.storage)
        return transfers.upload_at_once(self.stream, *call)

    def run(self, run: Run) -> None:
        """By the quickest way that is open: a shortcut, a replay, or the launcher."""
        routine, launcher = run.routine, self.launcher
        if routine.generation == launcher.generation and routine.shortcut and routine.shortcut(run):
            return
        storages = list(run.storages)
        for slot in routine.scratch:
            storages[slot] = Storage(-1, resolved(routine.allocations[slot], run.sizes))
        made = storages[routine.operands :]
        try:
            self._require_operands(run)
            for storage in made:
                self.allocator.place(storage, storages)
            routine.seconds = self._record(run, storages) if routine.launches else 0.0
        except (Refusal, NoRoomError):
            for storage in made:
                self.allocator.free(storage)
            raise
        for slot in routine.scratch:
            self.allocator.free(storages[slot])
        routine.runs += 1
        is_hot = routine.runs >= shortcut.HOT_RUNS and routine.launches and launcher.profile is None
        if is_hot and not (routine.shortcut or routine.indirect):
            routine.shortcut = shortcut.write(routine, self.stream, self.allocator, self._limits)

    def _record(self, run: Run, storages: Sequence[Storage]) -> float:
        """Gives the estimated seconds."""
        routine, launcher = run.routine, self.launcher
        plain = launcher.prepare(run, storages)
        if routine.generation != launcher.generation:
            routine.generation, routine.shortcut, routine.recording = launcher.generation, None, None
        bases = [each.address or 0 for each in storages] if plain else list(map(base_of, storages))
        bases[: routine.operands] = list(map(operator.add, bases, run.offsets))
        is_fixed = routine.indirect and not run.sizes  # a recording has its sizes built in
        replays = is_fixed and plain and launcher.profile is None and self._replayer.is_ready(routine)
        with launcher.running(run, storages):
            if replays:
                seconds = self._replayer.replay(run, storages, bases)
            else:
                seconds = sum([launcher.launch(run, each, storages, bases, plain) for each in routine.launches])
        return seconds

    def _require_operands(self, run: Run) -> None:
        storages = run.storages
        if not (absent := [slot for slot in range(run.routine.operands) if not storages[slot].blocks]):
            return
        name, overwritten = run.effects.name, run.effects.overwritten
        reads, writes = set(run.effects.reads), set(run.effects.writes)
        whole = {slot for slot in absent if resolved(overwritten.get(slot), run.sizes) == storages[slot].nbytes}
        # Those that it overwrites come last: a storage must not be given memory for a run that is then refused.
        for slot in sorted(absent, key=lambda each: each in whole and each not in reads):
            if slot in reads or slot in writes:
                self._require(storages[slot], slot in whole and slot not in reads, name)

    def _require(self, storage: Storage, is_overwritten: bool, name: str) -> None:
        """A storage whose memory is gone can be written whole, and nothing else."""
        if storage.blocks:
            return
        if storage.nbytes and not is_overwritten:
            kind, cause = storage.spoiled or (RuntimeError, "Its storage was resized to nothing.")
            raise Refusal(kind(f"{name}: a tensor's memory is gone. {cause}"))
        self.allocator.place(storage)
        self._faults.gone.discard(storage)

    def upload(self, what: Range) -> None:
        self._require(what.storage, what.nbytes == what.storage.nbytes, "copy_")
        transfers.upload(self.stream, what)

    def download(self, what: Range) -> None:
        self._require(what.storage, False, "copy_")
        if not transfers.read_in_place(self.stream, what):
            transfers.download(self.stream, [what], interruptible=True)

    def _resize(self, call: Resize) -> None:
        storage, allocator = call.storage, self.allocator
        if not call.nbytes:
            allocator.free(storage)
            self._faults.gone.add(storage)
        elif call.nbytes > storage.nbytes or not storage.blocks:
            larger = Storage(storage.index, max(call.nbytes, storage.nbytes))
            allocator.place(larger, [storage])
            if storage.blocks:
                transfers.between(self.stream, storage, larger, storage.nbytes)
            allocator.hand_over(larger, storage)
            self._faults.gone.discard(storage)
