"""A finished plan, with what the runtime learns of it as it runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch_keel.plans.plan import Plan
from torch_keel.plans.steps import Step
from torch_keel.runtime.launch.pipelines import Pipeline, Pipelines
from torch_keel.runtime.launch.timing import WORTH_TIMING, work_of
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.stream.faults import Effects


class Launch:
    """A step in its routine, and how long it has been found to take."""

    def __init__(self, step: Step, pipeline: Pipeline, parallel: int, waits: bool, first_late: int) -> None:
        self.step, self.pipeline, self.first_late = step, pipeline, first_late
        self.waits = waits  # a barrier stands between it and the launch before
        self.work = work_of(step.cost, step.groups, parallel)
        self._seconds, self._samples = 0.0, 0

    def measured(self, seconds: float) -> None:
        self._seconds, self._samples = seconds, self._samples + 1

    def seconds(self) -> float | None:
        """None while it is worth timing."""
        if self._samples > 1:
            return self._seconds
        seconds = self.pipeline.speed.rate(self.step.varies) * self.work
        return seconds if seconds <= WORTH_TIMING or self.step.varies else None


class Accesses(NamedTuple):
    """The slots that some steps only read, and those that they write."""

    reads: list[int]
    writes: list[int]

    @staticmethod
    def of(steps: Iterable[Step]) -> Accesses:
        reads, writes = set(), set()
        for step in steps:
            reads.update(step.reads)
            writes.update(step.writes)
        return Accesses(sorted(reads - writes), sorted(writes))


class Run(NamedTuple):
    """A call that runs a routine. It has a storage for each slot, with None for scratch, and each operand's offset."""

    routine: Routine
    storages: Sequence[Any]
    offsets: Sequence[int]
    late: Sequence[float] = ()  # what `Routine.convert` made of the numbers
    numbers: Sequence[Any] = ()  # as the caller gave them, for a capture

    @property
    def effects(self) -> Effects:
        return self.routine.effects


class Routine:
    """Its launches stand in the order in which they run."""

    def __init__(self, plan: Plan, pipelines: Pipelines) -> None:
        self.plan, scratch, waves = plan, set(plan.scratch), plan.waves()
        self.launches: list[Launch] = []
        self.conversions: list[tuple[int, Callable[[Any], float]]] = []  # for each late argument, its source
        for number, wave in enumerate(waves):
            for step in wave:
                waits, pipeline = number > 0 and step is wave[0], pipelines.of(step.program)
                self.launches.append(Launch(step, pipeline, plan.target.parallel, waits, len(self.conversions)))
                self.conversions += [late[1:] for part in step.arguments.parts() for late in part.late]
        self.pipelines = list({launch.pipeline: None for launch in self.launches})
        # Only its first wave can conflict with earlier work, and only its last with later work.
        self.first, self.last = Accesses.of(waves[0] if waves else ()), Accesses.of(waves[-1] if waves else ())
        self.earlier = Accesses.of(step for wave in waves[:-1] for step in wave)
        self.effects = Effects(plan.name, plan.reads - scratch, plan.writes - scratch, plan.overwritten, plan.origins)
        self.kept = [
            slot for slot in range(plan.operands, plan.operands + len(plan.allocations)) if slot not in scratch
        ]
        self.nbytes = sum(plan.allocations)
        self.seconds = math.inf  # of its last run. So a first run leaves the backlog at once, and starts to compile
        self.runs = 0
        self.shortcut: Callable[[Run], bool] | None = None
        self.recording: Any = None  # the replayer's
        self.generation = -1  # the launcher's, when the shortcut or the recording was made

    def convert(self, late: Sequence[Any]) -> list[float]:
        """The late arguments of all its launches, from the numbers of a call. It raises for one that does not fit."""
        return [convert(late[source]) for source, convert in self.conversions]

    def run(self, index: int, operands: Sequence[Storage], offsets: Sequence[int], late: Sequence[Any] = ()) -> Run:
        """A call, with new storages on the device of that index for the results."""
        plan = self.plan
        storages: list[Storage | None] = [*operands, *[None] * len(plan.allocations)]
        for slot in self.kept:
            storages[slot] = Storage(index, plan.allocations[slot - plan.operands])
        return Run(self, storages, offsets, self.convert(late) if self.conversions else (), late)
