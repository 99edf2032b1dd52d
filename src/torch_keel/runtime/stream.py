"""The stream: packs work into submissions, puts barriers between what depends, and bounds the work in flight.

A barrier starts a new epoch. Each storage remembers the epochs of its last use and its last write, and work needs a
barrier only if it would touch, in the same epoch, what was written, or write what was touched.
"""

from __future__ import annotations

import itertools
import time
from collections import Counter, deque
from typing import Any

from torch_keel.drivers.errors import DriverMemoryError
from torch_keel.drivers.limits import Limits
from torch_keel.drivers.vulkan.driver import Driver
from torch_keel.lang.control import FAULT_BYTES
from torch_keel.plans.plan import Plan, Step
from torch_keel.plans.programs import Program
from torch_keel.runtime import interrupts
from torch_keel.runtime.batch import MOST_LAUNCHES, STAMPS, Batch, Ring, Span
from torch_keel.runtime.faults import CLEAR, Faults
from torch_keel.runtime.pace import Pace
from torch_keel.runtime.pool import Block
from torch_keel.runtime.storage import Storage

_BUDGETS_IN_FLIGHT = 4
_STEADY_SECONDS = 1.2e-3
_MOST_PATIENCE = 64
_SPIN_SECONDS = 2e-3  # waking from a sleep takes longer than a small kernel does
_WAIT_SECONDS = 0.05
COPY_RATE = 1e-9  # seconds a byte, over a slow bus
_COPY_PIECE = 2**25

_eras = itertools.count()


class Moment:
    """A point in a stream. Its time is set when the submission that holds it has ended."""

    def __init__(self, stream: Stream, serial: int) -> None:
        self.stream, self.serial = stream, serial
        self.time = 0.0


