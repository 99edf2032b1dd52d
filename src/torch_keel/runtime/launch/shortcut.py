"""Writes a hot routine out as one straight-line function, which takes its memory and records its launches.

On a small model the host is the bottleneck, and this is the part of its time that is ours to save. A shortcut gives
False, having done nothing, if anything about a run needs the launcher's care.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_keel.drivers.limits import Limits
from torch_keel.lang.symbols import Sized, resolved
from torch_keel.plans.codegen import Source
from torch_keel.runtime.launch import arguments
from torch_keel.runtime.launch.launcher import picked
from torch_keel.runtime.launch.routine import Accesses, Fields, Launch, Routine, Run
from torch_keel.runtime.launch.timing import OVERHEAD, SHORT
from torch_keel.runtime.memory.allocator import Allocator, occupy
from torch_keel.runtime.storage.pool import give_back
from torch_keel.runtime.stream.barriers import conflicts, stamp
from torch_keel.runtime.stream.batch import MOST_LAUNCHES
from torch_keel.runtime.stream.faults import Other
from torch_keel.runtime.stream.stream import Stream

HOT_RUNS = 3
_MOST_LAUNCHES = 32
_MOST_SLOTS = 1024  # Python compiles a longer function too slowly


def write(routine: Routine, stream: Stream, allocator: Allocator, limits: Limits) -> Callable[[Fields], bool] | None:
    """None if the routine is too large to gain by one."""
    if len(routine.launches) > _MOST_LAUNCHES or routine.operands + len(routine.allocations) > _MOST_SLOTS:
        return None
    return _Shortcut(routine, stream, allocator, limits).source.function("shortcut", "fields")


class _Shortcut:
    """Writes the function. Its storages, blocks and addresses are expressions, which it passes to the usual rules."""

    def __init__(self, routine: Routine, stream: Stream, allocator: Allocator, limits: Limits) -> None:
        self.source = source = Source()
        self._routine, self._limits, self._ring = routine, limits, stream.arguments
        fields, self._stream = source.name("fields"), source.constant(stream)
        self._run = source.constant(Run._make)(fields)
        self._barriers = source.constant(stream.barriers)
        me, storages, offsets, self._late, self._sizes, _ = source.unpack(fields, len(Run._fields))
        self._storages = source.unpack(storages, routine.operands + len(routine.allocations))
        self._bases: dict[int, Any] = {}
        seconds = self._estimate(SHORT * stream.pace.budget)
        self._locate(source.unpack(offsets, routine.operands))
        self._reserve(allocator)
        # A run that stayed in the log would keep its objects alive long enough to make work for the garbage collector.
        log, are_possible = self._batch.log, source.constant(stream.faults).are_possible
        logged = routine.effects, storages, self._sizes
        source.add("{}.append({} if {} else {})", log, logged, are_possible, Other(routine.effects))
        self._record()
        for slot in routine.scratch:
            source.add("{}", source.constant(give_back)(self._storages[slot]))
        source.add("{}.runs += 1", me)
        me.seconds = seconds
        source.add("{}", self._stream.recorded(seconds, len(routine.launches)))
        source.add("return True")

    def _estimate(self, most: float) -> Any:
        source, seconds = self.source, OVERHEAD * len(self._routine.launches)
        for launch in self._routine.launches:
            timed, work = source.constant(launch), resolved(launch.work, self._sizes)
            source.add("if {} > {}: return False", work, timed.trusted)
            seconds += timed.rate * work
        seconds = source.let(seconds)
        source.add("if {} > {}: return False", seconds, most)
        return seconds

    def _locate(self, offsets: list[Any]) -> None:
        used = {slot for launch in self._routine.launches for slot in (*launch.reads, *launch.writes)}
        if slots := sorted(slot for slot in used if slot < len(offsets)):
            with self.source.block("try"):
                for slot in slots:
                    self._bases[slot] = self.source.let(self._storages[slot].address + offsets[slot])
            self.source.add("except TypeError: return False")  # an address is None

    def _reserve(self, allocator: Allocator) -> None:
        """Takes what is at hand. Scratch has a block but no storage."""
        source, routine, launches = self.source, self._routine, self._routine.launches
        self._batch = source.let(self._stream.batch)
        if any(launch.program.faults for launch in launches):
            source.add("if {}: return False", self._batch.launches > MOST_LAUNCHES - len(launches))
        if in_memory := sum(arguments.bytes_in_memory(each.form, each.program) for each in launches):
            start = source.let(source.constant(self._ring.take)(in_memory))
            source.add("if {} is None: return False", start)
            self._writer = source.let(source.constant(arguments.Writer)(self._ring, start))
        blocks: dict[int, Any] = {}
        for slot, request in enumerate(routine.blocks, routine.operands):
            wanted = resolved(request, self._sizes) if type(request) is Sized else source.constant(request)
            block = source.let(source.constant(allocator.reuse)(wanted))
            with source.block("if {} is None", block):
                for taken in blocks.values():
                    source.add("{}", source.constant(give_back)(taken))
                source.add("return False")
            blocks[slot], self._bases[slot] = block, block.address
        for slot, block in blocks.items():
            if slot in routine.scratch:
                self._storages[slot] = block
            else:
                occupy(self._storages[slot], block)
        if blocks:
            kept = sum(blocks[slot].counted for slot in routine.kept)
            borrowed = sum(blocks[slot].counted for slot in routine.scratch)
            source.add("{}", source.constant(allocator.count)(kept, borrowed))

    def _record(self) -> None:
        source, routine, barriers = self.source, self._routine, self._barriers
        self._commands = source.let(self._batch.commands)
        reads = tuple(slot for slot in routine.first.reads if slot not in routine.scratch)  # that holds nothing yet
        if tests := conflicts(*picked(routine.first._replace(reads=reads), self._storages), source.let(barriers.epoch)):
            source.add(f"if {' or '.join(['{}'] * len(tests))}: {{}}", *tests, barriers.between_kernels())
        for number, launch in enumerate(routine.launches):
            self._launch(number, launch)
        epoch = source.let(barriers.epoch)
        if routine.earlier.reads or routine.earlier.writes:
            self._stamp(routine.earlier, source.let(epoch - 1))
        self._stamp(routine.last, epoch)

    def _stamp(self, accesses: Accesses, epoch: Any) -> None:
        """A borrowed block remembers only its last use, as a storage that is read does."""
        borrowed = tuple(slot for slot in accesses.writes if slot in self._routine.scratch)
        owned = tuple(slot for slot in accesses.writes if slot not in borrowed)
        stamp(*picked(Accesses(accesses.reads + borrowed, owned), self._storages), epoch)

    def _launch(self, number: int, launch: Launch) -> None:
        source, form, commands = self.source, launch.form, self._commands
        if launch.waits:
            source.add("{}", self._barriers.between_kernels())
        late = (self._late[i] for i in range(launch.first_late, len(self._routine.conversions)))
        values = arguments.fill(form, self._bases, late, self._sizes, self._write)
        if launch.program.faults:
            values[-1] = self._stream.report(self._run, launch.op, launch.origin, launch.program, number)
        data = source.let(source.constant(form.pack)(*values))
        address = source.let(self._writer.put(data)) if launch.program.in_memory else None
        source.add("{}", self._stream.bind(launch.pipeline.handle))
        groups = source.let(resolved(launch.groups, self._sizes))
        in_general = source.constant(arguments.dispatch)(commands, self._limits, False, data, address, 0, groups)
        if address is not None:
            return source.add("{}", in_general)
        source.add("if {}: {}", groups > self._limits.max_groups, in_general)
        source.add("else: {}; {}.dispatch({}, 1, 1)", commands.push(form.size, data), commands, groups)

    def _write(self, form: arguments.Form, values: arguments.Values) -> Any:
        return self.source.let(self._writer.put(self.source.constant(form.pack)(*values)))
