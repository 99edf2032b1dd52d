"""Writes hot launches out as straight-line Python functions.

On a small model the host is the bottleneck, and this is the part of its time that is ours to save. A shortcut takes a
plan, and a run's storages, offsets and late numbers. It gives None, having done nothing, if anything needs care;
otherwise it records its launches, and says whether the batch is due. It never submits, and holds for one era.
"""

from __future__ import annotations

import functools
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_keel.plans.plan import Block, Plan, Step
from torch_keel.runtime.allocator import Memory, block_size
from torch_keel.runtime.batch import MOST_LAUNCHES
from torch_keel.runtime.storage import Storage
from torch_keel.runtime.stream import Stream

Shortcut = Callable[[Plan, list[Storage], list[int], Sequence[Any]], bool | None]

HOT_RUNS = 3
_MOST_STEPS = 16
_MOST_AT_ONCE = 2**30  # workgroups in a dispatch, so that a kernel numbers them in 32 bits


def rectangles(first: int, groups: int, most: int) -> Iterator[tuple[int, int, int]]:
    """Any number of workgroups, as full rectangles and one last row, so that no kernel tests its number."""
    end = first + groups
    while first < end:
        columns = min(end - first, most)
        rows = min((end - first) // columns, most, _MOST_AT_ONCE // columns)
        yield first, columns, rows
        first += columns * rows


@functools.lru_cache(maxsize=1024)
def _compiled(constants: int, lines: tuple[str, ...]) -> Callable[..., Shortcut]:
    """Plans of one structure share their code, which keeps it in the processor's cache."""
    given = ", ".join(f"c{i}" for i in range(constants))
    head = f"def make(stream, {given}):\n def shortcut(plan, storages, offsets, late):"
    names: dict[str, Any] = {"Storage": Storage}
    exec("\n  ".join([head, *lines]) + "\n return shortcut", names)
    return names["make"]  # type: ignore[no-any-return]


class _Writer:
    def __init__(self, plan: Plan, steps: Sequence[Step], stream: Stream) -> None:
        self._plan, self._steps, self._stream = plan, steps, stream
        self._constants: list[Any] = []
        self._lines = ["batch, epoch = stream.batch, stream.epoch", "commands = batch.commands"]
        self._scratch: set[int] = set()  # these have a block and two epochs, but no Storage

    def _constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def _epoch(self, slot: int, kind: str) -> str:
        return f"{kind}{slot}" if slot in self._scratch else f"storage{slot}.{kind}"

    def prepare(self, given: int) -> None:
        """Reads the addresses in the first slots, and converts the late numbers, which may raise."""
        lines = self._lines
        slots = sorted({slot for step in self._steps for slot in (*step.reads, *step.writes) if slot < given})
        lines += [f"storage{slot} = storages[{slot}]" for slot in slots]
        lines += ["try:", *(f" address{slot} = storage{slot}.address + offsets[{slot}]" for slot in slots), " pass"]
        lines.append("except TypeError: return None")
        if any(step.program.faults for step in self._steps):
            lines.append(f"if batch.launches > {MOST_LAUNCHES - len(self._steps)}: return None")
        for number, step in enumerate(self._steps):
            for place, source, convert in step.block.late:
                lines.append(f"late{number}_{place} = {self._constant(convert)}(late[{source}])")

    def allocate(self, memory: Memory, nothing: Storage) -> None:
        """Takes blocks that are at hand. Scratch is only borrowed, and `nothing` stands in its slots."""
        plan, lines, constant = self._plan, self._lines, self._constant
        sizes = {slot: block_size(nbytes) for slot, nbytes in enumerate(plan.allocations, plan.operands)}
        lists: dict[int, str] = {}
        for size, count in Counter(sizes.values()).items():
            lists[size] = name = f"recent{len(lists)}"
            pool, key = memory.pool(size), constant(size)
            lines += [
                f"{name} = {constant(pool.recent.get)}({key})",
                f"if not {name}{f' or len({name}) < {count}' * (count > 1)}:",
                f" if not ({name} := {constant(pool.stock)}({key}, {count})): return None",
            ]
        self._scratch = set(plan.scratch)
        kept = [slot for slot in sizes if slot not in self._scratch]
        for slot in kept:
            nbytes = plan.allocations[slot - plan.operands]
            lines += [
                f"block = {lists[sizes[slot]]}.pop()",
                f"block.owner = storage{slot} = Storage({constant(nothing.device)}, {constant(nbytes)})",
                f"storage{slot}.blocks.append(block)",
                f"storage{slot}.address = address{slot} = block.address",
                f"storage{slot}.used = storage{slot}.written = block.used",
            ]
        borrowed: Counter[int] = Counter()
        for slot in plan.scratch:
            borrowed[sizes[slot]] += 1
            lines += [
                f"block{slot} = {lists[sizes[slot]]}[-{borrowed[sizes[slot]]}]",
                f"address{slot} = block{slot}.address",
                f"used{slot} = written{slot} = block{slot}.used",
            ]
        if sizes:
            made = [f"storage{slot}" if slot in kept else constant(nothing) for slot in sizes]
            lines += [
                f"storages += {', '.join(made)},",
                f"offsets += {'0, ' * len(sizes)}",
                f"memory = {constant(memory)}",
                f"peak = memory.allocated + {constant(sum(sizes.values()))}",
                "if peak > memory.peak_allocated: memory.peak_allocated = peak",
                f"memory.allocated += {constant(sum(sizes[slot] for slot in kept))}",
            ]
        lines.append("batch.log.append((plan, storages))")

    def _packed(self, block: Block, first: int, changing: dict[int, str]) -> str:
        """The values that never change are packed now."""
        data, places = block.pack(first, *block.values[1:]), block.places()
        codes, parts, done = "=", [], 0
        for place, expression in sorted(changing.items()):
            if places[place] > done:
                codes += f"{places[place] - done}s"
                parts.append(self._constant(data[done : places[place]]))
            codes += block.codes[place]
            parts.append(expression)
            done = places[place] + struct.calcsize(block.codes[place])
        if done < len(data):
            codes += f"{len(data) - done}s"
            parts.append(self._constant(data[done:]))
        return f"{self._constant(struct.Struct(codes).pack)}({', '.join(parts)})"

    def _launch(self, number: int, step: Step) -> None:
        block, lines, constant, epoch = step.block, self._lines, self._constant, self._epoch
        changing = {place: f"late{number}_{place}" for place, _, _ in block.late}
        for place, slot, offset, _ in block.regions:
            changing[place] = f"address{slot} + {constant(offset)}" if offset else f"address{slot}"
        if step.program.faults:
            changing[len(block.values) - 1] = "report"
            lines.append(f"step = plan.steps[{constant(self._plan.steps.index(step))}]")
            lines.append(f"report = stream.report(plan, storages, step.program, step, {number})")
        reads, writes = sorted(set(step.reads) - set(step.writes)), sorted(step.writes)
        earlier = [epoch(slot, "written") for slot in reads] + [epoch(slot, "used") for slot in writes]
        stamps = [epoch(slot, "used") for slot in reads + writes] + [epoch(slot, "written") for slot in writes]
        pipeline = constant(step.program.pipeline)
        lines += [
            f"if {' or '.join(f'{each} >= epoch' for each in earlier) or False}:",
            " stream.barrier() if stream.copying else commands.kernel_barrier()",
            " stream.epoch = epoch = epoch + 1",
            " = ".join([*stamps, "epoch"]),
            f"if stream.bound is not {pipeline}:",
            f" commands.bind({pipeline})",
            f" stream.bound = {pipeline}",
        ]
        for first, columns, rows in rectangles(0, step.groups, self._plan.limits.max_groups):
            lines.append(f"commands.push({constant(block.size)}, {self._packed(block, first, changing)})")
            lines.append(f"commands.dispatch({constant(columns)}, {constant(rows) if rows > 1 else 1}, 1)")

    def finish(self) -> Shortcut:
        for number, step in enumerate(self._steps):
            self._launch(number, step)
        self._lines += [
            *(f"block{slot}.used = used{slot}" for slot in sorted(self._scratch)),
            f"batch.launches += {len(self._steps)}",
            f"batch.estimate += {self._constant(sum(step.estimate for step in self._steps))}",
            f"return batch.estimate >= stream.enough_seconds or batch.launches >= {MOST_LAUNCHES}",
        ]
        return _compiled(len(self._constants), tuple(self._lines))(self._stream, *self._constants)


def is_simple(plan: Plan, step: Step) -> bool:
    """Its arguments are pushed, for a few dispatches."""
    most = plan.limits.max_groups
    return not (step.program.in_memory or step.block.tables) and step.groups <= min(most * most, _MOST_AT_ONCE)


def of_step(plan: Plan, step: Step, stream: Stream) -> Shortcut:
    """One launch of a run whose memory is in place."""
    writer = _Writer(plan, [step], stream)
    writer.prepare(plan.operands + len(plan.allocations))
    return writer.finish()


def of_plan(plan: Plan, stream: Stream, memory: Memory, nothing: Storage) -> Shortcut | None:
    """A whole run, given its operands alone."""
    brief = len(plan.steps) <= _MOST_STEPS and sum(step.estimate for step in plan.steps) <= stream.pace.budget / 8
    if not brief or not all(map(memory.is_reused_as_it_is, plan.allocations)):
        return None
    writer = _Writer(plan, plan.steps, stream)
    writer.prepare(plan.operands)
    writer.allocate(memory, nothing)
    return writer.finish()
