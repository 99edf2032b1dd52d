"""A plan: the allocations and launches of one op, for given shapes. It is built once and run many times."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

from torch_keel.drivers.limits import Limits
from torch_keel.lang.arguments import flatten, needs_wide
from torch_keel.lang.kernel import Kernel
from torch_keel.lang.symbols import peek, pinned, preference, through
from torch_keel.lang.target import Lowering
from torch_keel.lang.types import Element
from torch_keel.plans.programs import Programs, Variant
from torch_keel.plans.steps import Extent, Step, in_waves
from torch_keel.plans.view import View, dense_strides

MOST_ROWS = 4096  # in one launch's Rows

_WORTH_ASKING = 2**30  # bytes. A plan that takes fewer is quick to build, so it can be refused when it runs
_WORTH_REPLAYING = 128  # launches. Its kernels are compiled anew for that

Builder = TypeVar("Builder", bound=Callable[..., Any])
V = TypeVar("V")
Build = Callable[["Plan", V], None]
Ranking = Callable[[tuple[int, ...]], Sequence[V]]


class Choice(NamedTuple):
    """A variant with a number, such as how many parts to split the work into, that changes no kernel."""

    way: Any
    amount: int


def size_class(size: int) -> int:
    """The largest of the sizes, within an eighth of each other, that are treated alike."""
    return (size - 1 | (1 << (size >> 4).bit_length()) - 1) + 1 if size > 16 else size


def classes_of(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(size_class, sizes))


class Advisor(Protocol):
    """What a plan asks of its device while it is built."""

    def choose(self, plan: Plan, key: object, sizes: Sequence[int], rank: Ranking[V], build: Build[V]) -> V: ...

    def require_room(self, name: str, nbytes: int) -> None:
        """Raises if so many bytes could not be had, even with every tensor freed."""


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
    """What a planner builds. Its slots number the operands that a run is given, and then what it allocates."""

    def __init__(self, name: str, programs: Programs, limits: Limits, advisor: Advisor | None = None) -> None:
        self.name, self.programs, self.limits, self._advisor = name, programs, limits, advisor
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
        self.origins: dict[int, set[int | Step]] | None = None  # slot: what it is computed from, if not everything
        self.tasks: list[Task] = []
        self.is_symbolic = False  # its sizes are symbols. The same plan has been built with their values
        self.is_final = False  # it will not be built again, so its choices are tuned at once
        self.choices: list[object] = []  # the advisor's notes of choices that it may improve on
        self.indirect = False  # its kernels have the indirect lowering, and it is replayed once it is warm
        self.is_packed = False  # a slot may hold many buffers, and the caller sees that operands do not overlap

    def operand(self, element: Element, shape: Sequence[int], strides: Sequence[int], misalignment: int = 0) -> View:
        assert not self.allocations, "operands come first"
        self.operands += 1
        return View(self.operands - 1, element, shape, strides, 0, misalignment)

    def empty(self, shape: Sequence[int], element: Element, strides: Sequence[int] | None = None) -> View:
        """New memory, which is scratch unless it is kept."""
        slot = self.operands + len(self.allocations)
        view = View(slot, element, shape, dense_strides(shape) if strides is None else strides)
        if self._advisor and view.span > _WORTH_ASKING:
            self._advisor.require_room(self.name, peek(view.span))
        if self._temporary is not None and self._spare:
            with preference():
                view.slot = min(self._spare, key=lambda each: abs(self.allocations[each - self.operands] - view.span))
            self._spare.remove(view.slot)
            at = view.slot - self.operands
            self.allocations[at] = through(max, self.allocations[at], view.span)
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
        self, kernel: Kernel, groups: int, size: int, *args: Any, cost: float = 1, varies: bool = False,
        flops: float = 0, **options: Any,
    ) -> None:  # fmt: skip
        """Runs `kernel(*args, **options)` on any number of workgroups of `size` invocations.

        Workgroups must be independent: any range of them may run alone. `cost` is roughly the loads and
        multiplications of one invocation, at worst; it must grow with the work. Say that it `varies` if the
        data can make the kernel end much sooner than that. A product gives its `flops` in all, for the profiler.
        """
        if groups <= 0:
            return
        leaves: list[Any] = []
        signature = flatten(args, leaves)
        options = {name: pinned(value) for name, value in options.items()} if self.is_symbolic else options
        step = self._step(Variant(kernel, signature, options, pinned(size)), leaves, groups)
        step.cost, step.varies, step.flops = size * (cost + 8.0), varies, flops
        if len(self.steps) == _WORTH_REPLAYING and not (self.indirect or self.is_final):
            self.indirect, earlier, self.steps = True, self.steps, []
            for step in earlier:
                self.adopt(step, step.leaves, step.op)

    def adopt(self, other: Step, leaves: list[Any], op: str) -> Step:
        """Adds another plan's launch, with this plan's views and numbers as its leaves."""
        step = self._step(other.variant, leaves, other.groups)
        step.op, step.cost, step.varies, step.flops = op, other.cost, other.varies, other.flops
        return step

    def _step(self, variant: Variant, leaves: list[Any], groups: int) -> Step:
        wide = self.limits.always_wide or needs_wide([groups * variant.group_size, *leaves])
        lowering = Lowering(wide, False, self.limits.checked, self.indirect, self.target.bindings > 0)
        step = Step(
            self.name, self.programs.get(variant, lowering, self.is_symbolic), variant, lowering, leaves, groups
        )
        self.steps.append(step)
        self.reads.update(slot for slot in step.reads if slot not in self.overwritten)
        self.writes.update(step.writes)
        return step

    def waves(self) -> list[list[Step]]:
        """The steps in the order in which they run, with a barrier between one wave and the next."""
        return in_waves(self.steps, self._extent)

    def _extent(self, view: View) -> Extent:
        if self.is_packed:
            return view.slot, view.offset, view.offset + view.span
        return max(view.slot, self.operands - 1), 0, 1  # whole slots, and any two operands may be one storage

    def choose(self, key: object, sizes: Sequence[int], variants: Sequence[V] | Ranking[V], build: Build[V]) -> None:
        """Adds the quickest of some ways to do one thing, by `build(plan, variant)`. The likeliest comes first.

        A choice holds for the same key and about the same sizes, and is remembered by its repr. `variants` may be a
        function, which is called once for each such class of sizes, with the largest. Any of the variants must be right
        for any sizes that pass the planner's other tests.
        """
        rank = variants if callable(variants) else lambda _: variants
        chosen = self._advisor.choose(self, key, sizes, rank, build) if self._advisor else rank(classes_of(sizes))[0]
        build(self, chosen)

    def trial(self) -> Plan:
        """An empty plan whose operands are all this one's slots."""
        trial = Plan(self.name, self.programs, self.limits, self._advisor)
        trial.operands = self.operands + len(self.allocations)
        return trial

    def operand_bytes(self) -> list[int]:
        """How far the steps reach into each operand."""
        reach = [0] * (self.operands + len(self.allocations))
        for step in self.steps:
            for view in step.views:
                reach[view.slot] = max(reach[view.slot], view.offset + view.span)
        return reach[: self.operands]

    def overwrote(self, view: View) -> None:
        """Says that the last launch wrote every element, which mends a storage that was spoiled or lost."""
        if view.slot < self.operands and view.is_dense:
            self.overwritten[view.slot] = view.span
