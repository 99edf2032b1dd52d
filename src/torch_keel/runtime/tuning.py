"""Picks among a kernel's variants by timing them on scratch memory, and remembers by device and driver."""

from __future__ import annotations

import json
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch_keel.drivers.adapter import Adapter
from torch_keel.plans.plan import Build, Plan, V
from torch_keel.runtime import disk_cache
from torch_keel.runtime.calls import Free, Place, Run
from torch_keel.runtime.connection import Connection
from torch_keel.runtime.gate import Gate
from torch_keel.runtime.launch.routine import Routine
from torch_keel.runtime.memory.allocator import NoRoomError
from torch_keel.runtime.recovery.supervisor import Supervisor
from torch_keel.runtime.storage.leases import MOST_BYTES
from torch_keel.runtime.storage.storage import Storage
from torch_keel.settings import settings

_log = logging.getLogger("torch_keel.tuning")
_MOST_REMEMBERED = 20_000
_TRIAL_SECONDS = 0.3  # of GPU time, for one choice among variants
_SECONDS_A_MINUTE = 8.0  # of all tuning; past it the rules choose, so that a first step is never long
_CLEARLY_BETTER = 0.97  # a later variant must beat an earlier one by more than noise
_ONES: Any = defaultdict(lambda: 1)  # for any late number


def _size_class(size: int) -> int:
    """Sizes within about an eighth of each other share their tuning."""
    step = 1 << max(0, size.bit_length() - 3)
    return -(-size // step) * step


class Tuner:
    """A plan's advisor: see `plans.plan.Advisor`."""

    def __init__(self, gate: Gate, supervisor: Supervisor, adapter: Adapter) -> None:
        self._gate, self._supervisor, self._file = gate, supervisor, f"tuning-{adapter.cache_key}.json"
        self._known: dict[str, str] | None = None
        self._unsaved = False
        self._allowance, self._since = _SECONDS_A_MINUTE, time.monotonic()

    def _stored(self) -> dict[str, str]:
        return dict(json.loads(disk_cache.read(self._file) or "{}"))

    def save(self) -> None:
        if self._unsaved and self._known:
            merged = list((self._stored() | self._known).items())[-_MOST_REMEMBERED:]
            disk_cache.write(self._file, json.dumps(dict(merged)).encode())

    def require_room(self, name: str, nbytes: int) -> None:
        def check(connection: Connection) -> None:
            if nbytes > min(MOST_BYTES, connection.allocator.budget("device") + connection.allocator.budget("host")):
                raise NoRoomError(nbytes)

        self._gate.bypass(name, check)

    def choose(self, plan: Plan, kind: object, sizes: Sequence[int], variants: Sequence[V], build: Build[V]) -> V:
        if not settings.autotune or plan.target.emulated or len(variants) < 2:
            return variants[0]
        known = self._known = self._stored() if self._known is None else self._known
        key = repr((kind, *map(_size_class, sizes)))
        if key in known:
            return next((each for each in variants if repr(each) == known[key]), variants[0])
        now = time.monotonic()
        self._allowance = min(_SECONDS_A_MINUTE, self._allowance + (now - self._since) * _SECONDS_A_MINUTE / 60)
        self._since, allowance = now, self._allowance
        if allowance <= 0 or len(known) > 2 * _MOST_REMEMBERED:
            return variants[0]
        trials = [plan.trial() for _ in variants]
        for trial, variant in zip(trials, variants):
            build(trial, variant)
        routines = [Routine(trial, self._supervisor.pipelines) for trial in trials]
        runs = [Run(each, (), [0] * each.plan.operands, each.convert(_ONES)) for each in routines]
        times = self._gate.bypass("autotune", _time, runs)
        self._allowance = allowance - (time.monotonic() - now)
        if not times:
            return variants[0]
        best = min(range(len(times)), key=lambda i: times[i] * (_CLEARLY_BETTER if i == 0 else 1))
        _log.debug("%s: %s", key, [(variant, round(seconds * 1e6)) for variant, seconds in zip(variants, times)])
        known[key], self._unsaved = repr(variants[best]), True
        return variants[best]


def _time(connection: Connection, runs: list[Run]) -> list[float]:
    """Nothing here is journalled, or touches a storage that anyone else has. The runs come without storages."""
    stream, allocator, plans = connection.stream, connection.allocator, [run.routine.plan for run in runs]
    sizes = [max(each) for each in zip(*(plan.operand_bytes() for plan in plans))]
    needed = sum(sizes) + max(run.routine.nbytes for run in runs)
    if not stream.has_clock or needed > (allocator.budget("device") - allocator.allocated) / 2:
        return []
    connection.launcher.build(pipeline for run in runs for pipeline in run.routine.pipelines)
    operands = [Storage(-1, size) for size in sizes]
    times: list[float] = []

    def seconds_of(run: Run, repeats: int) -> float:
        before = stream.mark()
        for _ in range(repeats):
            connection.run(run._replace(storages=[*operands, *[None] * len(run.routine.plan.allocations)]))
        after = stream.mark()
        stream.synchronize()
        return (after.time - before.time) / repeats

    with allocator.uncounted():
        try:
            for storage in operands:
                connection.perform(Place(storage))
                for block in storage.blocks:
                    stream.fill(storage, block, 0x3C003C00)  # a small number in every float type
            stream.pace.set_hurry(False)  # so that the GPU does not wait for the host in mid-trial
            for run in runs:
                if 4 * sum(times) < _TRIAL_SECONDS:
                    times.append(min(seconds_of(run, 1) for _ in range(2)))  # the stream learns its speed meanwhile
            # In turns, since a GPU's clock climbs as it gets work.
            for _ in range(3 if 8 * sum(times) < _TRIAL_SECONDS else 1):
                times = [min(best, seconds_of(run, 2)) for run, best in zip(runs, times)]
        except NoRoomError:
            return []
        finally:
            stream.pace.set_hurry(True)
            for storage in operands:
                connection.perform(Free(storage))
    return times
