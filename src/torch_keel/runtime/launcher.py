"""Runs plans: gives launches their addresses, folds their grids, and cuts them into slices of bounded time."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from torch_keel.drivers.limits import Limits
from torch_keel.drivers.vulkan.commands import Recorder
from torch_keel.drivers.vulkan.driver import Driver
from torch_keel.plans.plan import Block, Plan, Step
from torch_keel.plans.programs import Program, Programs
from torch_keel.runtime import shortcut
from torch_keel.runtime.allocator import Memory
from torch_keel.runtime.pace import WORTH_TIMING
from torch_keel.runtime.storage import Storage
from torch_keel.runtime.stream import Stream

_PUSHED = struct.Struct("qQ")  # for arguments in memory: the first workgroup, and their address
_HOST_PENALTY = 64  # a discrete GPU's own memory against its bus
_REUSE = 8  # cost for each byte from which a kernel reads its operands many times over


def revive(memory: Memory, storage: Storage, overwritten: bool, name: str) -> None:
    """A storage that was lost with its device can be written whole, and nothing else."""
    if storage.blocks:
        return
    if storage.nbytes and not overwritten:
        kind, cause = storage.spoiled or (RuntimeError, "Its storage was resized to nothing.")
        raise kind(f"{name}: a tensor's memory is gone. {cause}")
    memory.place(storage)


class Launcher:
    def __init__(self, driver: Driver, stream: Stream, memory: Memory, programs: Programs, limits: Limits) -> None:
        self._driver, self._stream, self._memory = driver, stream, memory
        self._programs, self._limits = programs, limits

    def run(self, plan: Plan, storages: list[Storage], offsets: list[int], late: Sequence[Any]) -> None:
        stream = self._stream
        if plan.steps:
            stream.batch.log.append((plan, storages))
        for step in plan.steps:
            due = step.shortcut(plan, storages, offsets, late) if step.shortcut_era == stream.era else None
            if due:
                stream.submit()
            elif due is None:
                self.launch(plan, step, storages, offsets, late)
                if plan.runs > shortcut.HOT_RUNS and step.era == stream.era != step.shortcut_era:
                    step.shortcut, step.shortcut_era = shortcut.of_step(plan, step, stream), stream.era
        plan.runs += 1
        if plan.runs >= shortcut.HOT_RUNS and plan.shortcut_era != stream.era and plan.steps:
            if all(step.era == stream.era for step in plan.steps):
                whole = shortcut.of_plan(plan, stream, self._memory, storages[0].device.nothing)
                plan.shortcut, plan.shortcut_era = whole, stream.era

    def launch(self, plan: Plan, step: Step, storages: list[Storage], offsets: list[int], late: Sequence[Any]) -> None:
        stream, pace = self._stream, self._stream.pace
        if plan.era != stream.era:
            # All before any runs, so that a failure to compile leaves no op half done.
            self.build([each.program for each in plan.steps])
            plan.era = stream.era
        reads, writes = [storages[slot] for slot in step.reads], [storages[slot] for slot in step.writes]
        program, block, penalty = step.program, step.block, 1.0
        if odd := [storage for storage in (*reads, *writes) if storage.address is None]:
            self._gather(plan, step, storages, odd)
            if any(len(storage.blocks) > 1 for storage in odd):
                program, block = step.paged()
            spilled = any(each.slab.pool.place == "host" for storage in odd for each in storage.blocks)
            penalty = _HOST_PENALTY if spilled and self._driver.adapter.kind == "discrete" else 1.0
        if program.pipeline is None:
            self.build([program])
        paged = program is not step.program
        known = step.samples > 1 and not paged

        first = 0
        while first < step.groups:
            whole = known and not first and step.estimate * penalty <= pace.budget
            groups = step.groups if whole else min(step.groups - first, pace.slice(step, program, penalty))
            seconds = penalty * (step.estimate if whole else pace.estimate(step, program, groups))
            long = seconds > pace.budget / 8
            timed = long or stream.profile is not None or (seconds > WORTH_TIMING and not known and not step.varies)
            if timed and not stream.has_clock:
                stream.submit()  # the host's clock can time only a whole submission
            stream.make_room(seconds)
            values, address = self._arguments(block, program, paged, storages, offsets, late)

            batch, epoch = stream.batch, stream.epoch
            depends = any(each.written >= epoch for each in reads) or any(each.used >= epoch for each in writes)
            if depends or timed:
                stream.barrier()
            for storage in reads:
                storage.used = stream.epoch
            for storage in writes:
                storage.used = storage.written = stream.epoch
            if program.faults:
                values[-1] = stream.report(plan, storages, program, step)
            elif not batch.log:
                batch.log.append((Plan(plan.name, plan.programs, plan.limits), ()))  # names the op, should it be lost
            if address is not None:
                ring = stream.arguments
                block.pack_into(ring.bytes, address - ring.address, *values)
            if stream.bound is not program.pipeline:
                batch.commands.bind(program.pipeline)
                stream.bound = program.pipeline
            start = batch.stamp() if timed and stream.has_clock else 0
            self.dispatch(batch.commands, block, values, first, groups, address)
            if timed:
                launch = (step.op, step, program, groups, not program.has_run or penalty > 1)
                batch.timed.append((start, batch.stamp() if stream.has_clock else 0, launch))
            batch.has_first_runs |= not program.has_run
            program.has_run = True
            stream.recorded(seconds)
            if timed and not stream.has_clock:
                stream.submit()
            first += groups
            if groups == step.groups and not (timed or odd) and shortcut.is_simple(plan, step):
                step.estimate, step.era = seconds, stream.era

    def build(self, programs: list[Program]) -> None:
        if self._programs.full and any(program.pipeline is None for program in programs):
            self._stream.synchronize()
            self._programs.drop_pipelines(self._driver)
            self._stream.bound = None
            self._stream.new_era()
        self._programs.build([each for each in dict.fromkeys(programs) if each.pipeline is None], self._driver)

    def _gather(self, plan: Plan, step: Step, storages: list[Storage], odd: list[Storage]) -> None:
        """Raises for lost storages, and brings spilled ones back where that pays."""
        for slot in range(plan.operands):
            storage = storages[slot]
            if not storage.blocks and (slot in plan.reads or slot in plan.writes):
                overwritten = slot not in plan.reads and plan.overwritten.get(slot) == storage.nbytes
                revive(self._memory, storage, overwritten, plan.name)
        if len(odd) <= 16:  # one launch over very many tensors makes none of them hot
            for storage in odd:
                # What is read once costs the same in place as moved, so only heavy reuse may push others out.
                self._memory.fetch(storage, storages, evict=step.cost * step.groups > _REUSE * storage.nbytes)

    def _arguments(
        self,
        block: Block,
        program: Program,
        paged: bool,
        storages: list[Storage],
        offsets: list[int],
        late: Sequence[Any],
    ) -> tuple[list[Any], int | None]:
        """The values, and the address of the room for them if they are too many to push."""
        stream, ring = self._stream, self._stream.arguments
        parts = [block, *(table for _, table in block.tables)]
        split = {storages[slot] for part in parts for _, slot, _, _ in part.regions} if paged else set()
        split = {storage for storage in split if len(storage.blocks) > 1}
        size = 8 * paged + sum(8 * len(storage.blocks) for storage in split) + block.size * program.in_memory
        size += sum(table.size + 8 for _, table in block.tables)
        cursor = stream.take(ring, size) if size else 0

        def write(data: bytes) -> int:
            nonlocal cursor
            start, cursor = cursor, cursor + -(-len(data) // 8) * 8
            ring.bytes[start : start + len(data)] = data
            return ring.address + start

        tables, page = {}, 1 << self._limits.target.page_bits
        no_table = write(bytes(8)) | 1 if paged else 0
        for storage in split:
            entries = [(each.address - i * page) % 2**64 for i, each in enumerate(storage.blocks)]
            tables[storage] = write(struct.pack(f"{len(entries)}Q", *entries))

        def fill(part: Block) -> list[Any]:
            values = part.values.copy()
            if paged:
                for place, slot, offset, _ in part.regions:
                    storage = storages[slot]
                    base = 0 if storage in tables else storage.blocks[0].address
                    values[place : place + 2] = base + offsets[slot] + offset, tables.get(storage, no_table)
            else:
                for place, slot, offset, _ in part.regions:
                    values[place] = storages[slot].blocks[0].address + offsets[slot] + offset
            for place, source, convert in part.late:
                values[place] = convert(late[source])
            return values

        values = fill(block)
        for place, table in block.tables:
            values[place] = write(table.pack(*fill(table)))
        return values, ring.address + cursor if program.in_memory else None

    def dispatch(
        self, commands: Recorder, block: Block, values: list[Any], first: int, groups: int, address: int | None
    ) -> None:
        for start, columns, rows in shortcut.rectangles(first, groups, self._limits.max_groups):
            values[0] = start
            data = block.pack(*values)
            if address is not None:
                data = _PUSHED.pack(start, address) + data[8 : block.also_pushed]
            commands.push(len(data), data)
            commands.dispatch(columns, rows, 1)
