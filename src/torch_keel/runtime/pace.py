"""How long launches take, learnt from timestamps, and so how much work a submission may hold."""

from __future__ import annotations

from torch_keel.drivers.limits import Limits
from torch_keel.plans.plan import Step
from torch_keel.plans.programs import Program

WORTH_TIMING = 5e-5  # seconds; below it the estimate hardly matters
_FASTEST_GAIN = 32  # one measurement raises a kernel's supposed speed by at most this
_TELLING = 1e-3  # seconds; a launch this long shows the kernel's speed rather than the cost of starting it


class Pace:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._parallel = limits.target.parallel
        self._slowdown = 1.0
        self.caution = 1.0  # raised while work that may have caused a loss is run again

    @property
    def budget(self) -> float:
        """The estimated seconds that one submission may hold."""
        return self._limits.slice_seconds / self._slowdown / self.caution

    def _rate(self, step: Step, program: Program) -> float:
        # Easy data says nothing of the next launch, so such a kernel is never believed quicker than an ordinary one.
        return max(program.rate, self._limits.ordinary_rate) if step.varies else program.rate

    def estimate(self, step: Step, program: Program, groups: int) -> float:
        # Fewer workgroups than fill the device take as long as those that do.
        return self._rate(step, program) * step.cost * max(groups, self._parallel)

    def slice(self, step: Step, program: Program, penalty: float) -> int:
        """The workgroups that one submission may hold."""
        return max(self._parallel, int(self.budget / (penalty * self._rate(step, program) * step.cost)))

    def measured(self, step: Step, program: Program, groups: int, seconds: float, handicapped: bool) -> None:
        """A launch is handicapped by spilled operands, or as the first, inside which some drivers compile."""
        work = step.cost * max(groups, self._parallel)
        rate = max(seconds, 1e-6) / work
        if handicapped and rate > program.rate:
            return
        if seconds >= _TELLING or work >= program.most_work or rate < program.rate:
            program.rate, program.most_work = max(rate, program.rate / _FASTEST_GAIN), max(work, program.most_work)
        if groups == step.groups and program is step.program and not step.varies:
            step.estimate, step.samples = seconds, step.samples + 1

    def submitted(self, estimate: float, seconds: float) -> None:
        """Whole submissions show what single launches do not: the GPU being shared, or throttled."""
        ratio = seconds / estimate
        if ratio > self._slowdown and seconds > self._limits.slice_seconds:
            self._slowdown = min(ratio, 64.0)
        else:
            self._slowdown = max(1.0, self._slowdown * 0.9, min(ratio, self._slowdown))
