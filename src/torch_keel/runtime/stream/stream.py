"""The stream: packs work into submissions, and bounds the work in flight."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import nullcontext

from torch_keel.drivers.errors import DriverMemoryError
from torch_keel.drivers.interface import Driver, Handle, Reusable
from torch_keel.drivers.limits import Limits
from torch_keel.lang.control import FAULT_BYTES
from torch_keel.plans.programs import Program
from torch_keel.plans.steps import Step
from torch_keel.runtime import shelter
from torch_keel.runtime.errors import Interruption, harmless
from torch_keel.runtime.storage.pool import Block
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.stream.barriers import Barriers
from torch_keel.runtime.stream.batch import MOST_LAUNCHES, STAMPS, Batch, Ring, Timing
from torch_keel.runtime.stream.clock import Clock
from torch_keel.runtime.stream.faults import CLEAR, Faults, Report, Work
from torch_keel.runtime.stream.pace import Pace

_SPIN_SECONDS = 2e-3  # waking from a sleep takes longer than a small kernel does
_WAIT_SECONDS = 0.05
COPY_RATE = 1e-9  # seconds a byte, over a slow bus
_COPY_PIECE = 2**25


class Moment:
    """A point in a stream. Its time is set when the submission that holds it has ended."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.serial = stream, stream.submitted + 1
        self.time = 0.0

    def reached(self, start: float, length: float) -> None:
        self.time = start + length


