"""One submission, and what the host must remember of it until it ends."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_keel.drivers.interface import Allocation, Commands
from torch_keel.runtime.stream.faults import Other, Report, Work

MOST_LAUNCHES = 256
STAMPS = 2 * MOST_LAUNCHES + 8


class Timing(NamedTuple):
    """Two of a submission's timestamps, and who is told the start and the length of the time between them."""

    first: int
    last: int
    tell: Callable[[float, float], None]


class Batch:
    """It is used again for another submission once this one has ended."""

    def __init__(self, commands: Commands, faults_at: int) -> None:
        self.commands = commands
        self.faults_at = faults_at  # where its launches report faults
        self.reset()

    def reset(self) -> None:
        self.launches = 0
        self.estimate = 0.0  # seconds
        self.stamps = 0
        self.is_timed = False  # its first timestamp is at its start
        self.log: list[Work | tuple[Any, ...]] = []  # a plain tuple has an `Other`'s fields, and is quicker to make
        self.reports: list[Report] = []  # they are in the log too
        self.timings: list[Timing] = []
        self.kept: list[object] = []  # alive until the GPU has finished with them
        self.ring_heads: Sequence[int] = ()
        self.submitted_at = 0.0  # on the host's clock
        self.serial = 0
        self.journal_position = 0

    def work(self) -> list[Work]:
        return [Other(*each) if type(each) is tuple else each for each in self.log]  # type: ignore[misc]

    def stamp(self) -> int:
        self.commands.stamp(self.stamps)
        self.stamps += 1
        return self.stamps - 1


class Ring:
    """Mapped memory that is handed out in order, and comes back as submissions end."""

    def __init__(self, allocation: Allocation, size: int, clear: bool = True) -> None:
        self.size, self.buffer = size, allocation.buffer
        self.address, self.mapped = allocation.address, allocation.mapped
        self.bytes = memoryview((ctypes.c_char * allocation.size).from_address(allocation.mapped)).cast("B")
        if clear:  # resident from the start, so that it never looks like a leak
            ctypes.memset(self.mapped, 0, allocation.size)
        self.head = self.tail = 0

    def take(self, size: int) -> int | None:
        size = -(-size // 256) * 256
        wraps = self.head % self.size + size > self.size
        start = -(-self.head // self.size) * self.size if wraps else self.head
        if self.head == self.tail:  # empty, so the skipped end holds nothing
            self.head = self.tail = start
        if start + size - self.tail > self.size:
            return None
        self.head = start + size
        return start % self.size

    def give_back(self, head: int) -> None:
        """Frees all that was taken before the head stood there."""
        self.tail = max(self.tail, head)
