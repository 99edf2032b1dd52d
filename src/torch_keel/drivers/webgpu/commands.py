"""Commands as a list, which the child carries out when it is submitted."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from torch_keel.drivers.webgpu.process import Child

_LONGEST_NAP = 1e-3  # seconds


class Recorder:
    """See `drivers.interface.Reusable`. wgpu works out its own barriers."""

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self.recorded: list[tuple[Any, ...]] = []

    def bind(self, pipeline: int) -> None:
        self._pipeline = pipeline

    def push(self, size: int, record: bytes) -> None:
        self._record = record

    def dispatch(self, columns: int, rows: int, layers: int) -> None:
        self.recorded.append(("launch", self._pipeline, self._record, columns, rows))

    def barrier(self) -> None:
        pass

    kernel_barrier = end = barrier


class Commands(Recorder):
    """See `drivers.interface.Commands`. A buffer's handle is its address."""

    def __init__(self, child: Child, serials: Iterator[int], stamps_address: int) -> None:
        super().__init__()
        self._child, self._serials, self._stamps_address = child, serials, stamps_address
        self._words, self._serial = memoryview(child.shared).cast("Q"), 0

    def begin(self) -> None:
        super().begin()
        self._stamps = 0

    def copy(self, source: int, start: int, target: int, at: int, size: int) -> None:
        self.recorded.append(("copy", source + start, target + at, size))

    def fill(self, target: int, at: int, size: int, word: int) -> None:
        self.recorded.append(("fill", target + at, size, word))

    def update(self, target: int, data: bytes) -> None:
        self.recorded.append(("update", target, data))

    def execute(self, reusable: Recorder) -> None:
        self.recorded += reusable.recorded

    def stamp(self, slot: int) -> None:
        self.recorded.append(("stamp", slot))
        self._stamps = max(self._stamps, slot + 1)

    def submit(self) -> None:
        self._serial = next(self._serials)
        self._child.tell("submit", self._serial, self.recorded, self._stamps, self._stamps_address)

    def done(self) -> bool:
        if self._words[0] < self._serial:
            self._child.check()
        return self._words[0] >= self._serial

    def wait(self, seconds: float) -> bool:
        started = time.perf_counter()
        while not self.done():
            if (waited := time.perf_counter() - started) > seconds:
                return False
            time.sleep(min(waited / 16, _LONGEST_NAP))
        return True

    def stamps(self, count: int) -> list[int]:
        return self._words[self._stamps_address // 8 :][:count].tolist()
