"""What recovery needs: a snapshot of every storage, and the calls made since.

Both live in ordinary memory, because mapped memory is undefined after a loss.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

from torch_keel.drivers.limits import MiB
from torch_keel.lang.symbols import resolved
from torch_keel.runtime.calls import Call, Free, Place, Resize, Run, Write
from torch_keel.runtime.connection import Connection
from torch_keel.runtime.errors import harmless
from torch_keel.runtime.launch.routine import Routine
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.stream import transfers
from torch_keel.runtime.stream.faults import Faults

MOST_EVENTS = 400_000
_LEAST_BYTES = 128 * MiB
_LEAST_SECONDS = 10.0
_SHARE = 30  # a snapshot takes at most one part in this many of the time


class Journal:
    """Making one takes the snapshot. Its events are calls with numbers in place of objects, so that they keep nothing
    alive and the garbage collector never walks them.
    """

    def __init__(self, connection: Connection) -> None:
        stream = connection.stream
        stream.synchronize()
        started, storages = time.perf_counter(), connection.allocator.storages()
        with harmless():  # the host may have too little memory
            self._snapshot = [(each, bytearray(each.nbytes), each.spoiled) for each in storages]
        transfers.download(stream, (transfers.Range.of(each, 0, data) for each, data, _ in self._snapshot))
        stream.reach(0)
        self.events: list[tuple[Any, ...]] = []
        self.length = 0  # in events, but for frees: there are never more of those than of the others
        self._numbers: dict[Storage, int] = {}  # of the storages that are alive
        self._older: dict[int, Storage] = {}  # those that no event makes
        self._routines: dict[int, Routine] = {}
        self._count = itertools.count(1)
        self._uploaded = 0
        self._most_bytes = max(_LEAST_BYTES, sum(storage.nbytes for storage in storages))
        self._taken = time.monotonic()
        self._period = max(_LEAST_SECONDS, _SHARE * (time.perf_counter() - started))

    def _new(self, storage: Storage) -> int:
        number = self._numbers[storage] = next(self._count)
        return number

    def _number(self, storage: Storage) -> int:
        if not (number := self._numbers.get(storage)):
            self._older[number := self._new(storage)] = storage
        return number

    def note(self, call: Call) -> None:
        kind = _KINDS.index(type(call))
        self.length += not isinstance(call, Free)
        if isinstance(call, Run):
            routine, storages, offsets, late, sizes, _ = call
            self._routines[id(routine)] = routine
            given = tuple(map(self._number, storages[: routine.operands]))
            made = tuple([self._new(storages[slot]) for slot in routine.kept])
            self.events.append((kind, given, made, id(routine), tuple(offsets), tuple(late), sizes))
        elif isinstance(call, Place):
            self.events.append((kind, self._new(call.storage), call.storage.nbytes))
        else:
            self.events.append((kind, self._number(call.storage), *call[1:]))
            if isinstance(call, Free):
                del self._numbers[call.storage]
            elif isinstance(call, Write):
                self._uploaded += len(call.data)

    def storages(self) -> list[Storage]:
        """All that it would restore, and perhaps some that have been freed."""
        return [*(storage for storage, _, _ in self._snapshot), *self._numbers]

    def _calls(self) -> Iterator[Call]:
        """The events as calls again. A storage that has since died is made anew."""
        storages = self._older | {number: storage for storage, number in self._numbers.items()}

        def made(number: int, nbytes: int) -> Storage:
            storage = storages.setdefault(number, Storage(-1, nbytes))
            storage.nbytes = nbytes  # a later event may resize it
            return storage

        for code, first, *rest in self.events:
            kind = _KINDS[code]
            if kind is Run:
                routine = self._routines[rest[1]]
                slots: list[Storage | None] = [*map(storages.__getitem__, first), *[None] * len(routine.allocations)]
                for slot, number in zip(routine.kept, rest[0]):
                    slots[slot] = made(number, resolved(routine.allocations[slot], rest[-1]))
                yield Run(routine, slots, *rest[2:])
            elif kind is Place:
                yield Place(made(first, *rest))
            else:
                yield kind(storages.pop(first) if kind is Free else storages[first], *rest)

    def restore(self, connection: Connection, faults: Faults, suspect: int, caution: float) -> None:
        """Repeats everything on a new device. From event `suspect` on, submissions are cut smaller."""
        stream = connection.stream
        stream.pace.set_hurry(False)
        for storage, data, _ in self._snapshot:
            storage.nbytes = len(data)
            connection.perform(Place(storage))
            connection.perform(Write(storage, 0, data))
        stream.synchronize()
        for storage, _, cause in self._snapshot:
            faults.spoil(storage, cause)
        for position, call in enumerate(self._calls()):
            if position == suspect:
                stream.submit()
                stream.pace.set_caution(caution)
                connection.launcher.new_generation()
            stream.reach(position)
            connection.perform(call)
        stream.synchronize()
        stream.pace.set_hurry(True)
        stream.pace.set_caution(1.0)

    def due(self, waiting_anyway: bool) -> bool:
        """Sooner when the program has just read a result: the GPU is idle, and a step's activations are gone."""
        age = (time.monotonic() - self._taken) / self._period if self.events else 0
        fullness = max(2 * self.length / MOST_EVENTS, self._uploaded / self._most_bytes, age / 2)
        return fullness >= (0.5 if waiting_anyway else 1)


_KINDS: list[Any] = [Run, Place, Free, Write, Resize]
