"""How long launches take, learnt from timestamps. A launch's work is its cost times its workgroups."""

from __future__ import annotations

from typing import NamedTuple

from torch_keel.drivers.limits import Limits
from torch_keel.lang.symbols import through

WORTH_TIMING = 5e-5  # seconds; below it the estimate hardly matters
OVERHEAD = 2e-6  # seconds that a launch and its barrier take, however little it does
SHORT = 1 / 8  # of a submission's budget. A longer launch is timed whenever it runs
_FASTEST_GAIN = 32  # one measurement raises a kernel's supposed speed by at most this
_TELLING = 1e-3  # seconds; a launch this long shows the kernel's speed rather than the cost of starting it


class Span(NamedTuple):
    """One launch, on the GPU's clock."""

    op: str
    kernel: str
    start: float
    seconds: float
    traffic: float  # bytes
    flops: float


def work_of(cost: float, groups: int, parallel: int) -> float:
    """Fewer workgroups than fill the device take as long as those that do."""
    return cost * through(max, groups, parallel)


class Speed:
    """A kernel's seconds for a unit of work. Until it is measured, it is taken to be very slow."""

    def __init__(self, limits: Limits) -> None:
        self._rate, self._ordinary = limits.first_rate, limits.ordinary_rate
        self._most_work = 0.0  # of any measured launch

    def rate(self, varies: bool) -> float:
        # Easy data says nothing of the next launch, so such a kernel is never believed quicker than an ordinary one.
        return max(self._rate, self._ordinary) if varies else self._rate

    def measured(self, work: float, seconds: float, handicapped: bool) -> bool:
        """A launch is handicapped by spilled operands, or as the first, inside which some drivers compile.

        That can only show a kernel to be quicker. False if it showed nothing.
        """
        rate = max(seconds, 1e-6) / work
        if not seconds or (handicapped and rate > self._rate):  # no launch takes no time, whatever the clock says
            return False
        if seconds >= _TELLING or work >= self._most_work or rate < self._rate:
            self._rate, self._most_work = max(rate, self._rate / _FASTEST_GAIN), max(work, self._most_work)
        return True
