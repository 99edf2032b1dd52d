"""One submission, and what the host must remember of it until it ends."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from torch_keel.drivers.vulkan.commands import Commands
from torch_keel.drivers.vulkan.driver import Allocation

MOST_LAUNCHES = 256
STAMPS = 2 * MOST_LAUNCHES + 8


class Span(NamedTuple):
    """One launch, on the GPU's clock."""

    op: str
    kernel: str
    start: float
    seconds: float


class Batch:
    def __init__(self, commands: Commands, faults_at: int) -> None:
        self.commands = commands
        self.faults_at = faults_at  # where its launches report faults
        self.reset()

    def reset(self) -> None:
        self.launches = 0
        self.estimate = 0.0  # seconds
        self.stamps = 0
        self.is_timed = False  # its first timestamp is at its start
        self.log: list[tuple[Any, ...]] = []  # (plan, storages) for a run; with (program, offset, step) for a fault
        self.may_fault = False
        self.timed: list[tuple[Any, ...]] = []
        self.marks: list[tuple[int, Any]] = []
        self.ring_heads: tuple[int, ...] = ()
        self.serial = 0
        self.journal_position = 0
        self.has_first_runs = False

    def stamp(self) -> int:
        self.commands.stamp(self.stamps)
        self.stamps += 1
        return self.stamps - 1


class Ring:
    """Mapped memory that is handed out in order, and comes back as submissions end."""

    def __init__(self, allocation: Allocation, size: int) -> None:
        self.size, self.buffer = size, allocation.buffer
        self.address, self.mapped = allocation.address, allocation.mapped
        self.bytes = memoryview((ctypes.c_char * allocation.size).from_address(allocation.mapped)).cast("B")
        ctypes.memset(self.mapped, 0, allocation.size)  # resident from the start, so that it never looks like a leak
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
