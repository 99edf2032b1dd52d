"""Traced kernels, each with its code, its pipeline and its measured speed."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from torch_keel.drivers.errors import DriverError, DriverLostError
from torch_keel.drivers.limits import Limits
from torch_keel.drivers.vulkan.driver import Driver
from torch_keel.lang.kernel import Kernel, Traced, trace_kernel
from torch_keel.lang.spirv import to_spirv
from torch_keel.lang.target import Lowering

_compilers = ThreadPoolExecutor(thread_name_prefix="keel-compile")  # it starts no thread until it is used
observers: list[Callable[[Program], None]] = []  # told of each new program, so that tools can check them all


class Program:
    def __init__(self, traced: Traced, code: bytes, rate: float) -> None:
        function = traced.function
        self.name, self.code, self.uses_subgroups = function.name, code, function.uses_subgroups
        self.reads, self.writes, self.in_memory = traced.reads, traced.writes, traced.in_memory
        self.faults = function.faults
        self.pipeline: Any = None
        self.rate = rate  # seconds for a unit of cost
        self.most_work = 0.0  # of any measured launch
        self.has_run = False  # on this pipeline


class Programs:
    """One device's programs. They outlive a loss of the device; their pipelines do not."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._by_source: OrderedDict[Any, Program] = OrderedDict()
        self._by_code: OrderedDict[Any, Program] = OrderedDict()
        self._built: list[Program] = []
        self._jobs: dict[Program, Future[Any]] = {}
        self.unsaved = False

    def get(self, kernel: Kernel, signature: Any, options: dict[str, Any], size: int, lowering: Lowering) -> Program:
        # By type as well, since 1, 1.0 and True are equal.
        key = (kernel, signature, tuple((name, type(value), value) for name, value in options.items()), size, lowering)
        program = self._by_source.get(key)
        if program is None:
            target = self._limits.target
            traced = trace_kernel(kernel, signature, options, size, target, lowering)
            code = to_spirv(traced.function, target)
            new = Program(traced, code, self._limits.first_rate)
            same = (code, tuple(new.faults), frozenset(new.reads), frozenset(new.writes))
            program = self._by_source[key] = self._by_code.setdefault(same, new)
            for cache in (self._by_source, self._by_code):
                if len(cache) > self._limits.most_programs:
                    cache.popitem(last=False)
            if program is new:
                for observer in observers:
                    observer(program)
        return program

    @property
    def full(self) -> bool:
        return len(self._built) >= self._limits.most_programs

    def start(self, programs: list[Program], driver: Driver) -> bool:
        """Has other threads compile those with no pipeline. True if there are any, and all are under way."""
        missing = [program for program in programs if program.pipeline is None]
        # A software driver compiles at the first run.
        if self._limits.target.emulated or len(self._built) + len(self._jobs) >= self._limits.most_programs:
            return False
        for program in missing:
            if program not in self._jobs:
                try:
                    self._jobs[program] = _compilers.submit(driver.pipeline, program.code, program.uses_subgroups)
                except RuntimeError:  # a pool takes no work at exit
                    return False
        return bool(missing)

    def are_ready(self, programs: Iterable[Program]) -> bool:
        return all(job.done() for job in map(self._jobs.get, programs) if job)

    def build(self, programs: list[Program], driver: Driver) -> None:
        if len(programs) > 1:
            self.start(programs, driver)
        for program in programs:
            self._build(program, driver)

    def _build(self, program: Program, driver: Driver) -> None:
        job = self._jobs.pop(program, None)
        try:
            program.pipeline = job.result() if job else driver.pipeline(program.code, program.uses_subgroups)
        except DriverLostError:
            raise
        except DriverError as error:
            raise RuntimeError(f"{driver.adapter.name} could not compile the kernel {program.name}: {error}") from None
        program.has_run, self.unsaved = False, True
        self._built.append(program)

    def drop_pipelines(self, driver: Driver | None) -> None:
        """The older half, with the device idle; or all of them, before their driver is closed."""
        if not driver:
            wait(self._jobs.values())  # it must not be closed under them
            self._jobs.clear()
        count = (len(self._built) + 1) // 2 if driver else len(self._built)
        for program in self._built[:count]:
            if driver:
                driver.destroy_pipeline(program.pipeline)
            program.pipeline = None
        del self._built[:count]
