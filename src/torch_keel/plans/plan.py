"""A plan: the allocations and launches of one op, for given shapes. It is built once and run many times."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from torch_keel.drivers.limits import Limits
from torch_keel.lang.arguments import Packing, flatten, needs_wide
from torch_keel.lang.kernel import Kernel
from torch_keel.lang.target import Lowering
from torch_keel.lang.types import Element
from torch_keel.plans.programs import Program, Programs
from torch_keel.plans.view import View, dense_strides

MOST_ROWS = 4096  # in one launch's Rows

Builder = TypeVar("Builder", bound=Callable[..., Any])


class Block:
    """A launch's arguments, or one of its tables, ready but for addresses and late numbers."""

    __slots__ = ("also_pushed", "codes", "late", "pack", "pack_into", "regions", "size", "tables", "values")

    def __init__(self, packing: Packing, program: Program, also_pushed: int = 0) -> None:
        self.codes, self.also_pushed = packing.codes, also_pushed  # the end of the bytes that follow its address
        layout = packing.layout()
        self.pack, self.pack_into, self.size = layout.pack, layout.pack_into, layout.size
        self.values, self.late = packing.values, packing.late
        self.regions = [
            (place, view.slot, view.offset, name in program.writes)
            for place, view, name in packing.regions
            if name in program.reads or name in program.writes
        ]
        self.tables = [(place, Block(table, program)) for place, table in packing.tables]

    def places(self) -> list[int]:
        """The byte at which each value starts."""
        places, end = [], 0
        for size in map(struct.calcsize, self.codes):
            places.append(end + -end % size)
            end = places[-1] + size
        return places


class Step:
    """A launch as plain data. It names its storages by their slots in the plan."""

    def __init__(self, plan: Plan, source: tuple[Any, ...], leaves: list[Any], groups: int, cost: float) -> None:
        self._programs, self._source, self._leaves = plan.programs, source, leaves
        self.op, self.groups, self.cost, self.varies = plan.name, groups, cost, False
        self._also_pushed = plan.target.push_bytes - 8 if plan.indirect else 0
        wide = plan.limits.always_wide or needs_wide([groups * source[-1], *leaves])
        self._lowering = Lowering(wide, False, plan.limits.checked, plan.indirect)
        self.program, self.block, packing = self._lower(self._lowering)
        self._paged: tuple[Program, Block] | None = None

        regions = [each for part in (packing, *(table for _, table in packing.tables)) for each in part.regions]
        self.reads = list({view.slot for _, view, name in regions if name in self.program.reads})
        self.writes = list({view.slot for _, view, name in regions if name in self.program.writes})
        self.views = [view for _, view, _ in regions]
        self.written_views = [view for _, view, name in regions if name in self.program.writes]
        self.estimate = 0.0  # seconds
        self.samples = 0
        self.era = -1  # the stream's era in which it was found to need no special care
        self.shortcut: Any = None
        self.shortcut_era = -1

    def _lower(self, lowering: Lowering) -> tuple[Program, Block, Packing]:
        kernel, signature, options, size = self._source
        program = self._programs.get(kernel, signature, options, size, lowering)
        packing = Packing(lowering)
        packing.put("q", 0)  # the first workgroup
        packing.add(self._leaves)
        packing.put("Q", 0)  # where to report a fault
        return program, Block(packing, program, self._also_pushed), packing

    def paged(self) -> tuple[Program, Block]:
        self._paged = self._paged or self._lower(self._lowering._replace(paged=True))[:2]
        return self._paged

    def moved(self, plan: Plan, move: Callable[[Any], Any]) -> Step:
        """The same launch for another plan. `move` gives that plan's views and numbers for this one's."""
        step = Step(plan, self._source, move(self._leaves), self.groups, self.cost)
        step.op, step.varies = self.op, self.varies
        return step


class Task(NamedTuple):
    """Some steps of a plan, and the call that added them. Fusion makes that call again, with more to compute."""

    builder: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    steps: range


def task(builder: Builder) -> Builder:
    """Notes each call of `builder(plan, ...)` among the plan's tasks, in place of the calls that it makes itself."""

    @functools.wraps(builder)
    def noted(plan: Plan, *args: Any, **kwargs: Any) -> Any:
        steps, tasks = len(plan.steps), len(plan.tasks)
        result = builder(plan, *args, **kwargs)
        if len(plan.steps) > steps:
            kept = [list(arg) if type(arg) is list else arg for arg in args]
            plan.tasks[tasks:] = [Task(noted, kept, kwargs, range(steps, len(plan.steps)))]
        return result

    return noted  # type: ignore[return-value]


