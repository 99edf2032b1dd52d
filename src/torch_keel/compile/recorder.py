"""Captures any eager code for `torch.keel.Graph`. Its calls are noted as they come, and planned together at the end."""

from __future__ import annotations

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from torch_keel.bridge import capturing, generators
from torch_keel.compile.capture import Capture
from torch_keel.compile.draws import Draws
from torch_keel.compile.segment import Segment
from torch_keel.ops.moving.copies import copy_from
from torch_keel.runtime import shelter
from torch_keel.runtime.calls import Call, Place, Resize, Run, made_by, name_of, needed_by
from torch_keel.runtime.device import Device
from torch_keel.runtime.storage import leases
from torch_keel.runtime.storage.storage import Storage

_NOT_REPLAYED = "This tensor was made while a graph was captured, and has no values until the graph is replayed."
_NOT_CAPTURED = "This tensor was made while a graph was captured, and has no values, since that capture failed."


class Recording(NamedTuple):
    """A finished capture. It works on the storages that it was captured with, and keeps them alive."""

    segment: Segment
    handles: dict[Storage, object]
    uploads: list[tuple[Tensor, Tensor]]  # a host tensor, and its stage on the device
    draws: list[tuple[torch.Generator, int]]  # how many keys a replay takes from each

    def replay(self) -> None:
        for source, stage in self.uploads:
            copy_from(source, stage)
        keys = [key for generator, count in self.draws for key in generators.draw_keys(count, generator)]
        count = len(self.handles)
        self.segment.run([None] * count, list(self.handles), [0] * count, keys)


class Recorder:
    """Observes this thread's ops from `begin` to `finish` or `abandon`."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._runs: list[Run] = []
        self._made: dict[Storage, None] = {}
        self._handles: dict[Storage, object] = {}  # PyTorch's, for storages from before the capture
        self._uploads: list[tuple[Tensor, Tensor]] = []
        self._draws: dict[int, Draws] = {}  # by the id of the generator

    @property
    def is_empty(self) -> bool:
        return not self._runs

    def begin(self) -> None:
        capturing.begin(self)
        self._draws_from(generators.default_generator(self.device.index))

    # As an observer

    def take(self, call: Call) -> bool:
        if isinstance(call, Resize) and call.nbytes:
            if call.storage in self._made:  # its buffer has the larger size from the start
                call.storage.nbytes = max(call.nbytes, call.storage.nbytes)
            return call.storage in self._made
        if not (isinstance(call, Place) or (isinstance(call, Run) and call.routine.plan)):
            raise RuntimeError(f"{name_of(call)} cannot be captured in a graph. Do it before or after the capture.")
        self._handles |= {
            each: leases.owner(each) for each in needed_by(call) if each.nbytes and each not in self._made
        }
        self._made |= dict.fromkeys(made_by(call))
        if isinstance(call, Run):
            self._runs.append(call)
        return True

    def draw_key(self, generator: torch.Generator | None) -> int:
        return self._draws_from(generator or generators.default_generator(self.device.index)).draw()

    def _draws_from(self, generator: torch.Generator) -> Draws:
        if id(generator) not in self._draws:
            self._draws[id(generator)] = Draws(generator)
        return self._draws[id(generator)]

    def stage(self, target: Tensor, source: Tensor) -> Tensor:
        return shelter.call(nullcontext(), self._stage, target, source)

    def _stage(self, target: Tensor, source: Tensor) -> Tensor:
        capturing.end()
        try:
            self._uploads.append((source.detach(), stage := copy_from(source, torch.empty_like(target))))
        finally:
            capturing.begin(self)
        return stage

    # Ending

    def abandon(self) -> None:
        self._stop()
        self._give_memory(survivors := self._survivors())
        self.device.spoil(survivors, _NOT_CAPTURED)

    def finish(self) -> Recording:
        """Tensors from the capture that are still alive are its results. All others are temporaries."""
        keys, results = self._stop(), self._survivors()
        try:
            self._give_memory(results)
            capture = self._capture(results, [key for each in keys for key in each])
            segment = Segment(capture, [], mortal=())
        except BaseException:
            self.device.spoil(results, _NOT_CAPTURED)
            raise
        self.device.spoil([each for each in results if capture.slots[each] in capture.blank], _NOT_REPLAYED)
        draws = [(draws.generator, len(mine)) for draws, mine in zip(self._draws.values(), keys) if mine]
        return Recording(segment, self._handles | results, self._uploads, draws)

    def _stop(self) -> list[list[int]]:
        capturing.end()
        return [draws.close() for draws in self._draws.values()]

    def _survivors(self) -> dict[Storage, object]:
        return {each: handle for each in self._made if (handle := leases.owner(each)) is not None}

    def _give_memory(self, storages: dict[Storage, object]) -> None:
        for storage in storages:
            self.device.place(storage)

    def _capture(self, results: dict[Storage, object], keys: list[int]) -> Capture:
        capture, places = Capture(self.device), {key: place for place, key in enumerate(keys)}
        capture.inputs += [capture.add_storage(each) for each in (*self._handles, *results)]
        capture.late += [None] * len(keys)
        for storage in self._made:
            capture.add_storage(storage)
        untraced = {key for draws in self._draws.values() for key in draws.drawn}
        for run in self._runs:
            sources = {i: places[x] for i, x in enumerate(run.numbers) if type(x) is int and x in places}
            untraced -= {keys[place] for place in sources.values()}
            capture.add_run(run, [run.routine.name.strip("_")], sources)
        if untraced:
            raise RuntimeError(
                "A replay could not give this graph new random numbers: its generator was seeded, or used by another "
                "thread, during the capture. Seed it before the capture or the replay."
            )
        capture.blank = {capture.slots[each] for each in results} & {
            slot for job in capture.jobs for slot in job.writes
        }
        return capture
