"""What recovery needs: a snapshot of every storage, and what was done since. Both live in ordinary memory."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

from torch_keel.drivers.limits import MiB
from torch_keel.plans.plan import Plan
from torch_keel.runtime.storage import Cause, Storage

MOST_EVENTS = 400_000
_LEAST_BYTES = 128 * MiB
_LEAST_SECONDS = 10.0
_SHARE = 30  # a snapshot takes at most one part in this many of the time


class Journal:
    """Events hold numbers, not objects. So they keep nothing alive, and the garbage collector never walks them."""

    def __init__(self, snapshot: list[tuple[Storage, Any, Cause | None]], seconds: float) -> None:
        self.snapshot = snapshot
        self.events: list[tuple[Any, ...]] = []
        self._numbers: dict[Storage, int] = {}  # of the storages that are alive
        self._older: dict[int, Storage] = {}  # those that no event makes
        self._plans: dict[int, Plan] = {}
        self._count = itertools.count(1)
        self.uploaded = 0
        self._most_bytes = max(_LEAST_BYTES, sum(storage.nbytes for storage, _, _ in snapshot))
        self._taken = time.monotonic()
        self._period = max(_LEAST_SECONDS, _SHARE * seconds)

    def _new(self, storage: Storage) -> int:
        number = self._numbers[storage] = next(self._count)
        return number

    def _old(self, storage: Storage) -> int:
        number = self._new(storage)
        self._older[number] = storage
        return number

    def note(self, event: str, *args: Any) -> None:
        """Takes a method of Connection, and its arguments. A call of "free" may have many storages."""
        numbers = self._numbers
        if event == "run":
            plan, storages, offsets, late = args
            self._plans[id(plan)] = plan
            given = [numbers.get(each) or self._old(each) for each in storages[: plan.operands]]
            made = [
                0 if slot in plan.scratch else self._new(storages[slot]) for slot in range(len(given), len(storages))
            ]
            self.events.append((event, id(plan), (*given, *made), tuple(offsets), tuple(late)))
        elif event == "free":
            self.events.append((event, *[numbers.get(each) or self._old(each) for each in args]))
            for storage in args:
                del numbers[storage]
        elif event == "place":
            self.events.append((event, self._new(args[0]), args[0].nbytes))
        else:
            self.events.append((event, numbers.get(args[0]) or self._old(args[0]), *args[1:]))
            self.uploaded += len(args[-1])

    def calls(self, device: Any) -> Iterator[tuple[int, str, tuple[Any, ...]]]:
        """The events as calls again, each with its position. A storage that has since died gets a stand-in."""
        storages = self._older | {number: storage for storage, number in self._numbers.items()}

        def made(number: int, nbytes: int) -> Storage:
            return storages.setdefault(number, Storage(device, nbytes)) if number else Storage(device, nbytes)

        for position, (event, first, *rest) in enumerate(self.events):
            if event == "run":
                plan, (numbers, offsets, late) = self._plans[first], rest
                given = [storages[number] for number in numbers[: plan.operands]]
                given += map(made, numbers[plan.operands :], plan.allocations)
                yield position, event, (plan, given, list(offsets), late)
            elif event == "free":
                yield from ((position, event, (storages.pop(number),)) for number in (first, *rest))
            else:
                yield position, event, (made(first, *rest),) if event == "place" else (storages[first], *rest)

    def due(self, waiting_anyway: bool) -> bool:
        """Sooner when the program has just read a result: the GPU is idle, and a step's activations are gone."""
        age = (time.monotonic() - self._taken) / self._period if self.events else 0
        fullness = max(len(self.events) / MOST_EVENTS, self.uploaded / self._most_bytes, age / 2)
        return fullness >= (0.5 if waiting_anyway else 1)
