"""What recovery needs: a snapshot of every storage, and what was done since. Both live in ordinary memory."""

from __future__ import annotations

import time
from typing import Any

from torch_keel.runtime.limits import MiB
from torch_keel.runtime.storage import Cause, Storage

MOST_EVENTS = 200_000
_LEAST_BYTES = 128 * MiB
_LEAST_SECONDS = 10.0
_SHARE = 30  # a snapshot takes at most one part in this many of the time


class Journal:
    """Its storages hold no device memory once they are freed, so it keeps nothing alive."""

    def __init__(self, snapshot: list[tuple[Storage, Any, Cause | None]], seconds: float) -> None:
        self.snapshot = snapshot
        self.events: list[tuple[Any, ...]] = []
        self.uploaded = 0
        self._most_bytes = max(_LEAST_BYTES, sum(storage.nbytes for storage, _, _ in snapshot))
        self._taken = time.monotonic()
        self._period = max(_LEAST_SECONDS, _SHARE * seconds)

    def due(self, waiting_anyway: bool) -> bool:
        """Sooner when the program has just read a result: the GPU is idle, and a step's activations are gone."""
        age = (time.monotonic() - self._taken) / self._period if self.events else 0
        fullness = max(len(self.events) / MOST_EVENTS, self.uploaded / self._most_bytes, age / 2)
        return fullness >= (0.5 if waiting_anyway else 1)
