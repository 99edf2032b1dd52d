"""Joins each elementwise job with its neighbours, and removes the work that nothing then needs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from torch_keel.compile.anchors import MAP, Anchor
from torch_keel.compile.capture import Capture
from torch_keel.compile.formulas import Body, place
from torch_keel.compile.jobs import Job, jobs_of
from torch_keel.kernels.general.elementwise import VECTOR_FROM
from torch_keel.plans.view import View

_CHEAP = 24  # the cost of an element that may be computed again for each use


class _Unit:
    """A job, and what fusion has made of it so far."""

    def __init__(self, job: Job, position: int) -> None:
        self.job, self.position, self.ops = job, position, job.ops
        self.anchor, self.is_changed = Anchor.of(job), False
        self.reads, self.writes = job.reads, job.writes

    @property
    def is_map(self) -> bool:
        return self.anchor is not None and self.anchor.kind is MAP


def _follows(body: Body, view: View) -> bool:
    """Whether all its views run along the axis that this one does. A tuned kernel's accesses must stay coalesced."""
    if view.numel < VECTOR_FROM:
        return True
    axis = min((stride, axis) for axis, stride in enumerate(view.strides) if view.shape[axis] > 1)[1]
    return all(each.strides[axis] <= max(1, view.strides[axis]) for each in (*body.loads, *body.outputs))


def _is_in_step(anchor: Anchor, written: Iterable[View]) -> bool:
    """Whether no invocation touches what another writes."""
    for output in written:
        if output.slot in anchor.others or (
            anchor.head and any(view.slot == output.slot for view in anchor.head.loads)
        ):
            return False
        views = (*anchor.tail.loads, *anchor.tail.outputs)
        if any(view.slot == output.slot and place(view) != place(output) for view in views):
            return False
    return True


