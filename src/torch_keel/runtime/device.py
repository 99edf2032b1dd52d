"""A device, as the layers above see it. Any thread may call it, and it outlives a loss of the GPU."""

from __future__ import annotations

import ctypes
import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch_keel.drivers.adapter import Adapter
from torch_keel.drivers.errors import DriverError
from torch_keel.drivers.limits import Limits
from torch_keel.drivers.vulkan.driver import Driver
from torch_keel.plans.plan import Plan
from torch_keel.plans.programs import Programs
from torch_keel.runtime import disk_cache, errors, interrupts, transfers
from torch_keel.runtime.allocator import NoRoomError
from torch_keel.runtime.backlog import Backlog, Call
from torch_keel.runtime.batch import Span
from torch_keel.runtime.connection import Connection
from torch_keel.runtime.errors import DeviceLostError, DeviceUnavailableError, in_units
from torch_keel.runtime.faults import Faults
from torch_keel.runtime.journal import Journal
from torch_keel.runtime.launcher import revive
from torch_keel.runtime.losses import Losses
from torch_keel.runtime.storage import Cause, Lease, Storage, by_number, spare_numbers
from torch_keel.runtime.stream import Moment
from torch_keel.runtime.transfers import Range
from torch_keel.runtime.tuning import Tuner
from torch_keel.settings import settings

_MOST_KEPT = 2**26  # bytes of an upload that is copied, so that it can wait in the backlog


class Mark:
    """A point in a device's work."""

    def __init__(self, device: Device, moment: Moment) -> None:
        self._device, self._moment = device, moment

    def _reached(self, link: Connection, wait: bool) -> bool:
        stream, serial = link.stream, self._moment.serial
        if stream is self._moment.stream:
            stream.wait_until(serial, interruptible=True) if wait else stream.poll()
        return stream is not self._moment.stream or stream.ended >= serial

    def done(self) -> bool:
        return bool(self._device.attempt("query", self._reached, False))

    def wait(self) -> None:
        self._device.attempt("synchronize", self._reached, True)

    def seconds(self) -> float:
        self.wait()
        if self._moment.stream.ended < self._moment.serial:
            raise DeviceLostError("an event was lost with its device")
        return self._moment.time


