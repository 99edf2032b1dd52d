"""A captured stretch of a graph, made into plans and ready to run on any tensors of the same layouts."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_keel import lang as k
from torch_keel.bridge import tensors
from torch_keel.bridge.maker import Make, maker
from torch_keel.compile import memory
from torch_keel.compile.capture import Capture
from torch_keel.compile.fusion import fuse
from torch_keel.compile.jobs import Job, mapped, shifted
from torch_keel.compile.mutations import in_place
from torch_keel.plans.view import View
from torch_keel.runtime.launch.routine import Routine
from torch_keel.settings import settings
from torch_keel.warn import warn

log = logging.getLogger("torch_keel.compile")
_MOST_NAMED = 8  # ops, in a launch's name

Recipe = Callable[[list[Any]], Any]  # gives a result, from the tensors that hold the buffers


class _Part(NamedTuple):
    """A routine, and the buffers that it takes, that it makes, and that die with it."""

    routine: Routine
    operands: list[int]  # buffers
    results: list[tuple[int, tuple[Make, Any]]]
    spent: list[int]


def _name(job: Job) -> str:
    ops = job.ops
    return "+".join(ops if len(ops) <= _MOST_NAMED else [*ops[: _MOST_NAMED - 1], f"{len(ops) - _MOST_NAMED + 1} more"])


def _fused(capture: Capture, jobs: list[Job], kept: Collection[int], mortal: Collection[int]) -> list[Job]:
    try:
        return fuse(capture, jobs, kept, mortal)
    except (k.UnsupportedError, k.KernelError) as error:  # each op's own kernel has been traced, so those will do
        warn(f"Keel runs a graph without fusion, since {error}")
        return jobs


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype


def _another_view(slot: int, offset: int, layout: Any, is_view: bool, holders: list[Any]) -> Tensor:
    """`offset` is in bytes, from the holder's first element."""
    holder, (shape, strides, dtype) = holders[slot], layout
    start = (holder.storage_offset() * holder.itemsize + offset) // dtype.itemsize
    if dtype is not holder.dtype:
        return tensors.set_metadata(holder.new_empty(0, dtype=dtype), holder.untyped_storage(), start, shape, strides)
    view = holder.as_strided(shape, strides, start)
    return view if is_view else view.detach()


