"""Programs as the driver has compiled them."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

from torch_keel.drivers.errors import DriverError, DriverLostError
from torch_keel.drivers.interface import Driver, Handle
from torch_keel.drivers.limits import Limits
from torch_keel.plans import stalls
from torch_keel.plans.programs import Program
from torch_keel.runtime import disk_cache
from torch_keel.runtime.errors import Refusal
from torch_keel.runtime.launch.timing import Speed

_compilers = ThreadPoolExecutor(thread_name_prefix="keel-compile")  # it starts no thread until it is used


def _cached_by(driver: Driver) -> bytes:
    try:
        return driver.cached_pipelines()
    except DriverError:
        return b""


class Pipeline:
    """A program on one device. Its speed outlives a loss of the device; its handle does not."""

    def __init__(self, program: Program, speed: Speed) -> None:
        self.name, self.code, self.uses_subgroups = program.name, program.code, program.uses_subgroups
        self.speed = speed
        self.handle: Handle = None
        self.used = 0  # the last generation in which the launcher needed it; a hot routine does once in each
        self.has_run = False  # since it was compiled


class Pipelines:
    """Compiles one device's programs, on other threads where it can, and keeps the number of handles bounded."""

    def __init__(self, limits: Limits, cache_key: str) -> None:
        self._limits, self._file = limits, f"pipelines-{cache_key}.bin"
        self._saver = disk_cache.Saver(self._file)
        self._of: weakref.WeakKeyDictionary[Program, Pipeline] = weakref.WeakKeyDictionary()
        self._built: list[Pipeline] = []
        self._jobs: dict[Pipeline, Future[Handle]] = {}
        self.seconds = 0.0  # for which the program has waited for them

    def stored(self) -> bytes:
        return disk_cache.read(self._file)

    def save(self) -> None:
        self._saver.now()

    def _waited(self, since: float) -> None:
        self.seconds += (seconds := time.perf_counter() - since)
        stalls.note(seconds)

    def of(self, program: Program) -> Pipeline:
        return self._of.get(program) or self._of.setdefault(program, Pipeline(program, Speed(self._limits)))

    @property
    def full(self) -> bool:
        return len(self._built) >= self._limits.most_programs

    @property
    def are_busy(self) -> bool:
        return not all(job.done() for job in list(self._jobs.values()))

    def start(self, pipelines: Iterable[Pipeline], driver: Driver) -> None:
        """Has other threads compile those with no handle. A software driver compiles at the first run instead."""
        if self._limits.target.emulated or len(self._built) + len(self._jobs) >= self._limits.most_programs:
            return
        for pipeline in pipelines:
            if pipeline.handle is None and pipeline not in self._jobs:
                try:
                    self._jobs[pipeline] = _compilers.submit(driver.pipeline, pipeline.code, pipeline.uses_subgroups)
                except RuntimeError:  # a pool takes no work at exit
                    return

    def are_ready(self, pipelines: Iterable[Pipeline], seconds: float = 0) -> bool:
        """Whether no other thread is compiling any of them, after waiting at most so long."""
        jobs = [job for job in map(self._jobs.get, pipelines) if job] if self._jobs else []
        started = time.perf_counter()
        are_ready = not (jobs and wait(jobs, seconds).not_done)
        if jobs and seconds:
            self._waited(started)
        return are_ready

    def build(self, pipelines: Iterable[Pipeline], driver: Driver) -> None:
        missing = [each for each in dict.fromkeys(pipelines) if each.handle is None]
        if len(missing) > 1:
            self.start(missing, driver)
        for pipeline in missing:
            started, job = time.perf_counter(), self._jobs.pop(pipeline, None)
            try:
                pipeline.handle = job.result() if job else driver.pipeline(pipeline.code, pipeline.uses_subgroups)
            except DriverLostError:
                raise
            except DriverError as error:
                message = f"{driver.adapter.name} could not compile the kernel {pipeline.name}: {error}"
                raise Refusal(RuntimeError(message)) from None
            pipeline.has_run = False
            self._built.append(pipeline)
            self._saver.soon(partial(_cached_by, driver))
            self._waited(started)

    def drop_some(self, driver: Driver) -> None:
        """Destroys the eighth that have gone longest unused. The device must be idle."""
        self._built.sort(key=lambda each: each.used)
        count = len(self._built) // 8 + 1
        for pipeline in self._built[:count]:
            driver.destroy_pipeline(pipeline.handle)
            pipeline.handle = None
        del self._built[:count]

    def forget_handles(self) -> None:
        """Before the driver is closed, which must not happen under a thread that is compiling."""
        wait(self._jobs.values())
        self._jobs.clear()
        self._saver.cancel()
        for pipeline in (*self._built, *self._of.values()):
            pipeline.handle = None
        self._built.clear()
