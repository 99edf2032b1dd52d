"""Runs one kernel at a time straight on a driver, with none of the runtime's state."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_keel.drivers.errors import DriverLostError
from torch_keel.drivers.interface import Backend, Driver
from torch_keel.drivers.limits import Limits, MiB
from torch_keel.lang.kernel import Kernel
from torch_keel.lang.types import uint32
from torch_keel.plans.plan import Plan
from torch_keel.plans.programs import Programs
from torch_keel.runtime.launch import arguments
from torch_keel.runtime.stream.batch import Ring

_HALF = MiB // 2  # bytes for a kernel's input, and as many for its output
_PATIENCE = 30.0  # seconds


class Outcome(NamedTuple):
    """What a launch wrote, and how long it took by each clock."""

    words: np.ndarray
    gpu_seconds: float
    host_seconds: float


class Bench:
    """Its kernels take two buffers of words: one to write, and one to read."""

    def __init__(self, driver: Driver, limits: Limits, backend: Backend) -> None:
        self.target, self._driver, self._limits = limits.target, driver, limits
        self._programs = Programs(limits, backend.emit)
        self._staging = Ring(driver.allocate(2 * _HALF, "staging"), 2 * _HALF)
        self._memory = driver.allocate(2 * _HALF, "device")
        self._commands = driver.commands(2)

    def prepare(self, kernel: Kernel, size: int, given: Sequence[int] = (), **options: Any) -> Callable[[int], Outcome]:
        """Gives a function that runs so many workgroups."""
        plan = Plan("check", self._programs, self._limits)
        views = [plan.operand(uint32, (_HALF // 4,), (1,)) for _ in range(2)]
        plan.launch(kernel, 1, size, *views, **options)
        (step,), start = plan.steps, self._memory.address
        form = arguments.Form.of(step.arguments, lambda value: value)
        data = form.pack(*arguments.fill(form, (start, start + _HALF), iter(()), (), lambda *_: 0))
        pipeline = self._driver.pipeline(step.program.code, step.program.uses_subgroups)
        out, source = np.frombuffer(self._staging.bytes, np.uint32).reshape(2, -1)

        def run(groups: int) -> Outcome:
            out[:], source[: len(given)] = 0xFFFFFFFF, given
            seconds = self._submit(pipeline, data, groups)
            return Outcome(out.copy(), *seconds)

        return run

    def _submit(self, pipeline: object, data: bytes, groups: int) -> tuple[float, float]:
        commands, driver = self._commands, self._driver
        is_timed = "timestamps" in driver.adapter.features
        commands.begin()
        commands.copy(self._staging.buffer, 0, self._memory.buffer, 0, 2 * _HALF)
        commands.barrier()
        commands.bind(pipeline)
        if is_timed:  # after another launch, since some clocks are right only for a submission's first
            arguments.dispatch(commands, self._limits, False, data, None, 0, 1)
            commands.barrier()
            commands.stamp(0)
        arguments.dispatch(commands, self._limits, False, data, None, 0, groups)
        if is_timed:
            commands.stamp(1)
        commands.barrier()
        commands.copy(self._memory.buffer, 0, self._staging.buffer, 0, _HALF)
        started = time.perf_counter()
        commands.submit()
        if not commands.wait(_PATIENCE):
            raise DriverLostError(f"no answer in {_PATIENCE:.0f} s")
        host_seconds = time.perf_counter() - started
        before, after = commands.stamps(2) if is_timed else (0, 0)
        return (after - before) % (1 << driver.stamp_bits) * driver.tick_seconds, host_seconds