class _Fuser:
    def __init__(self, capture: Capture, jobs: list[Job], kept: Collection[int], mortal: Collection[int]) -> None:
        self._capture, self._kept, self._mortal = capture, kept, mortal
        self._units = {position: _Unit(job, position) for position, job in enumerate(jobs)}
        self._users: dict[int, set[_Unit]] = defaultdict(set)
        self._others_before = [0, *itertools.accumulate(not unit.is_map for unit in self._units.values())]
        for unit in self._units.values():
            for slot in unit.reads | unit.writes:
                self._users[slot].add(unit)

    def run(self) -> list[Job]:
        for position in list(self._units):
            unit: _Unit | None = self._units[position]
            while unit:
                unit = self._absorb(unit)
        for unit in sorted(self._units.values(), key=lambda unit: -unit.position):
            if self._is_dead(unit):
                self._remove(unit)
            elif unit.anchor and not all(self._is_needed(view.slot, unit) for view in unit.anchor.tail.outputs):
                if unit.is_changed:
                    self._change(unit, replace(unit.anchor, tail=self._pruned(unit.anchor.tail, unit)), unit.ops)
        return [job for _, unit in sorted(self._units.items()) for job in self._built(unit)]

    # Who needs what

    def _is_needed(self, slot: int, unit: _Unit, *ignored: _Unit) -> bool:
        """Whether what the unit writes there is seen by the caller, or by any later unit but the ignored."""
        later = (each for each in self._users[slot] if each.position > unit.position and each not in ignored)
        return slot < len(self._capture.inputs) or slot in self._kept or any(slot in each.reads for each in later)

    def _is_dead(self, unit: _Unit, *ignored: _Unit) -> bool:
        return bool(unit.writes) and not any(self._is_needed(slot, unit, *ignored) for slot in unit.writes)

    def _pruned(self, body: Body, unit: _Unit, *ignored: _Unit) -> Body:
        return body.pruned(lambda view: self._is_needed(view.slot, unit, *ignored))

    def _between(self, slot: int, first: _Unit, second: _Unit) -> list[_Unit]:
        return [each for each in self._users[slot] if first.position < each.position < second.position]

    def _inputs_stay(self, unit: _Unit, first: _Unit, second: _Unit) -> bool:
        return not any(slot in each.writes for slot in unit.reads for each in self._between(slot, first, second))

    def _can_move(self, unit: _Unit, first: _Unit, second: _Unit) -> bool:
        untouched = not any(self._between(slot, first, second) for slot in unit.writes)
        return untouched and self._inputs_stay(unit, first, second)

    def _can_wait(self, first: _Unit, second: _Unit) -> bool:
        """Whether doing the first at the second's place keeps no more memory alive."""
        if self._others_before[second.position] == self._others_before[first.position]:
            return True
        sizes, inputs = self._capture.sizes, len(self._capture.inputs)
        freed = [slot for slot in first.reads if (slot >= inputs or slot in self._mortal) and slot not in self._kept]
        freed = [slot for slot in freed if all(each.position < second.position for each in self._users[slot])]
        return sum(sizes[slot] for slot in freed) <= sum(sizes[slot] for slot in first.writes)

    # Changes

    def _remove(self, unit: _Unit) -> None:
        del self._units[unit.position]
        for slot in unit.reads | unit.writes:
            self._users[slot].discard(unit)

    def _change(self, unit: _Unit, anchor: Anchor, ops: list[str], position: int | None = None) -> _Unit:
        self._remove(unit)
        unit.anchor, unit.ops, unit.is_changed = anchor, ops, True
        unit.position = unit.position if position is None else position
        unit.reads = {view.slot for view in anchor.loads} | (anchor.others & anchor.job.reads)
        unit.writes = {view.slot for view in anchor.tail.outputs} | (anchor.others & anchor.job.writes)
        self._units[unit.position] = unit
        for slot in unit.reads | unit.writes:
            self._users[slot].add(unit)
        return unit

    def _absorb(self, unit: _Unit) -> _Unit | None:
        """Joins a unit with one that it reads from, the latest first, and gives the result."""
        pairs = []
        for view in unit.anchor.loads if unit.anchor else ():
            writers = [x for x in self._users[view.slot] if x.position < unit.position and view.slot in x.writes]
            source = max(writers, key=lambda each: each.position, default=None)
            if source and source.anchor:
                pairs += [(source, output, view) for output in source.anchor.tail.outputs if output.slot == view.slot]
        for source, output, view in sorted(pairs, key=lambda pair: -pair[0].position):
            if joined := self._merge(source, unit, output, view) or self._inline(source, unit, output, view):
                return joined
        return None

    def _merge(self, first: _Unit, second: _Unit, written: View, read: View) -> _Unit | None:
        """The second, a map that reads each of the first's results once, becomes part of the first's tail."""
        assert first.anchor and second.anchor
        if not (second.is_map and read.numel == written.numel and read.is_dense and written.is_dense):
            return None
        hoists = self._can_move(second, first, second)
        if not (hoists or (self._can_move(first, first, second) and self._can_wait(first, second))):
            return None
        before, after = first.anchor.tail, second.anchor.tail.carried(read, written)
        if after is None and first.is_map:
            before, after = before.carried(written, read), second.anchor.tail  # type: ignore[assignment]
        if not (before and after) or not (first.is_map or _follows(after, written)):
            return None
        stored = set(map(place, before.outputs))
        if any(view.slot in first.writes and place(view) not in stored for view in after.loads):
            return None
        anchor = replace(first.anchor, tail=after.after(before, stores_both=True))
        if not _is_in_step(anchor, after.outputs):
            return None
        anchor = replace(anchor, tail=self._pruned(anchor.tail, first, second))
        if not anchor.is_within_bounds:
            return None
        self._remove(second)
        return self._change(first, anchor, first.ops + second.ops, None if hoists else second.position)

    def _inline(self, first: _Unit, second: _Unit, written: View, read: View) -> _Unit | None:
        """The second computes for itself what it read from the first, a map."""
        assert first.anchor and second.anchor
        source, anchor = first.anchor.tail, second.anchor
        if not first.is_map or first.reads & first.writes or not self._inputs_stay(first, first, second):
            return None
        is_cheap = source.cost <= _CHEAP and len(source.loads) <= 2
        is_last_use = self._is_dead(first, second) and not first.writes & anchor.others
        if not (is_cheap and not first.reads):
            is_repeated = read.numel > written.numel
            if not (is_last_use and self._can_wait(first, second)) or (is_repeated and not is_cheap):
                return None
        before = source.pruned(lambda view: view is written).carried(written, read)
        if before is None or not (second.is_map or len(before.loads) < 2 or _follows(before, read)):
            return None
        if anchor.head and any(view is read for view in anchor.head.inputs):
            anchor = replace(anchor, head=anchor.head.after(before, stores_both=False).pruned(bool))
        else:
            anchor = replace(anchor, tail=self._pruned(anchor.tail.after(before, stores_both=False), second))
        if first.reads & second.writes and not (second.is_map and _is_in_step(anchor, anchor.tail.outputs)):
            return None
        if not anchor.is_within_bounds:
            return None
        self._change(second, anchor, first.ops + second.ops)
        if self._is_dead(first):
            self._remove(first)
        return second

    def _built(self, unit: _Unit) -> Iterable[Job]:
        if not (unit.anchor and unit.is_changed):
            return [unit.job]
        capture = self._capture
        plan = capture.device.plan("fused")
        plan.operands, plan.indirect, plan.is_final = len(capture.sizes), True, True
        unit.anchor.build(plan)
        for nbytes in plan.allocations:
            capture.add_buffer(nbytes)
        return jobs_of(plan, unit.ops, lambda tree: tree)


def fuse(capture: Capture, jobs: list[Job], kept: Collection[int], mortal: Collection[int]) -> list[Job]:
    """`kept` are the buffers that results lie in, and `mortal` the inputs that die with their last use."""
    return _Fuser(capture, jobs, kept, mortal).run()
