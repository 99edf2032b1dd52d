"""How much time may go on planning calls for which a plan of other sizes would do."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable

_SHARE, _MOST_AT_A_TIME = 0.05, 0.02  # of the time, and seconds in one go
_AT_FIRST = 0.5  # seconds
_QUIET_SECONDS, _QUIET_CALLS = 0.5, 8  # without a new size. Layers of one shape repeat a call a few times in any step
_RAGGED_FROM = 1500  # sets of sizes, over all ops. A large model whose shapes repeat has a few hundred


class Allowance:
    """It watches new sizes arrive. While they do, better plans get a small share of the time; after that, all of it."""

    def __init__(self) -> None:
        self._seconds = _AT_FIRST
        self._since = self._last_new = time.monotonic()
        self._news = 0
        self._calls: Counter[Hashable] = Counter()  # since the last new sizes

    def note_new_sizes(self) -> None:
        self._news, self._last_new = self._news + 1, time.monotonic()
        self._calls.clear()

    @property
    def is_ragged(self) -> bool:
        """Whether the program has met so many sizes that it can be expected to meet more."""
        return self._news > _RAGGED_FROM

    def permits(self, key: Hashable) -> bool:
        """Asked at each call that lacks the best plan."""
        now = time.monotonic()
        earned, self._since = _SHARE * (now - self._since), now
        self._seconds = max(self._seconds, min(self._seconds + earned, _MOST_AT_A_TIME))
        self._calls[key] += 1
        return self._seconds > 0 or (now > self._last_new + _QUIET_SECONDS and self._calls[key] >= _QUIET_CALLS)

    def spend(self, seconds: float) -> None:
        self._seconds = max(self._seconds - seconds, -1.0)
