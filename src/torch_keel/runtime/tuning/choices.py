"""The variant that has been found best for each class of sizes, remembered by device and driver."""

from __future__ import annotations

import json
from collections.abc import Sequence

from torch_keel.drivers.adapter import Adapter
from torch_keel.plans.plan import V
from torch_keel.runtime import disk_cache

_MOST_REMEMBERED = 20_000


class Choices:
    """It reads its file at first use, and merges with what other processes have written there when it saves."""

    def __init__(self, adapter: Adapter) -> None:
        self._file = f"choices-{adapter.cache_key}.json"
        self._known: dict[str, str] | None = None
        self._saver = disk_cache.Saver(self._file)
        self.changes = 0

    def _stored(self) -> dict[str, str]:
        return dict(json.loads(disk_cache.read(self._file) or "{}"))

    @property
    def known(self) -> dict[str, str]:
        if self._known is None:
            self._known = self._stored()
        return self._known

    def among(self, key: str, variants: Sequence[V]) -> V:
        best = self.known.get(key)
        return next((each for each in variants if repr(each) == best), variants[0]) if best else variants[0]

    def settle(self, key: str, variant: object) -> None:
        self.known[key] = repr(variant)
        self._saver.soon(self._merged)
        self.changes += 1

    @property
    def is_full(self) -> bool:
        return len(self.known) > 2 * _MOST_REMEMBERED

    def save(self) -> None:
        self._saver.now()

    def _merged(self) -> bytes:
        return json.dumps(dict(list((self._stored() | self.known).items())[-_MOST_REMEMBERED:])).encode()