class Stream:
    """One device's queue. Work is recorded into `batch`, which is submitted when the pace says so."""

    def __init__(self, driver: Driver, limits: Limits, faults: Faults, counts: Counter[str]) -> None:
        self._driver, self._limits, self.faults, self._counts = driver, limits, faults, counts
        self.pace, self.barriers = Pace(limits), Barriers()
        reports = limits.batches * MOST_LAUNCHES * FAULT_BYTES
        most = 1 << max(20, (driver.headroom(driver.heap("host")) // 16).bit_length() - 1)  # of a small heap
        staging, arguments = min(limits.staging_bytes, most), min(limits.argument_bytes, most)
        self.staging = Ring(driver.allocate(staging + reports, "staging"), staging)
        try:
            self.arguments = Ring(driver.allocate(arguments, "window"), arguments)
        except DriverMemoryError:  # the window onto the GPU's memory is small, and other programs share it
            self.arguments = Ring(driver.allocate(arguments, "staging"), arguments)
        cached = driver.allocate_cached(staging)
        # The host must never write to it: its caches could put that back over what the GPU has written since.
        self.downloads = Ring(cached, staging, clear=False) if cached else self.staging
        self._rings, self._cached = (self.staging, self.arguments, self.downloads), cached
        self.has_clock = "timestamps" in driver.adapter.features  # for the submission that is being recorded
        self._clock = Clock(driver.tick_seconds, driver.stamp_bits)
        self.in_flight: deque[Batch] = deque()
        places = range(staging, staging + reports, MOST_LAUNCHES * FAULT_BYTES)
        self._idle = [Batch(driver.commands(STAMPS), faults_at) for faults_at in places]
        self.submitted = self.ended = 0  # counts of submissions
        self._bound: Handle = None
        self._waits_always = False
        self._journal_position = 0
        self._host_seconds = 0.0  # what the last submission took, where the GPU has no clock
        self._begin()

    def wait_always(self) -> None:
        """From now on, a submission ends before `submit` returns."""
        self._waits_always = True

    def reach(self, journal_position: int) -> None:
        """Says which event of the journal is being recorded, so that a loss can be traced to one."""
        self._journal_position = journal_position
        if not self.batch.launches:
            self.batch.journal_position = journal_position

    # Recording

    def _begin(self) -> None:
        if not self._idle:
            self.wait_oldest()
        self.batch = batch = self._idle.pop()
        batch.journal_position = self._journal_position
        batch.commands.begin()
        self._bound = None
        self.barriers.begin(batch.commands)
        if self.has_clock and self._clock.has_stopped:
            self.has_clock, self._counts["clocks_stopped"] = False, 1
        batch.is_timed = self.has_clock and self.pace.is_heavy()
        if batch.is_timed:
            batch.stamp()

    def bind(self, pipeline: Handle) -> None:
        if self._bound is not pipeline:
            self.batch.commands.bind(pipeline)
            self._bound = pipeline

    def execute(self, commands: Reusable, owner: object) -> None:
        self.batch.commands.execute(commands)
        self.batch.kept.append(owner)
        self._bound = None

    def make_room(self, seconds: float, launches: int = 1) -> None:
        if self.batch.estimate + seconds > self.pace.budget or self.batch.launches + launches > MOST_LAUNCHES:
            self.submit()

    def recorded(self, seconds: float, launches: int = 1) -> None:
        batch = self.batch
        batch.launches += launches
        batch.estimate += seconds
        if batch.estimate >= self.pace.enough or batch.launches >= MOST_LAUNCHES:
            self.submit()

    def take(self, ring: Ring, size: int) -> int:
        """Space in a ring for the next thing recorded. It may submit, so call it first, and once."""
        assert size <= ring.size
        while (offset := ring.take(size)) is None:
            if not self.in_flight:
                self.submit()
            if self.in_flight:
                self.wait_oldest()
        return offset

    def downloaded(self, at: int, size: int) -> int:
        """The host's address for a piece of the ring of downloads, once the submission that filled it has ended."""
        if self._cached:
            self._driver.refresh(self._cached, at, size)
        return self.downloads.mapped + at

    def report(self, work: Work, op: str, origin: Step | None, program: Program, ahead: int = 0) -> int:
        """The address at which the next launch, or one further ahead, may report a fault."""
        batch = self.batch
        at = batch.faults_at + (batch.launches + ahead) * FAULT_BYTES
        self.staging.bytes[at : at + len(CLEAR)] = CLEAR
        batch.log.append(report := Report(work.effects, work.storages, op, origin, program, at))
        batch.reports.append(report)
        self.faults.are_possible = True
        return self.staging.address + at

    def start_timing(self) -> int:
        return self.batch.stamp() if self.has_clock else 0

    def stop_timing(self, start: int, tell: Callable[[float, float], None]) -> None:
        """`tell` is given the start and the length, in seconds, when the submission has ended."""
        self.batch.timings.append(Timing(start, self.start_timing(), tell))

    def distrust_time(self) -> None:
        """This submission holds a kernel's first run, inside which some drivers compile."""
        self.batch.is_timed = False

    def mark(self) -> Moment:
        moment, stamp = Moment(self), self.start_timing()
        self.batch.timings.append(Timing(stamp, stamp, moment.reached))
        self.recorded(0)
        return moment

    def copy(self, storage: Storage, source: Handle, start: int, target: Handle, at: int, nbytes: int) -> None:
        """Moves some of a storage's bytes from one buffer to another."""
        for done in range(0, nbytes, _COPY_PIECE):
            size = min(_COPY_PIECE, nbytes - done)
            self.make_room(size * COPY_RATE)
            self.barriers.before_copy((), (storage,))
            self.batch.commands.copy(source, start + done, target, at + done, size)
            self.recorded(size * COPY_RATE)

    def fill(self, storage: Storage, block: Block[Storage], word: int) -> None:
        for start in range(0, block.size, _COPY_PIECE):
            size = min(_COPY_PIECE, block.size - start)
            self.barriers.before_copy((), (storage,))
            self.batch.commands.fill(block.slab.buffer, block.offset + start, size, word)
            self.recorded(size * COPY_RATE)

    # Submitting and waiting

    def submit(self) -> None:
        batch, pace = self.batch, self.pace
        if not batch.launches:
            return
        estimate = batch.estimate
        if batch.is_timed and pace.is_heavy(estimate):
            self.stop_timing(0, lambda _, seconds: pace.measured(estimate, seconds))
        batch.ring_heads = [ring.head for ring in self._rings]
        self.poll()
        started = batch.submitted_at = time.perf_counter()
        batch.commands.submit()
        self.submitted = batch.serial = self.submitted + 1
        self._counts["submissions"] += 1
        self._counts["launches"] += batch.launches
        pace.submitted(estimate, started, is_alone=not self.in_flight)
        self.in_flight.append(batch)
        if self._waits_always or (batch.timings and not self.has_clock):
            while not batch.commands.wait(_WAIT_SECONDS):
                pass
            self._host_seconds = time.perf_counter() - started
            self.poll()
        while self.in_flight and pace.is_far_ahead:
            self.wait_oldest()
        self._begin()

    def poll(self) -> None:
        while self.in_flight and self.in_flight[0].commands.done():
            self._retire()

    def wait_oldest(self, interruptible: bool = False) -> None:
        commands = self.in_flight[0].commands
        deadline = time.perf_counter() + (0 if self._limits.target.emulated else _SPIN_SECONDS)
        # Waiting changes nothing, so where the caller can be interrupted, any exception can end the wait.
        with harmless() if interruptible else nullcontext():
            while not commands.done():
                if time.perf_counter() > deadline and not commands.wait(_WAIT_SECONDS):
                    if interruptible and shelter.is_awaited():
                        raise Interruption
        self._retire()

    def wait_until(self, serial: int, interruptible: bool = False) -> None:
        while self.ended < serial:
            self.wait_oldest(interruptible)
        self.pace.waited()

    def synchronize(self, interruptible: bool = False) -> None:
        self.submit()
        self.wait_until(self.submitted, interruptible)

    def _retire(self) -> None:
        batch = self.in_flight[0]
        if batch.timings:
            self._read_clock(batch)
        if (faults := self.faults).are_possible:
            if faults.spoiled or any(each.read(self.staging.bytes) for each in batch.reports):
                faults.follow(batch.work(), self.staging.bytes)
            later = (each for each in (*self.in_flight, self.batch) if each is not batch)
            faults.are_possible = bool(faults.spoiled) or any(each.reports for each in later)
        for ring, head in zip(self._rings, batch.ring_heads):
            ring.give_back(head)
        self.ended = batch.serial
        self.pace.ended(batch.estimate, was_last=len(self.in_flight) == 1)
        batch.reset()
        self._idle.append(self.in_flight.popleft())

    def _read_clock(self, batch: Batch) -> None:
        if batch.stamps:
            return self._clock.read(batch.commands.stamps(batch.stamps), batch.timings, batch.submitted_at)
        for timing in batch.timings:
            timing.tell(batch.submitted_at, self._host_seconds)

    def unfinished(self) -> list[Batch]:
        return [*self.in_flight, *([] if self.batch in self.in_flight else [self.batch])]
