"""Picks among a kernel's variants by timing them on scratch memory, and remembers by device and driver."""

from __future__ import annotations

import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch_keel.plans.plan import Plan
from torch_keel.runtime import disk_cache
from torch_keel.runtime.allocator import NoRoomError
from torch_keel.runtime.connection import Connection
from torch_keel.runtime.storage import Storage
from torch_keel.settings import settings

if TYPE_CHECKING:
    from torch_keel.runtime.device import Device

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
    def __init__(self, device: Device) -> None:
        self._device, self._file = device, f"tuning-{device.adapter.cache_key}.json"
        self._known: dict[str, str] | None = None
        self._unsaved = False
        self._allowance, self._since = _SECONDS_A_MINUTE, time.monotonic()

    def _stored(self) -> dict[str, str]:
        return dict(json.loads(disk_cache.read(self._file) or "{}"))

    def save(self) -> None:
        if self._unsaved and self._known:
            merged = list((self._stored() | self._known).items())[-_MOST_REMEMBERED:]
            disk_cache.write(self._file, json.dumps(dict(merged)).encode())

    def choose(
        self, plan: Plan, kind: Any, sizes: Sequence[int], variants: Sequence[Any], build: Callable[..., None]
    ) -> Any:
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
        times = self._device.attempt("autotune", self._time, trials)
        self._allowance = allowance - (time.monotonic() - now)
        if not times:
            return variants[0]
        best = min(range(len(times)), key=lambda i: times[i] * (_CLEARLY_BETTER if i == 0 else 1))
        _log.debug("%s: %s", key, [(variant, round(seconds * 1e6)) for variant, seconds in zip(variants, times)])
        known[key], self._unsaved = repr(variants[best]), True
        return variants[best]

    def _time(self, link: Connection, trials: list[Plan]) -> list[float]:
        """Nothing here is journalled, or touches a storage that anyone else has."""
        device, memory = self._device, link.memory
        if not link.stream.has_clock:
            return []
        sizes = [max(each) for each in zip(*(trial.operand_bytes() for trial in trials))]
        if (
            sum(sizes) + max(sum(trial.allocations) for trial in trials)
            > (memory.budget("device") - memory.allocated) / 2
        ):
            return []
        link.launcher.build([step.program for trial in trials for step in trial.steps])
        operands, peak = [Storage(device, size) for size in sizes], memory.peak_allocated
        times: list[float] = []

        def run(trial: Plan, repeats: int) -> float:
            before = link.stream.mark()
            for _ in range(repeats):
                storages = [*operands, *(Storage(device, size) for size in trial.allocations)]
                link.run(trial, storages, [0] * len(storages), _ONES)
            after = link.stream.mark()
            link.stream.synchronize()
            return (after.time - before.time) / repeats

        try:
            for storage in operands:
                link.place(storage)
                for block in storage.blocks:
                    link.stream.fill(storage, block, 0x3C003C00)  # a small number in every float type
            link.stream.hurry = False  # so that the GPU does not wait for the host in mid-trial
            for trial in trials:
                if 4 * sum(times) < _TRIAL_SECONDS:
                    times.append(min(run(trial, 1) for _ in range(2)))  # the stream learns its speed meanwhile
            # In turns, since a GPU's clock climbs as it gets work.
            for _ in range(3 if 8 * sum(times) < _TRIAL_SECONDS else 1):
                times = [min(time, run(trial, 2)) for trial, time in zip(trials, times)]
        except NoRoomError:
            return []
        finally:
            link.stream.hurry, memory.peak_allocated = True, peak
            for storage in operands:
                link.free(storage)
        return times
