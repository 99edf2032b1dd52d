"""A finished plan, with what the runtime learns of it as it runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch_keel.lang.symbols import Sized, resolved, through
from torch_keel.plans.plan import Plan
from torch_keel.plans.steps import Step
from torch_keel.runtime.launch.arguments import Form, Keep
from torch_keel.runtime.launch.pipelines import Pipelines
from torch_keel.runtime.launch.timing import WORTH_TIMING, work_of
from torch_keel.runtime.storage.pool import Request, request_for
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.stream.faults import Effects


class Launch:
    """A step as the runtime keeps it, and how quick it has been found to be."""

    __slots__ = (
        *("op", "program", "pipeline", "paged_program", "form", "groups", "cost", "work", "varies", "reads", "writes"),
        *("origin", "waits", "first_late", "traffic", "flops", "rate", "trusted", "_samples"),
    )

    def __init__(self, plan: Plan, step: Step, pipelines: Pipelines, keep: Keep, waits: bool, first_late: int) -> None:
        self.op, self.program, self.pipeline = step.op, step.program, pipelines.of(step.program)
        self.paged_program = step.paged_program
        self.form = Form.of(step.arguments, keep, ends_in_report=bool(step.program.faults))
        self.groups: int | Sized = keep(step.groups)
        self.cost: float | Sized = keep(step.cost)
        self.work: float | Sized = keep(work_of(step.cost, step.groups, plan.target.parallel))
        self.varies, self.reads, self.writes = bool(step.varies), tuple(step.reads), tuple(step.writes)
        self.origin = step if plan.origins else None
        self.waits = waits  # a barrier stands between it and the launch before
        self.first_late = first_late
        self.traffic: int | Sized = keep(step.traffic)
        self.flops: float | Sized = keep(step.flops)
        self.rate, self.trusted, self._samples = 0.0, 0.0, 0  # its seconds for a unit of work, up to so much work

    def measured(self, work: float, seconds: float) -> None:
        self._samples += 1
        if self._samples > 1 and 2 * work >= self.trusted:  # the first time, the GPU may have been cold
            self.rate, self.trusted = seconds / work, 2 * work

    def seconds(self, work: float) -> float | None:
        """None while it is worth timing."""
        if work > self.trusted or self._samples < 2:
            rate = self.pipeline.speed.rate(self.varies)
            if not self.varies and rate * work > WORTH_TIMING:
                return None
            self.rate, self.trusted = rate, math.inf if self.varies else WORTH_TIMING / rate
        return self.rate * work


class Accesses(NamedTuple):
    """The slots that some steps only read, and those that they write."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]

    @staticmethod
    def of(steps: Iterable[Step]) -> Accesses:
        reads, writes = set(), set()
        for step in steps:
            reads.update(step.reads)
            writes.update(step.writes)
        return _shared(Accesses(tuple(sorted(reads - writes)), tuple(sorted(writes))))


@functools.lru_cache(maxsize=1024)
def _shared(accesses: Accesses) -> Accesses:
    """Most routines have one of a few."""
    return accesses


class Run(NamedTuple):
    """A call that runs a routine. It has a storage for each slot, with None for scratch, and each operand's offset."""

    routine: Routine
    storages: Sequence[Any]
    offsets: Sequence[int]
    late: Sequence[float] = ()  # what `Routine.convert` made of the numbers
    sizes: Sequence[Any] = ()  # the values of all that is `Sized` in the routine
    numbers: Sequence[Any] = ()  # as the caller gave them, for a capture

    @property
    def effects(self) -> Effects:
        return self.routine.effects


Fields = tuple[Any, ...]  # a Run's, in a plain tuple, which is made and freed several times as fast


class Routine:
    """For the garbage collector's sake it keeps few objects, and so not its plan. Its launches are in order."""

    def __init__(self, plan: Plan, pipelines: Pipelines, keep: Keep = lambda value: value) -> None:
        scratch, waves = set(plan.scratch), plan.waves()
        self.name, self.operands, self.indirect = plan.name, plan.operands, plan.indirect
        self.scratch = tuple(plan.scratch)
        self.plan: Plan | None = None  # for a capture, which takes it apart
        self.launches: list[Launch] = []
        self.conversions: list[tuple[int, Callable[[Any], float]]] = []  # for each late argument, its source
        for number, wave in enumerate(waves):
            for step in wave:
                waits = number > 0 and step is wave[0]
                self.launches.append(Launch(plan, step, pipelines, keep, waits, len(self.conversions)))
                parts = (step.arguments, *(table for _, table in step.arguments.tables))
                self.conversions += [late[1:] for part in parts for late in part.late]
        self.pipelines = tuple({launch.pipeline: None for launch in self.launches})
        # Only its first wave can conflict with earlier work, and only its last with later work.
        self.first, self.last = Accesses.of(waves[0] if waves else ()), Accesses.of(waves[-1] if waves else ())
        self.earlier = Accesses.of(step for wave in waves[:-1] for step in wave)
        overwritten = {slot: keep(nbytes) for slot, nbytes in plan.overwritten.items()}
        reads, writes = (tuple(sorted(slots - scratch)) for slots in (plan.reads, plan.writes))
        self.effects = Effects(plan.name, reads, writes, overwritten, plan.origins)
        self.allocations: dict[int, int | Sized] = dict(enumerate(map(keep, plan.allocations), plan.operands))
        self.blocks: tuple[Request | Sized, ...] = tuple([keep(through(request_for, n)) for n in plan.allocations])
        self.kept = tuple([slot for slot in self.allocations if slot not in scratch])
        self.nbytes: int | Sized = keep(sum(plan.allocations))
        self.seconds = math.inf  # of its last run. So a first run leaves the backlog at once, and starts to compile
        self.runs = 0
        self.shortcut: Callable[[Fields], bool] | None = None
        self.recording: Any = None  # the replayer's
        self.generation = -1  # the launcher's, when the shortcut or the recording was made

    def convert(self, late: Sequence[Any]) -> list[float]:
        """The late arguments of all its launches, from the numbers of a call. It raises for one that does not fit."""
        return [convert(late[source]) for source, convert in self.conversions]

    def run(self, index: int, operands: Sequence[Storage], offsets: Sequence[int], late: Sequence[Any] = ()) -> Run:
        """A call, with new storages on the device of that index for the results. Not for symbolic plans."""
        storages: list[Storage | None] = [*operands, *[None] * len(self.allocations)]
        for slot in self.kept:
            storages[slot] = Storage(index, resolved(self.allocations[slot], ()))
        return Run(self, storages, offsets, self.convert(late) if self.conversions else (), (), late)
