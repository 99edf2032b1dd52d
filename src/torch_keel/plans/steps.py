"""A step: one launch as plain data. It names its storages by their slots in its plan."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_keel.lang.arguments import Packing
from torch_keel.lang.target import Lowering
from torch_keel.plans.programs import Program, Programs, Variant
from torch_keel.plans.view import View


class Arguments:
    """A launch's arguments, or one of its tables, as a C structure: ready but for addresses and late numbers."""

    __slots__ = ("codes", "late", "pack", "regions", "size", "tables", "values")

    def __init__(self, packing: Packing, program: Program) -> None:
        layout = packing.layout()
        self.codes, self.pack, self.size = packing.codes, layout.pack, layout.size
        self.values, self.late = packing.values, packing.late
        self.regions = [
            (place, view.slot, view.offset)
            for place, view, name in packing.regions
            if name in program.reads or name in program.writes
        ]
        self.tables = [(place, Arguments(table, program)) for place, table in packing.tables]

    def parts(self) -> Iterator[Arguments]:
        yield self
        for _, table in self.tables:
            yield table

    def starts(self) -> list[int]:
        """The byte at which each value starts."""
        starts, end = [], 0
        for size in map(struct.calcsize, self.codes):
            starts.append(end + -end % size)
            end = starts[-1] + size
        return starts


class Step:
    """`cost` is that of one workgroup. `leaves` are the arguments that travel as bits."""

    def __init__(
        self, op: str, programs: Programs, variant: Variant, lowering: Lowering, leaves: list[Any], groups: int
    ) -> None:
        self.op, self.groups, self.cost, self.varies = op, groups, 1.0, False
        self.variant, self.lowering, self.leaves, self._programs = variant, lowering, leaves, programs
        self.program, self.arguments, packing = self._lower(lowering)
        self._paged: tuple[Program, Arguments] | None = None
        regions = [each for part in (packing, *(table for _, table in packing.tables)) for each in part.regions]
        self.views: list[View] = [view for _, view, _ in regions]
        self.read_views: list[View] = [view for _, view, name in regions if name in self.program.reads]
        self.written_views: list[View] = [view for _, view, name in regions if name in self.program.writes]
        self.reads = list({view.slot for view in self.read_views})
        self.writes = list({view.slot for view in self.written_views})

    def _lower(self, lowering: Lowering) -> tuple[Program, Arguments, Packing]:
        program = self._programs.get(self.variant, lowering)
        packing = Packing(lowering)
        packing.put("q", 0)  # the first workgroup
        packing.add(self.leaves)
        packing.put("Q", 0)  # where to report a fault
        return program, Arguments(packing, program), packing

    def paged(self) -> tuple[Program, Arguments]:
        """The form to launch when one of its storages is in several pieces."""
        self._paged = self._paged or self._lower(self.lowering._replace(paged=True))[:2]
        return self._paged


Extent = tuple[int, int, int]  # some memory, and the bytes of it from one to another


def in_waves(steps: Sequence[Step], extent: Callable[[View], Extent]) -> list[list[Step]]:
    """Groups steps that may run side by side: each goes in the first wave after all those that it depends on.

    One step depends on another if they touch the same bytes, and either writes them.
    """
    if len(steps) < 2:
        return [list(steps)] * len(steps)
    waves: list[list[Step]] = []
    latest: defaultdict[int, dict[tuple[int, int, bool], int]] = defaultdict(dict)  # the wave of each kind of access
    for step in steps:
        mine = {(*extent(view), False) for view in step.read_views}
        mine |= {(*extent(view), True) for view in step.written_views}
        wave = 0
        for memory, start, end, writes in mine:
            for (at, to, wrote), earlier in latest[memory].items():
                if (writes or wrote) and start < to and at < end:
                    wave = max(wave, earlier + 1)
        for memory, start, end, writes in mine:
            latest[memory][start, end, writes] = max(wave, latest[memory].get((start, end, writes), 0))
        if wave == len(waves):
            waves.append([])
        waves[wave].append(step)
    return waves