class Plan:
    """Slots number the operands that a run is given, and then what the plan allocates."""

    def __init__(self, name: str, programs: Programs, limits: Limits, tuner: Any = None) -> None:
        self.name, self.programs, self.limits, self.tuner = name, programs, limits, tuner
        self.target = limits.target
        self.operands = 0
        self.allocations: list[int] = []  # bytes
        self.scratch: list[int] = []  # the slots that are freed when the run ends
        self.steps: list[Step] = []
        self.reads: set[int] = set()  # slots whose earlier contents matter
        self.writes: set[int] = set()
        self.overwritten: dict[int, int] = {}  # slot: bytes that are all written anew
        self._temporary: list[int] | None = None
        self._spare: list[int] = []
        self.runs = 0
        self.shortcut: Any = None
        self.era = self.shortcut_era = -1
        self.origins: dict[int, set[Any]] | None = None  # slot: the slots and steps that it depends on, if not all
        self.tasks: list[Task] = []
        self.indirect = False  # its kernels have the indirect lowering, and it is replayed once it is warm
        self.recording: Any = None

    def operand(self, element: Element, shape: Sequence[int], strides: Sequence[int], misalignment: int = 0) -> View:
        assert not self.allocations, "operands come first"
        self.operands += 1
        return View(self.operands - 1, element, shape, strides, 0, misalignment)

    def empty(self, shape: Sequence[int], element: Element, strides: Sequence[int] | None = None) -> View:
        """New memory, which is scratch unless it is kept."""
        slot = self.operands + len(self.allocations)
        view = View(slot, element, shape, dense_strides(shape) if strides is None else strides)
        if self._temporary is not None and self._spare:
            view.slot = min(self._spare, key=lambda each: abs(self.allocations[each - self.operands] - view.span))
            self._spare.remove(view.slot)
            at = view.slot - self.operands
            self.allocations[at] = max(self.allocations[at], view.span)
        else:
            self.allocations.append(view.span)
            self.scratch.append(slot)
        if self._temporary is not None:
            self._temporary.append(view.slot)
        return view

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        """Memory asked for inside is not used afterwards, so the next such block may have it again."""
        outer, self._temporary = self._temporary, []
        try:
            yield
        finally:
            self._spare += self._temporary
            self._temporary = outer

    def keep(self, view: View) -> None:
        if view.slot in self.scratch:
            self.scratch.remove(view.slot)

    def launch(
        self, kernel: Kernel, groups: int, size: int, *args: Any, cost: float = 1, varies: bool = False, **options: Any
    ) -> None:
        """Runs `kernel(*args, **options)` on any number of workgroups of `size` invocations.

        Workgroups must be independent: any range of them may run alone. `cost` is roughly the loads and
        multiplications of one invocation, at worst; it must grow with the work. Say that it `varies` if the
        data can make the kernel end much sooner than that.
        """
        if groups <= 0:
            return
        leaves: list[Any] = []
        signature = flatten(args, leaves)
        step = Step(self, (kernel, signature, options, size), leaves, groups, size * (cost + 8.0))
        step.varies = varies
        self.add(step)

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.reads.update(slot for slot in step.reads if slot not in self.overwritten)
        self.writes.update(step.writes)

    def choose(
        self, key: Any, sizes: Sequence[int], variants: Sequence[Any], build: Callable[[Plan, Any], None]
    ) -> None:
        """Adds the quickest of some ways to do one thing, by `build(plan, variant)`. The likeliest comes first.

        The choice is remembered, by its repr, for the same key and about the same sizes.
        """
        build(self, self.tuner.choose(self, key, sizes, variants, build) if self.tuner else variants[0])

    def trial(self) -> Plan:
        """An empty plan whose operands are all this one's slots."""
        trial = Plan(self.name, self.programs, self.limits, self.tuner)
        trial.operands = self.operands + len(self.allocations)
        return trial

    def operand_bytes(self) -> list[int]:
        """How far the steps reach into each operand."""
        reach = [0] * (self.operands + len(self.allocations))
        for step in self.steps:
            for view in step.views:
                reach[view.slot] = max(reach[view.slot], view.offset + view.span)
        return reach[: self.operands]

    def check(self, late: Sequence[Any]) -> None:
        """Raises now for a late number that a run could not convert."""
        for step in self.steps:
            for block in (step.block, *(table for _, table in step.block.tables)):
                for _, source, convert in block.late:
                    convert(late[source])

    def overwrote(self, view: View) -> None:
        """Says that the last launch wrote every element, which mends a storage that was spoiled or lost."""
        if view.slot < self.operands and view.is_dense:
            self.overwritten[view.slot] = view.span
