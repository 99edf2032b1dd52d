"""A graph's work: jobs, which are launches on numbered buffers. Views here have a buffer's number as their slot."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch_keel import lang as k
from torch_keel.lang.arguments import Table
from torch_keel.plans.plan import Plan
from torch_keel.plans.steps import Step
from torch_keel.plans.view import View

Move = Callable[[Any], Any]


def mapped(tree: Any, on_view: Callable[[View], View], on_late: Callable[[k.Late], Any] = lambda late: late) -> Any:
    """A kernel's arguments, or a builder's, with other views of memory and other late numbers."""

    def walk(x: Any) -> Any:
        kind = type(x)
        if kind is View:
            return x if x.slot < 0 else on_view(x)
        if kind is k.Late:
            return on_late(x)
        if kind is k.Scalar:
            return k.Scalar(walk(x.value), x.type)
        if kind is list or kind is tuple:
            return kind(map(walk, x))
        if kind is k.Rows or kind is Table:
            return kind(walk(x.rows))
        if kind is dict:
            return {name: walk(each) for name, each in x.items()}
        return kind(*map(walk, x)) if isinstance(x, tuple) and hasattr(x, "_fields") else x

    return walk(tree)


def views_in(tree: Any) -> list[View]:
    found: list[View] = []
    mapped(tree, lambda view: found.append(view) or view)  # type: ignore[func-returns-value]
    return found


def shifted(view: View, slot: int, offset: int, misalignment: int = 0) -> View:
    return View(slot, view.element, view.shape, view.strides, view.offset + offset, misalignment)


@dataclass(eq=False)
class Job:
    """Launches that fusion and the memory plan treat as one."""

    ops: list[str]
    steps: list[Step]  # of some other plan
    move: Move  # from that plan's views and numbers to the graph's
    builder: Callable[..., Any] | None = None  # if it is a task, what made the steps
    arguments: Any = None  # the builder's, by name

    def __post_init__(self) -> None:
        self.slots = {view.slot for step in self.steps for view in self.move(step.views)}
        self.writes = {view.slot for step in self.steps for view in self.move(step.written_views)}
        self.reads = {view.slot for step in self.steps for view in self.move(step.read_views)}

    def moved(self, move: Move) -> Job:
        first = self.move
        return Job(self.ops, self.steps, lambda tree: move(first(tree)), self.builder, move(self.arguments))


def jobs_of(plan: Plan, ops: list[str], move: Move) -> Iterator[Job]:
    tasks, at = {task.steps.start: task for task in plan.tasks}, 0
    while at < len(plan.steps):
        if task := tasks.get(at):
            bound = inspect.signature(task.builder).bind(None, *task.args, **task.kwargs)
            bound.apply_defaults()
            arguments = move({name: value for name, value in bound.arguments.items() if name != "plan"})
            yield Job(ops, plan.steps[at : task.steps.stop], move, task.builder, arguments)
        else:
            yield Job(ops, [plan.steps[at]], move)
        at = task.steps.stop if task else at + 1
