"""A step: one launch as plain data. It names its storages by their slots in its plan."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch_keel.lang.arguments import Packing
from torch_keel.lang.symbols import peek
from torch_keel.lang.target import Lowering
from torch_keel.plans.programs import Compiled, Program, Variant
from torch_keel.plans.view import View


class Arguments:
    """A launch's arguments, or one of its tables, as the fields of a C structure, less addresses and late numbers."""

    __slots__ = ("codes", "late", "regions", "tables", "values")

    def __init__(self, packing: Packing, program: Program) -> None:
        self.codes, self.values, self.late = packing.codes, packing.values, packing.late
        self.regions = [
            (place, view.slot, view.offset if name in program.reads or name in program.writes else None)
            for place, view, name in packing.regions
        ]  # with no offset for a buffer that the kernel never touches
        self.tables = [(place, Arguments(table, program)) for place, table in packing.tables]


class Step:
    """`cost` is that of one workgroup. `leaves` are the arguments that travel as bits."""

    def __init__(
        self, op: str, compiled: Compiled, variant: Variant, lowering: Lowering, leaves: list[Any], groups: int
    ) -> None:
        self.op, self.groups, self.cost, self.varies, self.flops = op, groups, 1.0, False, 0.0
        self.program, self.paged_program = compiled
        self.variant, self.lowering, self.leaves = variant, lowering, leaves
        packing = Packing(lowering)
        packing.put("q", 0)  # the first workgroup
        packing.add(leaves)
        packing.put("Q", 0)  # where to report a fault
        self.arguments = Arguments(packing, self.program)
        regions = [each for part in (packing, *(table for _, table in packing.tables)) for each in part.regions]
        self.views: list[View] = [view for _, view, _ in regions]
        self.read_views: list[View] = [view for _, view, name in regions if name in self.program.reads]
        self.written_views: list[View] = [view for _, view, name in regions if name in self.program.writes]
        self.reads = list({view.slot for view in self.read_views})
        self.writes = list({view.slot for view in self.written_views})

    @property
    def traffic(self) -> int:
        """The bytes that it moves if it reads or writes each element of its views once."""
        return sum(map(_bytes_in, (*self.read_views, *self.written_views)))


def _bytes_in(view: View) -> int:
    """No result depends on this, so it sets no guard on the sizes."""
    counted = [size for size, stride in zip(view.shape, view.strides) if peek(stride)]
    elements = math.prod(counted) * view.element.size
    span = 1 + sum((peek(size) - 1) * peek(stride) for size, stride in zip(view.shape, view.strides))
    if peek(elements) <= span * view.element.size:
        return elements
    return (1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides))) * view.element.size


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