class Device:
    def __init__(self, index: int, adapter: Adapter, limits: Limits, open_driver: Any = Driver) -> None:
        self.index, self.adapter, self.limits = index, adapter, limits
        self.name = f"keel:{index}"
        self.programs = Programs(limits)
        self.lock: Any = threading.RLock()
        self.dead: deque[Lease] = deque()
        self.bury = self.dead.append  # finalizers do this, and nothing else
        self.capture: Callable[..., Any] | None = None  # set under the lock: it gets each event in place of the GPU
        self._open_driver = open_driver
        self._cache_name = f"pipelines-{adapter.cache_key}.bin"
        self._faults, self._losses = Faults(), Losses(self.name, adapter)
        self._counts: Counter[str] = Counter()
        self._link: Connection | None = None
        self._journal: Journal | None = None
        self._profile: list[Span] | None = None
        self._warned_of_spill = False
        self._tuner = Tuner(self)
        self._backlog = Backlog(self.programs, self._perform, self._spoil)
        interrupts.locks.append(self.lock)
        interrupts.install()
        self.nothing = self.allocate(0)  # stands for every empty tensor

    # Work

    def plan(self, name: str) -> Plan:
        return Plan(name, self.programs, self.limits, self._tuner)

    def run(self, plan: Plan, storages: list[Storage], offsets: list[int], late: Sequence[Any] = ()) -> None:
        """Takes a storage and a byte offset for each operand, and appends to both lists what the plan allocates."""
        if plan.shortcut:
            due = None
            with self.lock:  # as `attempt` does, but only a submission can lose the device
                link, journal = self._link, self._journal
                usual = not (self.capture or self._backlog.busy) and (journal or not settings.recover)
                if usual and link and plan.shortcut_era == link.stream.era:
                    if self.dead:
                        self._collect(link)
                    due = plan.shortcut(plan, storages, offsets, late)
                    if journal and due is not None:
                        journal.note("run", plan, storages, offsets, late)
                    if due:
                        self.attempt(plan.name, _submit)
            if due is not None:
                return interrupts.deliver() if interrupts.pending else None
        for nbytes in plan.allocations:
            storages.append(Storage(self, nbytes))
            offsets.append(0)
        self.attempt(plan.name, Connection.run, plan, storages, offsets, late, event="run")

    def allocate(self, nbytes: int) -> Storage:
        storage = Storage(self, nbytes)
        self.attempt("empty", _place, storage, event="place")
        return storage

    def discard(self, storage: Storage) -> None:
        """Frees a storage that has no lease."""
        self.attempt("free", _free, storage, event="free")

    def has_memory(self, storage: Storage) -> bool:
        with self.lock:
            return bool(storage.blocks) or storage in self._backlog.promised

    def upload(self, storage: Storage, offset: int, address: int, nbytes: int) -> None:
        if not nbytes:
            return
        if not settings.recover and not (self._backlog.busy and nbytes <= _MOST_KEPT):
            self.attempt("copy_", Connection.upload, Range(storage, offset, address, nbytes))
            return
        data = (ctypes.c_char * nbytes)()
        ctypes.memmove(data, address, nbytes)
        self.attempt("copy_", Connection.write, storage, offset, data, event="write")

    def download(self, storage: Storage, offset: int, address: int, nbytes: int) -> None:
        if nbytes:
            self.attempt("copy_", self._download, Range(storage, offset, address, nbytes))

    def _download(self, link: Connection, what: Range) -> None:
        revive(link.memory, what.storage, False, "copy_")
        if not transfers.read_in_place(link.stream, what):
            transfers.download(link.stream, [what], interruptible=True)
        self._losses.progressed()
        if cause := what.storage.spoiled:
            raise cause[0](cause[1])
        if self._journal and self._journal.due(waiting_anyway=True):
            self._journal = link.snapshot()

    def synchronize(self) -> None:
        self.attempt("synchronize", lambda link: link.stream.synchronize(interruptible=True))

    def idle(self) -> bool:
        def drained(link: Connection) -> bool:
            link.stream.submit()
            link.stream.poll()
            return not link.stream.in_flight

        return bool(self.attempt("query", drained))

    def mark(self) -> Mark:
        def record(link: Connection) -> Moment:
            moment = link.stream.mark()
            link.stream.submit()
            return moment

        return Mark(self, self.attempt("record", record))

    # The one way in

    def attempt(self, name: str, action: Callable[..., Any], *args: Any, event: str | None = None) -> Any:
        """Calls `action(connection, *args)` under the lock, again after each recovery. An `event` is journalled."""
        try:
            with self.lock:
                if name != "autotune":  # which has memory of its own
                    if self.capture:
                        return self.capture(event, *args)
                    if (event == "run" or self._backlog.busy) and self._postpone(name, action, args, event):
                        return None
                return self._perform(name, action, args, event)
        finally:
            if interrupts.pending:
                interrupts.deliver()
            if "host_slabs" in self._counts and not self._warned_of_spill:
                self._warn_of_spill()

    def _postpone(self, name: str, action: Callable[..., Any], args: Any, event: str | None) -> bool:
        """Leaves a call in the backlog, or else empties that."""
        backlog, link = self._backlog, self._link
        if event == "run" and link and args[0].era != link.stream.era and self._profile is None:
            backlog.open_for(args[0], link)
        if not backlog.busy:
            return False
        for storage in self._reap():
            backlog.add(Call("free", _free, (storage,), "free"))
        waits = backlog.add(Call(name, action, args, event))
        backlog.advance(wait=not waits)
        return waits

    def _perform(self, name: str, action: Callable[..., Any], args: Any, event: str | None) -> Any:
        while True:
            try:
                link = self._link or self._connect()
                if self.dead and not self._backlog.busy:
                    self._collect(link)
                if self._journal or settings.recover:
                    return self._journalled(link, action, args, event)
                return action(link, *args)
            except DriverError as error:
                # Whatever fails while recording or submitting takes recorded work with it.
                self._lose(name, error)
            except NoRoomError as error:
                self._out_of_memory(name, error.args[0])

    def _reap(self) -> list[Storage]:
        dead, found = self.dead, []
        while dead:
            number = dead.popleft().number
            storage = by_number.pop(number)
            storage.lease = None
            spare_numbers.append(number)
            found.append(storage)
        return found

    def _collect(self, link: Connection) -> None:
        freed = self._reap()
        for storage in freed:
            link.free(storage)
        if self._journal:
            self._journal.note("free", *freed)

    def _spoil(self, storages: Sequence[Storage], cause: Cause) -> None:
        def spoil(link: Connection) -> None:
            link.stream.synchronize()  # earlier work must not take the cause for its own
            for storage in storages:
                self._faults.spoil(storage, cause)
            self._journal = self._journal and link.snapshot()

        self._perform("synchronize", spoil, (), None)

    def _journalled(self, link: Connection, action: Callable[..., Any], args: Any, event: str | None) -> Any:
        if not settings.recover:
            self._journal = None
            return action(link, *args)
        if self._journal is None or self._journal.due(waiting_anyway=False):
            self._journal = link.snapshot()
        journal = self._journal
        link.stream.journal_position = len(journal.events)
        link.stream.pace.caution = self._losses.caution
        result = action(link, *args)
        if event:
            self._losses.caution = 1.0
            journal.note(event, *args)
        return result

    # Opening and losing

    def _connect(self) -> Connection:
        driver = self._losses.reopen(lambda: self._open_driver(self.adapter, disk_cache.read(self._cache_name)))
        try:
            self._link = link = Connection(driver, self.limits, self.programs, self._faults, self._counts)
        except DriverError as error:
            driver.close()
            raise DeviceUnavailableError(f"{self.name} ({self.adapter.name}) could not be opened: {error}") from None
        link.stream.profile = self._profile
        if self._journal:
            self._losses.restoring = True
            try:
                link.restore(self, self._journal, self._losses.suspect, self._losses.caution)
            except NoRoomError as error:
                self._losses.give_up()
                raise DriverError("the new device has less memory than the one that was lost") from error
            self._journal = link.snapshot()
        self._losses.restoring = False
        return link

    def _lose(self, name: str, error: DriverError) -> None:
        link, self._link = self._link, None
        assert link
        unfinished = link.stream.unfinished()
        ops = [entry[0].name for batch in unfinished for entry in batch.log]
        journal, lost = self._journal, link.memory.storages()
        for storage in lost:
            storage.blocks, storage.address, storage.used, storage.written = [], None, 0, 0
        self.programs.drop_pipelines(None)
        link.driver.close()
        message, retry = self._losses.record(error, ops or [name], unfinished[0].journal_position, journal is not None)
        if retry:
            warnings.warn(message, stacklevel=2)
            return
        self._journal, promised = None, list(self._backlog.promised)
        self._backlog.clear()
        for storage in (*lost, *promised, *(each for each in list(by_number.values()) if each.device is self)):
            self._faults.spoil(storage, (DeviceLostError, message))
        raise DeviceLostError(message) from None

    def finish(self) -> None:
        """At exit: ends the work in flight, saves the pipelines, and keeps other threads out from now on."""
        if not self.lock.acquire(timeout=10) or not (link := self._link):
            return
        interrupts.locks.remove(self.lock)
        link.stream.wait_always = True
        self._tuner.save()
        try:
            link.stream.wait_until(link.stream.submitted)
            if self.programs.unsaved:
                disk_cache.write(self._cache_name, link.driver.cached_pipelines())
        except DriverError:
            return  # nobody is left to read the results

    # Memory

    def _out_of_memory(self, name: str, needed: int) -> NoReturn:
        assert self._link
        memory = self._link.memory
        raise errors.out_of_memory(
            f"{self.name} is out of memory: {name} needs {in_units(needed)}. {in_units(memory.held('device'))} is in "
            f"use on the GPU and {in_units(memory.held('host'))} in host memory, of "
            f"{in_units(memory.budget('device') + memory.budget('host'))} in all. "
            "Use a smaller batch, or free tensors that you no longer need."
        ) from None

    def _warn_of_spill(self) -> None:
        self._warned_of_spill = True
        warnings.warn(
            f"{self.name} ({self.adapter.name}) is full, so some tensors now live in host memory. Results are the "
            "same, but slower. A smaller batch would avoid this.",
            stacklevel=2,
        )

    def memory_stats(self) -> dict[str, int]:
        def read(link: Connection) -> dict[str, int]:
            memory = link.memory
            return {
                "allocated": memory.allocated,
                "peak_allocated": memory.peak_allocated,
                "reserved": memory.reserved("device"),
                "peak_reserved": memory.peak_reserved,
                "spilled": memory.held("host"),
                "host_reserved": memory.reserved("host"),
                "budget": memory.budget("device"),
                "slabs": memory.slab_count(),
                "storages": len(memory.storages()),
                "spills": self._counts["spills"],
                "launches": self._counts["launches"] + link.stream.batch.launches,
                "submissions": self._counts["submissions"],
            }

        return dict(self.attempt("memory_stats", read))

    def reset_peaks(self) -> None:
        def reset(link: Connection) -> None:
            memory = link.memory
            memory.peak_allocated, memory.peak_reserved = memory.allocated, memory.reserved("device")

        self.attempt("reset_peak_memory_stats", reset)

    def empty_cache(self) -> None:
        self.attempt("empty_cache", lambda link: [link.memory.release(place) for place in ("device", "host")])

    # Profiling

    def start_profile(self) -> None:
        self._set_profile([])

    def stop_profile(self) -> list[Span]:
        spans = self._profile
        self._set_profile(None)
        return spans or []

    def _set_profile(self, spans: list[Span] | None) -> None:
        def change(link: Connection) -> None:
            link.stream.synchronize()
            self._profile = link.stream.profile = spans
            link.stream.new_era()

        self.attempt("profile", change)


def _submit(link: Connection) -> None:
    link.stream.submit()


def _place(link: Connection, storage: Storage) -> None:
    link.place(storage)


def _free(link: Connection, storage: Storage) -> None:
    link.free(storage)