class Stream:
    def __init__(self, driver: Driver, limits: Limits, pace: Pace, faults: Faults, counts: Counter[str]) -> None:
        self._driver, self._limits, self.pace, self._faults, self._counts = driver, limits, pace, faults, counts
        reports = limits.batches * MOST_LAUNCHES * FAULT_BYTES
        most = 1 << max(20, (driver.headroom(driver.heap("host")) // 16).bit_length() - 1)  # of a small heap
        staging, arguments = min(limits.staging_bytes, most), min(limits.argument_bytes, most)
        self.staging = Ring(driver.allocate(staging + reports, "host"), staging)
        try:
            self.arguments = Ring(driver.allocate(arguments, "window"), arguments)
        except DriverMemoryError:  # the window onto the GPU's memory is small, and other programs share it
            self.arguments = Ring(driver.allocate(arguments, "host"), arguments)
        self.has_clock = "timestamps" in driver.adapter.features
        self.in_flight: deque[Batch] = deque()
        places = range(staging, staging + reports, MOST_LAUNCHES * FAULT_BYTES)
        self._idle = [Batch(driver.commands(STAMPS), faults_at) for faults_at in places]
        self.submitted = self.ended = 0  # counts of submissions
        self.epoch = self._copy_epoch = 1
        self.copying = False  # a copy has been recorded since the last full barrier
        self.era = next(_eras)  # changes when what steps have settled no longer holds
        self.bound: Any = None
        self.hurry = True  # submit early, to keep the GPU fed
        self.wait_always = False
        self.journal_position = 0
        self.profile: list[Span] | None = None
        self._host_ticks = 0.0
        self._ahead = self._since_waiting = 0.0  # estimated seconds: in flight, and submitted since the last wait
        self._patience, self._last = 1, (0.0, 0.0)  # the last submission's time and estimate
        self._begin()

    def new_era(self) -> None:
        self.era = next(_eras)

    # Recording

    def barrier(self) -> None:
        self.batch.commands.barrier()
        self.epoch = self._copy_epoch = self.epoch + 1
        self.copying = False

    def _begin(self) -> None:
        if not self._idle:
            self.wait_oldest()
        self.batch = batch = self._idle.pop()
        batch.journal_position = self.journal_position
        batch.commands.begin()
        self.bound = None
        self.barrier()  # a submission may overlap the one before
        # Reading the clock delays a submission, so only heavy work is timed as a whole.
        batch.is_timed = self.has_clock and self._ahead + self._since_waiting > self.pace.budget / 16
        if batch.is_timed:
            batch.stamp()
        self._plan_submission()

    def _plan_submission(self) -> None:
        """An idle GPU gets its first work soon. Later submissions grow, since each costs the host many ops' time."""
        budget = self.pace.budget
        steady = min(self._since_waiting, _STEADY_SECONDS * self._patience)
        wanted = max(self._limits.worth_submitting, steady, self._ahead / 4)
        self.enough_seconds = min(wanted, budget) if self.hurry else budget

    def _adjust_patience(self, now: float, estimate: float) -> None:
        """Estimates that were learnt on a cold or busy GPU are too high, and would give each op its own submission."""
        elapsed, has_ended = now - self._last[0], len(self.in_flight) <= 1
        if has_ended and 2 * elapsed < _STEADY_SECONDS <= self._last[1]:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        elif elapsed > 2 * _STEADY_SECONDS or not has_ended:
            self._patience = max(self._patience // 2, 1)
        self._last = now, estimate

    def make_room(self, seconds: float) -> None:
        if self.batch.estimate + seconds > self.pace.budget:
            self.submit()

    def recorded(self, seconds: float) -> None:
        batch = self.batch
        batch.launches += 1
        batch.estimate += seconds
        if batch.estimate >= self.enough_seconds or batch.launches >= MOST_LAUNCHES:
            self.submit()

    def take(self, ring: Ring, size: int) -> int:
        """Space in a ring for the next thing recorded. It may submit, so call it first, and once."""
        while (offset := ring.take(size)) is None:
            if not self.in_flight:
                self.submit()
            if not self.in_flight and ring.head == ring.tail and size > ring.size:
                raise RuntimeError(f"a launch has {size} bytes of arguments, and there is room for {ring.size}")
            if self.in_flight:
                self.wait_oldest()
        return offset

    def report(self, plan: Plan, storages: list[Storage], program: Program, step: Step, ahead: int = 0) -> int:
        """The address at which the next launch, or one further ahead, may report a fault."""
        batch = self.batch
        at = batch.faults_at + (batch.launches + ahead) * FAULT_BYTES
        self.staging.bytes[at : at + len(CLEAR)] = CLEAR
        batch.log.append((plan, storages, program, at, step))
        batch.may_fault = True
        return self.staging.address + at

    def touch(self, storage: Storage, writes: bool) -> None:
        """For a copy. The cheaper barriers between kernels do not count for it."""
        if (storage.used if writes else storage.written) >= self._copy_epoch:
            self.barrier()
        self.copying = True
        storage.used = self.epoch
        if writes:
            storage.written = self.epoch

    def move(self, storage: Storage, old: Block, new: Block) -> None:
        for start in range(0, old.size, _COPY_PIECE):
            size = min(_COPY_PIECE, old.size - start)
            self.make_room(size * COPY_RATE)
            self.touch(storage, True)
            self.batch.commands.copy(old.slab.buffer, old.offset + start, new.slab.buffer, new.offset + start, size)
            self.recorded(size * COPY_RATE)

    def fill(self, storage: Storage, block: Block, word: int) -> None:
        for start in range(0, block.size, _COPY_PIECE):
            size = min(_COPY_PIECE, block.size - start)
            self.touch(storage, True)
            self.batch.commands.fill(block.slab.buffer, block.offset + start, size, word)
            self.recorded(size * COPY_RATE)

    def mark(self) -> Moment:
        moment = Moment(self, self.submitted + 1)
        self.batch.marks.append((self.batch.stamp() if self.has_clock else 0, moment))
        self.recorded(0)
        return moment

    # Submitting and waiting

    def submit(self) -> None:
        batch = self.batch
        if not batch.launches:
            return
        if batch.is_timed and batch.estimate > self.pace.budget / 16:
            batch.timed.append((0, batch.stamp(), None))
        batch.ring_heads = (self.staging.head, self.arguments.head)
        started = time.perf_counter()
        batch.commands.submit()
        self.submitted = batch.serial = self.submitted + 1
        self._counts["submissions"] += 1
        self._counts["launches"] += batch.launches
        self.in_flight.append(batch)
        estimate = batch.estimate
        self._ahead += estimate
        self._since_waiting += estimate
        if self.wait_always or (batch.timed and not self.has_clock):
            while not batch.commands.wait(_WAIT_SECONDS):
                pass
            self._host_ticks = time.perf_counter() - started
        self.poll()
        self._adjust_patience(started, estimate)
        while self.in_flight and self._ahead > _BUDGETS_IN_FLIGHT * self.pace.budget:
            self.wait_oldest()
        self._begin()
        if self.submitted % 4 == 1:
            interrupts.install()

    def poll(self) -> None:
        while self.in_flight and self.in_flight[0].commands.done():
            self._retire()

    def wait_oldest(self, interruptible: bool = False) -> None:
        commands = self.in_flight[0].commands
        deadline = time.perf_counter() + (0 if self._limits.target.emulated else _SPIN_SECONDS)
        while not commands.done():
            if time.perf_counter() > deadline and not commands.wait(_WAIT_SECONDS) and interruptible:
                interrupts.deliver()
        self._retire()

    def wait_until(self, serial: int, interruptible: bool = False) -> None:
        while self.ended < serial:
            self.wait_oldest(interruptible)
        self._since_waiting = 0.0
        self._plan_submission()

    def synchronize(self, interruptible: bool = False) -> None:
        self.submit()
        self.wait_until(self.submitted, interruptible)

    def _retire(self) -> None:
        batch = self.in_flight[0]
        if batch.timed or batch.marks:
            self._read_clock(batch)
        if batch.may_fault or self._faults.spoiled:
            self._faults.follow(batch.log, self.staging.bytes)
        for ring, head in zip((self.staging, self.arguments), batch.ring_heads, strict=True):
            ring.tail = max(ring.tail, head)
        self.ended = batch.serial
        self._ahead = self._ahead - batch.estimate if len(self.in_flight) > 1 else 0.0
        batch.reset()
        self._idle.append(self.in_flight.popleft())

    def _read_clock(self, batch: Batch) -> None:
        driver = self._driver
        ticks = batch.commands.stamps(batch.stamps) if self.has_clock else []
        for slot, mark in batch.marks:
            mark.time = ticks[slot] * driver.tick_seconds if ticks else time.perf_counter()
        for first, last, launch in batch.timed:
            if ticks:
                seconds = (ticks[last] - ticks[first]) % (1 << driver.stamp_bits) * driver.tick_seconds
            else:
                seconds = self._host_ticks
            if launch is None:
                if not batch.has_first_runs:
                    self.pace.submitted(batch.estimate, seconds)
                continue
            op, step, program, groups, handicapped = launch
            self.pace.measured(step, program, groups, seconds, handicapped)
            if self.profile is not None:
                start = ticks[first] * driver.tick_seconds if ticks else time.perf_counter() - seconds
                self.profile.append(Span(op, program.name, start, seconds))

    def unfinished(self) -> list[Batch]:
        return [*self.in_flight, *([] if self.batch in self.in_flight else [self.batch])]
