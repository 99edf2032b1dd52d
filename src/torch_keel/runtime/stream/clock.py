"""The GPU's clock, which may wrap, and may stop."""

from __future__ import annotations

from collections.abc import Sequence

from torch_keel.runtime.stream.batch import Timing

_MOST_STANDSTILLS = 3


class Clock:
    """Turns timestamps into seconds that only grow, and that start where the host's clock stood."""

    def __init__(self, tick_seconds: float, bits: int) -> None:
        self._tick, self._wrap = tick_seconds, 1 << bits
        self._origin = 0.0  # the host's time at the first timestamp
        self._last: tuple[int, int, float] | None = None  # a timestamp, the ticks up to it, and the host's time then
        self._standstills = 0  # submissions in a row in which all the work seemed to take no time

    @property
    def has_stopped(self) -> bool:
        return self._standstills >= _MOST_STANDSTILLS

    def read(self, stamps: Sequence[int], timings: Sequence[Timing], submitted_at: float) -> None:
        """Tells each of a submission's timings its start and its length."""
        if self._last is None:
            self._origin, self._last = submitted_at, (stamps[0], 0, submitted_at)
        stamp, ticks, then = self._last
        # A wrap takes minutes or more, so the host's clock is easily good enough to count them.
        passed = stamps[0] - stamp
        ticks += passed + self._wrap * round(((submitted_at - then) / self._tick - passed) / self._wrap)
        self._last = stamps[0], ticks, submitted_at

        def between(first: int, last: int) -> int:
            """Zero if the clock went backwards, which is likelier than that it went half the way round."""
            passed = (stamps[last] - stamps[first]) % self._wrap
            return passed if 2 * passed < self._wrap else 0

        if lengths := [between(first, last) for first, last, _ in timings if first != last]:
            self._standstills = 0 if any(lengths) and not self.has_stopped else self._standstills + 1
        for first, last, tell in timings:
            tell(self._origin + (ticks + between(0, first)) * self._tick, between(first, last) * self._tick)
