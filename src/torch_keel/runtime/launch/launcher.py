"""Records any launch: of any length, on storages that are paged, spilled or lost, timed or not."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch_keel.drivers.interface import Driver
from torch_keel.drivers.limits import Limits
from torch_keel.lang.symbols import resolved
from torch_keel.runtime.errors import Refusal, harmless
from torch_keel.runtime.launch import arguments
from torch_keel.runtime.launch.pipelines import Pipeline, Pipelines
from torch_keel.runtime.launch.routine import Accesses, Launch, Run
from torch_keel.runtime.launch.timing import SHORT, WORTH_TIMING, Span, work_of
from torch_keel.runtime.memory.allocator import Allocator
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.stream.barriers import conflicts, stamp
from torch_keel.runtime.stream.faults import Effects, Other
from torch_keel.runtime.stream.stream import Stream

_HOST_PENALTY = 64  # a discrete GPU's own memory against its bus
_REUSE = 8  # cost for each byte from which a kernel reads its operands many times over
_generations = itertools.count()


def picked(accesses: Accesses, storages: Sequence[Storage]) -> tuple[list[Storage], list[Storage]]:
    return [storages[slot] for slot in accesses.reads], [storages[slot] for slot in accesses.writes]


class Launcher:
    """The general way to record a run. Shortcuts and replays are quicker ways for the usual case."""

    def __init__(
        self, driver: Driver, stream: Stream, allocator: Allocator, pipelines: Pipelines, limits: Limits
    ) -> None:
        self._driver, self._stream, self._allocator = driver, stream, allocator
        self._pipelines, self._limits = pipelines, limits
        self.profile: list[Span] | None = None
        self.new_generation()

    def new_generation(self) -> None:
        """For when pipelines are dropped, or launches must be timed or cut anew. Older shortcuts are then rebuilt."""
        self.generation = next(_generations)

    def set_profile(self, spans: list[Span] | None) -> None:
        self.profile = spans
        self.new_generation()

    def build(self, pipelines: Iterable[Pipeline]) -> None:
        pipelines = list(pipelines)
        while self._pipelines.full and any(each.handle is None for each in pipelines):
            self._stream.synchronize()
            self._pipelines.drop_some(self._driver)
            self.new_generation()
        for pipeline in pipelines:
            pipeline.used = self.generation
        self._pipelines.build(pipelines, self._driver)

    def prepare(self, run: Run, storages: Sequence[Storage]) -> bool:
        """Does all that may be refused, so that no op is left half done. True if all is in one piece on the GPU."""
        routine = run.routine
        pipelines, is_plain = list(routine.pipelines), not [each for each in storages if each.address is None]
        for launch in () if is_plain else routine.launches:
            odd = [each for slot in {*launch.reads, *launch.writes} if (each := storages[slot]).address is None]
            for storage in odd if len(odd) <= 16 else ():  # one launch over very many tensors makes none of them hot
                # What is read once costs the same in place as moved, so only heavy reuse may push others out.
                work: float = resolved(launch.cost, run.sizes) * resolved(launch.groups, run.sizes)
                self._allocator.fetch(storage, storages, evict=work > _REUSE * storage.nbytes)
            if any(len(storage.blocks) > 1 for storage in odd):
                with harmless():
                    pipelines.append(self._pipelines.of(launch.paged_program()))
        try:
            self.build(pipelines)
        except Refusal as refusal:
            raise Refusal(RuntimeError(f"{routine.name}: {refusal.error}")) from None
        return is_plain

    @contextmanager
    def running(self, run: Run, storages: Sequence[Storage]) -> Iterator[None]:
        """Orders the launches that are recorded inside after earlier work, and before later work."""
        routine, barriers = run.routine, self._stream.barriers
        self._stream.batch.log.append(run)
        if any(conflicts(*picked(routine.first, storages), barriers.epoch)):
            barriers.between_kernels()
        yield
        stamp(*picked(routine.earlier, storages), barriers.epoch - 1)
        stamp(*picked(routine.last, storages), barriers.epoch)

    def launch(self, run: Run, launch: Launch, storages: Sequence[Storage], bases: Sequence[int], plain: bool) -> float:
        """Records one launch, in slices of bounded time, and gives its estimated seconds."""
        stream, limits, sizes = self._stream, self._limits, run.sizes
        program, form, pipeline, parallel = launch.program, launch.form, launch.pipeline, limits.target.parallel
        count: int = resolved(launch.groups, sizes)
        cost: float = resolved(launch.cost, sizes)
        paged: dict[int, Storage] = {}
        penalty = 1
        if not plain:
            used = {slot: storages[slot] for slot in (*launch.reads, *launch.writes)}
            if any(len(storage.blocks) > 1 for storage in used.values()):
                paged, program, form = used, launch.paged_program(), form.paged()
                pipeline = self._pipelines.of(program)
            spilled = any(block.slab.pool.tier == "host" for storage in used.values() for block in storage.blocks)
            penalty = _HOST_PENALTY if spilled and self._driver.adapter.kind == "discrete" else 1
        size = arguments.bytes_in_memory(form, program) + (arguments.page_table_bytes(paged) if paged else 0)
        if size > stream.arguments.size:
            raise Refusal(
                RuntimeError(f"{launch.op}: {size} bytes of arguments, with room for {stream.arguments.size}")
            )
        if launch.waits:
            stream.barriers.between_kernels()
        known = None if paged else launch.seconds(resolved(launch.work, sizes))
        first, total = 0, 0.0
        while first < count:
            budget = stream.pace.budget
            if known is not None and not first and known * penalty <= budget:
                groups, seconds = count, known * penalty
            else:
                rate = penalty * pipeline.speed.rate(launch.varies)
                groups = min(count - first, max(parallel, int(budget / (rate * cost))))
                seconds = rate * work_of(cost, groups, parallel)
            timed = seconds > SHORT * budget or self.profile is not None or (known is None and seconds > WORTH_TIMING)
            if timed and not stream.has_clock:
                stream.submit()  # the host's clock can time only a whole submission
            stream.make_room(seconds)
            writer = arguments.Writer(stream.arguments, stream.take(stream.arguments, size) if size else 0)
            pages = arguments.page_tables(paged, limits.target.page_bits, writer) if paged else None
            late = itertools.islice(run.late, launch.first_late, None)
            values = arguments.fill(form, bases, late, sizes, writer.write, pages)
            if program.faults:
                values[-1] = stream.report(run, launch.op, launch.origin, program)
            elif not stream.batch.log:
                stream.batch.log.append(Other(Effects(launch.op)))  # names the op, should this submission be lost
            data = form.pack(*values)
            address = writer.put(data) if program.in_memory else None
            if timed:
                stream.barriers.full()
            stream.bind(pipeline.handle)
            start = stream.start_timing() if timed else 0
            arguments.dispatch(stream.batch.commands, limits, run.routine.indirect, data, address, first, groups)
            if timed:
                handicapped, whole = not pipeline.has_run or penalty > 1, groups == count and not paged
                amounts = [resolved(each, sizes) * groups / count for each in (launch.traffic, launch.flops)]
                what = launch, pipeline, work_of(cost, groups, parallel), amounts
                stream.stop_timing(start, partial(self._measured, *what, whole, handicapped))
            if not pipeline.has_run:
                stream.distrust_time()
                pipeline.has_run = True
            stream.recorded(seconds)
            if timed and not stream.has_clock:
                stream.submit()
            first, total = first + groups, total + seconds
        return total

    def _measured(
        self, launch: Launch, pipeline: Pipeline, work: float, amounts: Sequence[float], whole: bool, handicapped: bool,
        start: float, took: float,
    ) -> None:  # fmt: skip
        if pipeline.speed.measured(work, took, handicapped) and whole and not launch.varies:
            launch.measured(work, took)
        if self.profile is not None:
            self.profile.append(Span(launch.op, pipeline.name, start, took, *amounts))
