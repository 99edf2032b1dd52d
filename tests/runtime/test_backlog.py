"""Calls that wait behind a kernel that is still compiling."""

import threading
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from rig import MiB, SmallDriver, add_one, rig
from torch_keel import lang as k
from torch_keel.drivers.errors import DriverError
from torch_keel.drivers.limits import limits_of
from torch_keel.drivers.vulkan.driver import Driver
from torch_keel.runtime import devices
from torch_keel.runtime.errors import DeviceLostError
from torch_keel.settings import settings


class Compiler:
    """Ends no job until it is let go, which happens when a call waits for the backlog."""

    def __init__(self):
        self.let_go, self.started, self.fails = threading.Event(), threading.Semaphore(0), False

    def pipeline(self, driver, *args):
        self.started.release()
        assert self.let_go.wait(60)
        if self.fails:
            raise DriverError("a failure made by the test")
        return Driver.pipeline(driver, *args)


@pytest.fixture
def slow(monkeypatch):
    @contextmanager
    def made(*heaps):
        compiler = Compiler()
        monkeypatch.setattr(SmallDriver, "pipeline", lambda *args: compiler.pipeline(*args), raising=False)
        with rig(*heaps, target=replace(limits_of(devices.adapters()[0]).target, emulated=False)) as r:
            advance = r.device._backlog.advance
            r.device._backlog.advance = lambda wait: (wait and compiler.let_go.set(), advance(wait))
            try:
                yield r, compiler
            finally:
                compiler.let_go.set()
                r.device.programs.drop_pipelines(None)

    return made


def add_some(target, source, count, amount):
    i = k.global_id()
    with k.when(i < count):
        target[i] = source[i] + amount


def plan_adding(r, count, amount):
    plan = r.device.plan("add_some")
    view = plan.operand(k.int32, (count,), (1,))
    plan.launch(add_some, -(-count // 64), 64, view, view, count, amount)
    return plan


def test_kernels_compile_side_by_side_and_calls_keep_their_order(slow):
    with slow() as (r, compiler):
        r.reads_pushes = False
        first = r.put(np.zeros(64))
        second = r.add_one(first)
        r.put(np.full(64, 10), first)
        third = r.add_one(first)
        r.device.discard(first)
        r.add_one(second, plan=plan_adding(r, 64, 5))
        assert compiler.started.acquire(timeout=60) and compiler.started.acquire(timeout=60)
        assert not compiler.let_go.is_set() and r.device.has_memory(third) and not r.groups
        assert (r.get(second)[0], r.get(third)[0]) == (6, 11)
        assert r.device.memory_stats()["storages"] == 3


def test_waiting_costs_no_memory(slow):
    with slow() as (r, compiler):
        storage = r.put(np.zeros(MiB // 4))
        for _ in range(100):
            storage, old = r.add_one(storage), storage
            r.device.discard(old)
        assert not compiler.let_go.is_set() and r.get(storage)[0] == 100
        assert r.device.memory_stats()["peak_allocated"] < 3 * MiB


@pytest.mark.filterwarnings("ignore:keel.0")
def test_errors_of_the_caller_are_raised_at_the_call(slow):
    with slow(8 * MiB, MiB) as (r, compiler):
        r.reads_pushes = False
        storage = r.add_one(r.put(np.zeros(64)))
        with pytest.raises(ZeroDivisionError):
            r.device.run(plan_adding(r, 64, k.Scalar(k.Late(0, int, lambda x: 1 // x), k.i32)), [storage], [0], [0])
        assert not compiler.let_go.is_set()
        with pytest.raises(torch.OutOfMemoryError):
            r.device.allocate(16 * MiB)
        assert r.get(storage)[0] == 1


def test_a_failure_to_compile_is_raised_by_what_depends_on_it(slow):
    with slow() as (r, compiler):
        compiler.fails = True
        source = r.put(np.ones(64))
        results = [r.add_one(source)]
        results.append(r.add_one(results[0]))
        later = r.put([7])
        for storage in results:
            with pytest.raises(RuntimeError, match=f"could not compile the kernel {add_one.__name__}"):
                r.get(storage)
        compiler.fails = False
        assert r.get(later)[0] == 7 and r.get(r.add_one(source))[0] == 2


@pytest.mark.filterwarnings("ignore:keel.0")
@pytest.mark.parametrize("recover", [False, True])
def test_a_loss_while_calls_wait(slow, monkeypatch, recover):
    monkeypatch.setattr(settings, "recover", recover)
    with slow() as (r, _):
        storages = [r.put(np.zeros(64))]
        for _ in range(600):  # several submissions
            storages.append(r.add_one(storages[-1]))
        r.lose_in = 1
        if recover:
            assert r.get(storages[-1])[0] == 600
        else:
            for storage in (storages[-1], storages[-2], storages[1]):
                with pytest.raises(DeviceLostError):
                    r.get(storage)
        assert r.get(r.add_one(r.put([1])))[0] == 2
