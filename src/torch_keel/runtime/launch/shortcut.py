"""Writes a hot routine out as one straight-line function, which takes its memory and records its launches.

On a small model the host is the bottleneck, and this is the part of its time that is ours to save. A shortcut gives
False, having done nothing, if anything about a run needs the launcher's care.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch_keel.plans.codegen import Expression, Source
from torch_keel.plans.steps import Arguments
from torch_keel.runtime.launch import arguments
from torch_keel.runtime.launch.launcher import picked
from torch_keel.runtime.launch.routine import Accesses, Launch, Routine, Run
from torch_keel.runtime.launch.timing import SHORT
from torch_keel.runtime.memory.allocator import Allocator, block_size, occupy
from torch_keel.runtime.stream.barriers import conflicts, stamp
from torch_keel.runtime.stream.batch import MOST_LAUNCHES
from torch_keel.runtime.stream.stream import Stream

HOT_RUNS = 3
_MOST_LAUNCHES = 32
_MOST_SLOTS = 1024  # Python compiles a longer function too slowly


def write(routine: Routine, stream: Stream, allocator: Allocator) -> Callable[[Run], bool] | None:
    """None if the routine is too large to gain by one, or is still being timed."""
    plan, times = routine.plan, [launch.seconds() for launch in routine.launches]
    seconds = sum(each for each in times if each is not None)
    if None in times or len(times) > _MOST_LAUNCHES or seconds > SHORT * stream.pace.budget:
        return None
    if plan.operands + len(plan.allocations) > _MOST_SLOTS:
        return None
    if not all(map(allocator.is_reused_as_it_is, plan.allocations)):
        return None
    return _Shortcut(routine, stream, allocator, seconds).source.function("shortcut", "run")


class _Shortcut:
    """Writes the function. Its storages, blocks and addresses are expressions, which it passes to the usual rules."""

    def __init__(self, routine: Routine, stream: Stream, allocator: Allocator, seconds: float) -> None:
        self.source = source = Source()
        self._routine, self._plan, self._ring = routine, routine.plan, stream.arguments
        self._run, self._stream = source.name("run"), source.constant(stream)
        self._barriers = source.constant(stream.barriers)
        _, storages, offsets, self._late, _ = source.unpack(self._run, len(Run._fields))
        self._storages = source.unpack(storages, self._plan.operands + len(self._plan.allocations))
        self._bases: dict[int, Any] = {}
        self._locate(source.unpack(offsets, self._plan.operands))
        self._reserve(allocator)
        source.add("{}", self._batch.log.append(self._run))
        self._record()
        source.add("{}", self._stream.recorded(seconds, len(routine.launches)))
        source.add("return True")

    def _locate(self, offsets: list[Any]) -> None:
        used = [slot for slot in sorted(self._plan.reads | self._plan.writes) if slot < self._plan.operands]
        if used:
            with self.source.block("try"):
                for slot in used:
                    self._bases[slot] = self.source.let(self._storages[slot].address + offsets[slot])
            self.source.add("except TypeError: return False")  # an address is None

    def _reserve(self, allocator: Allocator) -> None:
        """Sees that all it needs is at hand, and only then takes it. Scratch blocks are only borrowed."""
        source, plan, launches = self.source, self._plan, self._routine.launches
        self._batch = source.let(self._stream.batch)
        if any(launch.step.program.faults for launch in launches):
            source.add("if {}: return False", self._batch.launches > MOST_LAUNCHES - len(launches))
        sizes = {slot: block_size(nbytes) for slot, nbytes in enumerate(plan.allocations, plan.operands)}
        blocks = {}
        for size, count in Counter(sizes.values()).items():
            pool = allocator.pool(size)
            blocks[size] = recent = source.let(source.constant(pool.recent.get)(size))
            with source.block("if not {0}" + f" or len({{0}}) < {count}" * (count > 1), recent):
                source.add("if not ({} := {}): return False", recent, source.constant(pool.stock)(size, count))
        if in_memory := sum(arguments.bytes_in_memory(each.step.arguments, each.step.program) for each in launches):
            start = source.let(source.constant(self._ring.take)(in_memory))
            source.add("if {} is None: return False", start)
            self._writer = source.let(source.constant(arguments.Writer)(self._ring, start))
        for slot in self._routine.kept:
            block = source.let(blocks[sizes[slot]].pop())
            occupy(self._storages[slot], block)
            self._bases[slot] = block.address
        borrowed: Counter[int] = Counter()
        for slot in plan.scratch:
            borrowed[sizes[slot]] += 1
            self._storages[slot] = block = source.let(blocks[sizes[slot]][-borrowed[sizes[slot]]])
            self._bases[slot] = block.address
        if sizes:
            kept = sum(sizes[slot] for slot in self._routine.kept)
            source.add("{}", source.constant(allocator.count)(kept, sum(sizes.values())))

    def _record(self) -> None:
        source, routine, barriers = self.source, self._routine, self._barriers
        self._commands = source.let(self._batch.commands)
        if tests := conflicts(*picked(routine.first, self._storages), source.let(barriers.epoch)):
            source.add(f"if {' or '.join(['{}'] * len(tests))}: {{}}", *tests, barriers.between_kernels())
        for number, launch in enumerate(routine.launches):
            self._launch(number, launch)
        epoch = source.let(barriers.epoch)
        if routine.earlier.reads or routine.earlier.writes:
            self._stamp(routine.earlier, source.let(epoch - 1))
        self._stamp(routine.last, epoch)

    def _stamp(self, accesses: Accesses, epoch: Any) -> None:
        """A borrowed block remembers only its last use, as a storage that is read does."""
        borrowed = [slot for slot in accesses.writes if slot in self._plan.scratch]
        owned = [slot for slot in accesses.writes if slot not in borrowed]
        stamp(*picked(Accesses(accesses.reads + borrowed, owned), self._storages), epoch)

    def _launch(self, number: int, launch: Launch) -> None:
        source, step, commands = self.source, launch.step, self._commands
        if launch.waits:
            source.add("{}", self._barriers.between_kernels())
        late = (self._late[i] for i in range(launch.first_late, len(self._routine.conversions)))
        values = arguments.fill(step.arguments, self._bases, late, self._write)
        if step.program.faults:
            values[-1] = source.let(self._stream.report(self._run, step, step.program, number))
        address = self._write(step.arguments, values) if step.program.in_memory else None
        source.add("{}", self._stream.bind(launch.pipeline.handle))
        for first, columns, rows in arguments.rectangles(0, step.groups, self._plan.limits.max_groups):
            if address is None:
                size, data = step.arguments.size, self._packed(step.arguments, [first, *values[1:]])
            else:
                size, data = len(arguments.pushed_for(0, 0)), source.constant(arguments.pushed_for)(first, address)
            source.add("{}", commands.push(size, data))
            source.add("{}", commands.dispatch(columns, rows, 1))

    def _write(self, form: Arguments, values: arguments.Values) -> Any:
        return self.source.let(self._writer.put(self._packed(form, values)))

    def _packed(self, form: Arguments, values: arguments.Values) -> Any:
        """The values that never change are packed now."""
        changing = [place for place, value in enumerate(values) if isinstance(value, Expression)]
        data, starts = form.pack(*(0 if isinstance(each, Expression) else each for each in values)), form.starts()
        codes, parts, done = "=", [], 0
        for place in changing:
            if starts[place] > done:
                codes += f"{starts[place] - done}s"
                parts.append(data[done : starts[place]])
            codes += form.codes[place]
            parts.append(values[place])
            done = starts[place] + struct.calcsize(form.codes[place])
        if done < len(data):
            codes += f"{len(data) - done}s"
            parts.append(data[done:])
        return self.source.constant(struct.Struct(codes).pack)(*parts)
