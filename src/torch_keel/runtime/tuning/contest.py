"""Times the variants of one choice on scratch memory, a short piece of work at a time."""

from __future__ import annotations

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Generic, Literal

from torch_keel.lang.symbols import resolved
from torch_keel.plans.plan import Build, Plan, V
from torch_keel.runtime import shelter
from torch_keel.runtime.calls import Free, Place, Run
from torch_keel.runtime.connection import Connection
from torch_keel.runtime.errors import Refusal
from torch_keel.runtime.gate import Gate
from torch_keel.runtime.launch.pipelines import Pipeline, Pipelines
from torch_keel.runtime.launch.routine import Routine
from torch_keel.runtime.memory.allocator import NoRoomError
from torch_keel.runtime.storage.storage import Storage

_log = logging.getLogger("torch_keel.tuning")
_MOST_SECONDS = 0.3  # of GPU time, for one choice
_CLEARLY_BETTER = 0.97  # a later variant must beat the first by more than noise
_ONES: Any = defaultdict(lambda: 1)  # for any late number

Stage = Literal["planning", "compiling", "timing"]


class Contest(Generic[V]):
    """Nothing here is journalled, or touches a storage that anyone else has."""

    def __init__(self, key: str, plan: Plan, variants: Sequence[V], build: Build[V]) -> None:
        self.key, self.variants, self._build, self._blank = key, variants, build, plan.trial()
        self.winner: V | None = None
        self.stage: Stage = "planning"
        self._pipelines: list[Pipeline] = []
        self._steps: Iterator[Stage] | None = None
        # What shows how much the program uses this choice, and what to do if another variant wins.
        self.routine: Routine | None = None
        self.may_change: Callable[[], bool] = lambda: False
        self.forgetters: deque[Callable[[], None]] = deque()
        self.lookups = self.uses_seen = self.times_seen = 0

    @property
    def uses(self) -> int:
        return self.lookups + (self.routine.runs if self.routine else 0)

    @property
    def seconds(self) -> float:
        """The GPU time that the program has spent on it."""
        return self.uses * self.routine.seconds if self.routine and self.routine.runs else 0.0

    def advance(self, gate: Gate, pipelines: Pipelines, wait: bool) -> bool:
        """Does the next piece of work; False once none is left. Unless it is to wait, compiling is no work."""
        self._steps = self._steps or self._run(gate, pipelines)
        if self.stage == "compiling" and not wait and not pipelines.are_ready(self._pipelines):
            return True
        if (stage := next(self._steps, None)) is not None:
            self.stage = stage
        return stage is not None

    def _run(self, gate: Gate, pipelines: Pipelines) -> Iterator[Stage]:
        runs, reaches = [], []
        for variant in self.variants:
            shelter.call(nullcontext(), self._build, trial := self._blank.trial(), variant)  # as any planning is
            routine = Routine(trial, pipelines)
            runs.append(Run(routine, (), [0] * trial.operands, routine.convert(_ONES)))
            reaches.append(trial.operand_bytes())
            self._pipelines += routine.pipelines
            gate.bypass("autotune", lambda connection: pipelines.start(routine.pipelines, connection.driver))
            yield "planning" if len(runs) < len(self.variants) else "compiling"
        sizes, times = [max(each) for each in zip(*reaches)], [math.inf] * len(runs)
        spent = 0.0
        for turn in range(4):  # in turns, since a GPU's clock climbs as it gets work
            for number, run in enumerate(runs):
                if spent < _MOST_SECONDS and (turn < 2 or times[number] < 1.3 * min(times)):
                    seconds = gate.bypass("autotune", _time, run, sizes, 2 if times[number] < 2e-3 else 1)
                    if seconds is None:
                        return
                    times[number], spent = min(times[number], seconds), spent + seconds * (turn > 0)
                    yield "timing"
        best = min(range(len(times)), key=lambda i: times[i] * (_CLEARLY_BETTER if i == 0 else 1))
        _log.debug("%s: %s", self.key, [(variant, f"{each * 1e6:.0f}") for variant, each in zip(self.variants, times)])
        self.winner = self.variants[best]


def _time(connection: Connection, run: Run, sizes: list[int], repeats: int) -> float | None:
    """The seconds of one run, which is infinite if it does not compile; or None if it cannot be timed now."""
    stream, allocator, routine = connection.stream, connection.allocator, run.routine
    needed = sum(sizes) + resolved(routine.nbytes, ())
    if not stream.has_clock or (
        needed > allocator.at_hand() and 2 * needed > allocator.budget("device") - allocator.allocated
    ):
        return None
    operands = [Storage(-1, size) for size in sizes]
    with allocator.uncounted():
        try:
            connection.launcher.build(routine.pipelines)
            stream.pace.set_hurry(False)  # so that the GPU does not wait for the host in mid-trial
            for storage in operands:
                connection.perform(Place(storage))
                for block in storage.blocks:
                    stream.fill(storage, block, 0x3C003C00)  # a small number in every float type
            stream.barriers.full()
            before = stream.mark()
            for _ in range(repeats):
                connection.run(run._replace(storages=[*operands, *[None] * len(routine.allocations)]))
            after = stream.mark()
            stream.synchronize()
        except (NoRoomError, Refusal) as error:
            return None if isinstance(error, NoRoomError) else math.inf
        finally:
            stream.pace.set_hurry(True)
            for storage in operands:
                connection.perform(Free(storage))
    return (after.time - before.time) / repeats