class Segment:
    """Its parts run one after another, and recipes then make the results from the buffers."""

    def __init__(self, capture: Capture, results: list[Any], mortal: Collection[int]) -> None:
        self._device, self._inputs, self._late = capture.device, len(capture.inputs), capture.late
        self.keys = capture.late.count(None)
        self._blank = set(capture.blank)
        # Each buffer is held by a tensor: an input, the first result that lies in it, or one made for the purpose.
        self._holders = {slot: x for slot, x in enumerate(capture.inputs) if isinstance(x, Tensor)}
        found = [(capture.locate(x)[0], x) for x in tree_leaves(results) if isinstance(x, Tensor) and x.numel()]
        for slot, x in found:
            self._holders.setdefault(slot, x)
        kept = {slot for slot, _ in found}
        self._recipes = [self._recipe(capture, result) for result in results]

        unfused = in_place(capture, kept)
        jobs = _fused(capture, unfused, kept, mortal) if settings.fusion else unfused
        lives = memory.Lives(capture, jobs, kept, mortal)
        peak = min(lives.peak(), memory.Lives(capture, unfused, kept, mortal).peak())
        self._parts = [self._part(capture, jobs, lives, each) for each in memory.cut(capture, lives, peak)]
        self._sizes = capture.sizes
        self._written = sorted({slot for job in jobs for slot in job.writes if slot < self._inputs})
        del self._holders
        if log.isEnabledFor(logging.INFO):
            self._describe(capture)

    def _describe(self, capture: Capture) -> None:
        steps = [launch for part in self._parts for launch in part.routine.launches]
        eager = sum(len(job.steps) for job in capture.jobs)
        lines = "".join(f"\n  {step.op} ({step.program.name})" for step in steps)
        log.info("%d launches in place of %d, in %d plans:%s", len(steps), eager, len(self._parts), lines)

    def _recipe(self, capture: Capture, result: Any) -> Recipe:
        if isinstance(result, list | tuple):
            recipes = [self._recipe(capture, each) for each in result]
            return lambda holders: [recipe(holders) for recipe in recipes]
        if not isinstance(result, Tensor):
            return lambda _: result
        if not result.numel():
            layout, index = _layout(result), self._device.index
            return lambda _: tensors.empty(*layout, index)  # type: ignore[call-arg]
        slot, offset = capture.locate(result)
        if self._holders[slot] is result:
            return lambda holders: holders[slot]
        offset -= capture.locate(self._holders[slot])[1]
        return functools.partial(_another_view, slot, offset, _layout(result), result._is_view())

    def _maker(self, capture: Capture, slot: int) -> tuple[Make, Any]:
        holder, nbytes = self._holders.get(slot), capture.sizes[slot]
        shape, strides, dtype = ((nbytes,), (1,), torch.uint8) if holder is None else _layout(holder)
        is_whole = holder is None or tensors.span(shape, strides) * dtype.itemsize == nbytes
        return maker(self._device, dtype, shape, strides, None if is_whole else int(holder.storage_offset()))  # type: ignore[union-attr]

    def _part(self, capture: Capture, jobs: Sequence[Job], lives: memory.Lives, layout: memory.Layout) -> _Part:
        jobs = jobs[layout.jobs.start : layout.jobs.stop]
        operands = sorted({slot for job in jobs for slot in job.slots} - layout.places.keys())
        plan = self._device.plan("a compiled graph")
        plan.indirect, plan.is_packed, plan.operands = True, True, len(operands)
        plan.allocations = [capture.sizes[slot] for slot in layout.results]
        plan.allocations += layout.allocations[len(layout.results) :]
        plan.scratch = list(range(len(operands) + len(layout.results), len(operands) + len(layout.allocations)))
        places = {slot: (number, 0) for number, slot in enumerate(operands)}
        places |= {slot: (len(operands) + number, offset) for slot, (number, offset) in layout.places.items()}

        def on_view(view: View) -> View:
            return shifted(view, *places[view.slot], view.misalignment)

        origins: dict[int, set[Any]] = {slot: {number} for number, slot in enumerate(operands)}
        for slot in self._blank.intersection(operands):
            plan.overwritten[places[slot][0]] = capture.sizes[slot]
            self._blank.remove(slot)
        for job in jobs:
            mine = set().union(*(origins.get(slot, ()) for slot in job.reads))
            for original in job.steps:
                step = plan.adopt(original, mapped(job.move(original.leaves), on_view), _name(job))
                if step.program.faults:
                    mine.add(step)
            for slot in job.writes:
                origins[slot] = mine.union(origins.get(slot, ()))
            for output in job.arguments["outputs"] if job.builder else ():
                if output.span == capture.sizes[output.slot]:
                    plan.overwrote(on_view(output))
        plan.origins = {places[slot][0]: origins.get(slot, set()) for slot in (*operands, *layout.results)}
        results = [(slot, self._maker(capture, slot)) for slot in layout.results]
        spent = [slot for slot in operands if lives.last[slot] < layout.jobs.stop]
        return _Part(self._device.routine(plan), operands, results, spent)

    def is_entangled(self, storages: list[Any], offsets: list[int], by_address: bool) -> bool:
        """Whether an input that is written overlaps another. The plans take inputs to be separate buffers."""
        if not self._written or len(set(storages)) == len(storages):
            return False
        counts = Counter(storages)
        shared = {storages[slot] for slot in self._written if counts[storages[slot]] > 1}
        if by_address or not shared:
            return bool(shared)
        spans = sorted((id(each), offsets[slot], slot) for slot, each in enumerate(storages) if each in shared)
        return any(a == b and at + self._sizes[slot] > to for (a, at, slot), (b, to, _) in zip(spans, spans[1:]))

    def run(self, holders: list[Any], storages: list[Any], offsets: list[int], keys: Sequence[int]) -> list[Any]:
        """Takes the inputs over, and lets go of each as soon as the last launch that uses it is on its way."""
        device, drawn = self._device, iter(keys)
        late = [next(drawn) if slot is None else holders[slot].item() for slot in self._late]
        more = len(self._sizes) - self._inputs
        holders += [None] * more
        storages += [None] * more
        offsets += [0] * more
        for routine, operands, results, spent in self._parts:
            given = [storages[slot] for slot in operands], [offsets[slot] for slot in operands]
            run = routine.run(device.index, *given, late)
            for (slot, (make, layout)), storage in zip(results, run.storages[len(operands) :]):
                storages[slot], holders[slot] = storage, make(storage, layout)
            device.run(run)
            for slot in spent:
                holders[slot] = None
        return [recipe(holders) for recipe in self._recipes]
