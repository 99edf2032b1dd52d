"""When work must wait for earlier work.

Each barrier starts an epoch, and a storage remembers the epochs of its last use and of its last write. Work needs a
barrier only if it would touch what was written in this epoch, or write what was touched in it. The barriers within one
plan are fixed when it is built: see `Plan.waves`.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch_keel.drivers.interface import Recorder
from torch_keel.runtime.storage.storage import Storage


def conflicts(reads: Iterable[Storage], writes: Iterable[Storage], epoch: int) -> list[bool]:
    found = []  # by loops, since a comprehension is a call before Python 3.12
    for storage in reads:
        found.append(storage.written >= epoch)
    for storage in writes:
        found.append(storage.used >= epoch)
    return found


def stamp(reads: Iterable[Storage], writes: Iterable[Storage], epoch: int) -> None:
    for storage in reads:
        storage.used = epoch
    for storage in writes:
        storage.used = storage.written = epoch


class Barriers:
    """Records a stream's barriers, and counts its epochs."""

    def __init__(self) -> None:
        self.epoch = self._copy_epoch = 1  # the cheaper barriers, between kernels, start no new epoch for copies
        self._copying = False  # a copy has been recorded since the last full barrier

    def begin(self, commands: Recorder) -> None:
        """Goes on in a new submission, which may overlap the one before."""
        self._commands = commands
        self.full()

    def full(self) -> None:
        self._commands.barrier()
        self.epoch = self._copy_epoch = self.epoch + 1
        self._copying = False

    def between_kernels(self) -> None:
        if self._copying:
            self.full()
        else:
            self._commands.kernel_barrier()
            self.epoch += 1

    def before_copy(self, reads: Iterable[Storage], writes: Iterable[Storage]) -> None:
        if any(conflicts(reads, writes, self._copy_epoch)):
            self.full()
        self._copying = True
        stamp(reads, writes, self.epoch)
