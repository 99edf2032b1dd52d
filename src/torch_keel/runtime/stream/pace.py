"""How much work a submission may hold, and how much makes it worth sending."""

from __future__ import annotations

from torch_keel.drivers.limits import Limits

_BUDGETS_IN_FLIGHT = 4
_STEADY_SECONDS = 1.2e-3  # of work in a submission once the GPU is busy: each costs the host many ops' time
_MOST_PATIENCE = 64
_TAPER = 0.75  # of the work that is expected before the host next waits


class Pace:
    """All its times are estimated seconds of GPU work, but for those that are said to be measured."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._slowdown = self._caution = 1.0
        self._hurry = True
        self._ahead = self._since_waiting = 0.0  # in flight, and submitted since the host last waited
        self._stretch = 0.0  # submitted between the host's last two waits
        self._patience, self._last = 1, (0.0, 0.0)  # the last submission's time and estimate
        self._update()

    def _update(self) -> None:
        self.budget = self._limits.slice_seconds / self._slowdown / self._caution  # the most in one submission
        # An idle GPU gets its first work soon, and later submissions grow.
        steady = min(self._since_waiting, _STEADY_SECONDS * self._patience)
        # Programs tend to wait after the same work again. The last submissions shrink, so that little is left to run.
        if self._stretch > self._since_waiting:
            steady = min(steady, _TAPER * (self._stretch - self._since_waiting))
        wanted = max(self._limits.worth_submitting, steady, self._ahead / 4)
        self.enough = min(wanted, self.budget) if self._hurry else self.budget

    def set_caution(self, caution: float) -> None:
        """Divides the budget, while work that may have caused a loss is run again."""
        if caution != self._caution:
            self._caution = caution
            self._update()

    def set_hurry(self, hurry: bool) -> None:
        """Whether to submit early, to keep the GPU fed."""
        self._hurry = hurry
        self._update()

    def is_heavy(self, seconds: float | None = None) -> bool:
        """Whether a submission of this length, or else the recent work, is worth the delay of reading the clock."""
        return (self._ahead + self._since_waiting if seconds is None else seconds) > self.budget / 16

    @property
    def is_far_ahead(self) -> bool:
        return self._ahead > _BUDGETS_IN_FLIGHT * self.budget

    def submitted(self, estimate: float, now: float, is_alone: bool) -> None:
        """Estimates that were learnt on a cold or busy GPU are too high, and would give each op its own submission.

        So patience grows while submissions end sooner than their estimates say: each `is_alone` in flight.
        """
        elapsed = now - self._last[0]
        if is_alone and 2 * elapsed < _STEADY_SECONDS <= self._last[1]:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        elif elapsed > 2 * _STEADY_SECONDS or not is_alone:
            self._patience = max(self._patience // 2, 1)
        self._last = now, estimate
        self._ahead += estimate
        self._since_waiting += estimate
        self._update()

    def ended(self, estimate: float, was_last: bool) -> None:
        self._ahead = 0.0 if was_last else self._ahead - estimate
        self._update()

    def waited(self) -> None:
        if self._since_waiting > 2 * self._limits.worth_submitting:  # or a second read would hide the step before it
            self._stretch = self._since_waiting
        self._since_waiting = 0.0
        self._update()

    def measured(self, estimate: float, seconds: float) -> None:
        """Whole submissions show what single launches do not: the GPU being shared, or throttled."""
        ratio = seconds / estimate
        if ratio > self._slowdown and seconds > self._limits.slice_seconds:
            self._slowdown = min(ratio, 64.0)
        else:
            self._slowdown = max(1.0, self._slowdown * 0.9, min(ratio, self._slowdown))
        self._update()
