"""Calls that wait behind a kernel that is still compiling."""

import threading
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from fake_driver import ADAPTER, named
from rig import MiB, rig
from torch_keel import lang as k
from torch_keel.drivers.errors import DriverError
from torch_keel.drivers.limits import limits_of
from torch_keel.runtime.errors import DeviceLostError
from torch_keel.settings import settings


class Compiler:
    """Ends no job until it is let go, which happens when a call waits for the backlog."""

    def __init__(self):
        self.let_go, self.started, self.fails = threading.Event(), threading.Semaphore(0), False

    def __call__(self):
        self.started.release()
        assert self.let_go.wait(60)
        if self.fails:
            raise DriverError("a failure made by the test")


@contextmanager
def slow(*heaps):
    with rig(*heaps, target=replace(limits_of(ADAPTER).target, emulated=False)) as r:
        compiler = r.before_compiling = Compiler()
        backlog = r.device.gate._backlog
        work = backlog.work
        backlog.work = lambda wait: work(False) or (wait and (compiler.let_go.set() or work(True)))
        try:
            yield r, compiler
        finally:
            compiler.let_go.set()


def test_kernels_compile_side_by_side_and_calls_keep_their_order():
    with slow() as (r, compiler):
        r.reads_pushes = False
        first = r.put(np.zeros(64))
        second = r.add_one(first)
        r.put(np.full(64, 10), first)
        third = r.add_one(first)
        r.device.discard(first)
        r.add_one(second, routine=r.routine(64, True, 5, named("other")))
        assert compiler.started.acquire(timeout=60) and compiler.started.acquire(timeout=60)
        assert not compiler.let_go.is_set() and not r.groups
        assert (r.get(second)[0], r.get(third)[0]) == (6, 11)
        assert r.device.memory_stats()["storages"] == 3


def test_waiting_costs_no_memory():
    with slow() as (r, compiler):
        storage = r.put(np.zeros(MiB // 4))
        for _ in range(100):
            storage, old = r.add_one(storage), storage
            r.device.discard(old)
        assert not compiler.let_go.is_set() and r.get(storage)[0] == 100
        assert r.device.memory_stats()["peak_allocated"] < 3 * MiB


@pytest.mark.filterwarnings("ignore:keel.\\d")
def test_errors_of_the_caller_are_raised_at_the_call():
    with slow(8 * MiB, MiB) as (r, compiler):
        r.reads_pushes = False
        storage = r.add_one(r.put(np.zeros(64)))
        with pytest.raises(ZeroDivisionError):
            r.add_one(storage, routine=r.routine(64, True, k.Scalar(k.Late(0, int, lambda x: 1 // x), k.i32)), late=[0])
        assert not compiler.let_go.is_set()
        with pytest.raises(torch.OutOfMemoryError):
            r.allocate(16 * MiB)
        assert r.get(storage)[0] == 1


def test_a_failure_to_compile_is_raised_by_what_depends_on_it():
    with slow() as (r, compiler):
        compiler.fails = True
        source = r.put(np.ones(64))
        results = [r.add_one(source)]
        results.append(r.add_one(results[0]))
        later = r.put([7])
        for storage in results:
            with pytest.raises(RuntimeError, match="could not compile the kernel add_some"):
                r.get(storage)
        compiler.fails = False
        assert r.get(later)[0] == 7 and r.get(r.add_one(source))[0] == 2


@pytest.mark.filterwarnings("ignore:keel.\\d")
@pytest.mark.parametrize("recover", [False, True])
def test_a_loss_while_calls_wait(monkeypatch, recover):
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
