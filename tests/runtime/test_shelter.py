"""Other Python that runs in the middle of an op, and exceptions that land there."""

import ctypes
import gc
import io
import itertools
import random
import signal
import sys
import threading
import time
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from programs import python
from rig import rig
from torch_keel.bridge.cache import forget_plans
from torch_keel.runtime import shelter
from torch_keel.runtime.errors import DeviceLostError

needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
VALUES = torch.arange(12.0).view(3, 4)
MOST_TURNS = 250  # a longer case is tried at a seeded sample of its lines


@contextmanager
def at_each_line(action):
    def trace(frame, event, arg):
        name = frame.f_code.co_filename
        if event == "line":
            action()
        return trace if "torch_keel" in name or name.startswith("<keel") else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def cold(x):
    forget_plans()
    return x * 2 + 1


def wait(x):
    result = x * 2 + 1
    torch.keel.synchronize()
    return result


def with_gradient(x):
    leaf = x.detach().requires_grad_()
    (leaf * leaf + leaf).backward(torch.ones_like(x))
    return leaf.grad


def as_graph():
    graph, static = torch.keel.Graph(), VALUES.to("keel")
    with torch.keel.graph(graph):
        result = static.cumsum(0).diff(dim=0, prepend=static[:1] * 0) * 2 + 1
    return lambda _: graph.replay() or result


CASES = {
    "graph": as_graph,
    "hot op": lambda: lambda x: x * 2 + 1,
    "cold op": lambda: cold,
    "copy": lambda: lambda x: (x.t().cpu().t() * 2 + 1).to("keel"),
    "wait": lambda: wait,
    "gradient": lambda: with_gradient,
    "replay": lambda: torch.compile(lambda x: x.cumsum(0).diff(dim=0, prepend=x[:1] * 0) * 2 + 1),
}


@pytest.fixture(params=CASES)
def case(request):
    """Gives a function of x that comes to 2x + 1, warm, and then checks that nothing has leaked."""
    function, x = CASES[request.param](), VALUES.to("keel")
    for _ in range(20):
        assert function(x).cpu().equal(VALUES * 2 + 1)
    gc.collect()
    before = torch.keel.memory_allocated()
    yield lambda: function(x)
    gc.collect()
    assert torch.keel.memory_allocated() == before and x.cpu().equal(VALUES)


def test_an_exception_at_each_line_in_turn(case):
    lines, chance = [], random.Random(0)
    with at_each_line(lambda: lines.append(None)):
        case()
    raised = 0
    for turn in chance.sample(range(len(lines)), min(len(lines), MOST_TURNS)):
        kind, count = chance.choice([KeyboardInterrupt, MemoryError, RecursionError]), itertools.count()

        def fail():
            if next(count) == turn:
                raise kind

        try:
            with at_each_line(fail):
                assert case() is not None
        except kind:
            raised += 1
        assert case().cpu().equal(VALUES * 2 + 1)
    assert raised > 10


def test_an_op_and_a_read_at_each_line(case):
    total, reads, chance = torch.zeros(5, dtype=torch.int64, device="keel"), [], random.Random(0)

    def intrude():
        if len(reads) < MOST_TURNS or chance.random() < 0.05:
            reads.append((total.add_(1) * 3).tolist())

    with at_each_line(intrude):
        result = case()
    assert result.cpu().equal(VALUES * 2 + 1)
    assert len(reads) > 10 and reads == [[3 * n] * 5 for n in range(1, len(reads) + 1)]


def test_an_exception_inside_the_runtime_leaves_right_answers_or_a_lost_device(monkeypatch):
    """No trace function runs in there, but a MemoryError can land anywhere. So this one is let in."""
    monkeypatch.setattr(shelter, "_mute", lambda state: None)
    monkeypatch.setattr(shelter, "_unmute", lambda state: None)
    outcomes = set()
    for turn in itertools.count(0, 7):
        count = itertools.count()

        def fail():
            frame = sys._getframe(2)
            if not frame.f_code.co_filename.endswith(("shelter.py", "gate.py")) and next(count) == turn:
                raise MemoryError

        with rig() as r:
            r.reads_pushes, routine, storages = False, r.routine_with_scratch(64), [r.put(np.zeros(64))]
            r.device.synchronize()
            try:
                with at_each_line(fail):
                    for _ in range(6):
                        storages.append(r.add_one(storages[-1], routine=routine))
                    r.get(storages[-1])
                break
            except MemoryError:
                pass
            for number, storage in enumerate(storages):
                try:
                    assert (r.get(storage) == 3 * number).all()
                    outcomes.add("right")
                except DeviceLostError as error:
                    assert "MemoryError" in str(error)
                    outcomes.add("lost")
            assert r.get(r.add_one(r.put(np.ones(64)), routine=routine))[0] == 4
    assert outcomes == {"right", "lost"}


def test_ops_at_the_limit_of_recursion():
    x, steps = torch.arange(3).to("keel"), [0]

    def descend():
        try:
            x.add_(1)
            steps[0] += 1
            (x * 2).sum().item()
        except RecursionError:
            pass
        descend()

    limit = sys.getrecursionlimit()
    with pytest.raises(RecursionError):
        descend()
    assert (x - steps[0]).tolist() == [0, 1, 2] and sys.getrecursionlimit() == limit


def test_finalizers_that_the_collector_calls_use_the_device():
    total, x, reads = torch.zeros((), device="keel"), torch.zeros(64, device="keel"), []

    class Cycle:
        def __init__(self):
            self.me = self
            weakref.finalize(self, total.add_, 1)

        def __del__(self):
            reads.append(total.item())

    threshold = gc.get_threshold()
    try:
        for turn in range(200):
            Cycle()
            gc.set_threshold(1 + turn % 40)
            x = (x + 1).cpu().to("keel")
        assert gc.get_threshold()[0] == 40
    finally:
        gc.set_threshold(*threshold)
    gc.collect()
    assert x.eq(200).all() and total.item() == len(reads) == 200 and reads == sorted(reads)


@needs_timers
def test_a_handler_of_any_signal_saves_a_checkpoint_and_takes_gradients():
    x, weights, saved = torch.zeros(256, device="keel"), torch.ones(4, device="keel", requires_grad=True), []

    def handler(number, frame):
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad((weights * 3).sum(), weights)
        torch.save(gradient, file := io.BytesIO())
        saved.append(file.getvalue())
        if len(saved) < 60:
            signal.setitimer(signal.ITIMER_PROF, 0.001)

    before, steps = signal.signal(signal.SIGPROF, handler), 0
    try:
        assert signal.getsignal(signal.SIGPROF) is handler
        signal.setitimer(signal.ITIMER_PROF, 0.001)
        while len(saved) < 60:
            x, steps = (x + 2).t() - 1, steps + 1
            assert steps % 20 or x.cpu().eq(steps).all()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        assert signal.signal(signal.SIGPROF, before) is handler
    assert x.eq(steps).all() and all(torch.load(io.BytesIO(each)).eq(3).all() for each in saved)


@needs_timers
def test_a_signal_is_handled_during_a_long_wait():
    with rig() as r:
        storage, seen = r.put([5]), []
        commands = r.connection.stream.batch.commands
        commands.done = lambda: bool(seen)
        commands.wait = lambda seconds: time.sleep(0.001) or bool(seen)
        torch.ones(1, device="keel")  # Keel watches signals from its first op on
        before = signal.signal(signal.SIGALRM, lambda *_: seen.append(True))
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            assert r.get(storage)[0] == 5
        finally:
            signal.signal(signal.SIGALRM, before)


def test_an_exception_that_another_thread_injects_into_a_wait_loses_nothing():
    with rig() as r:
        storage, me = r.put([5]), ctypes.c_ulong(threading.get_ident())
        commands = r.connection.stream.batch.commands
        done, commands.done = commands.done, lambda: False
        commands.wait = lambda seconds: (
            not ctypes.pythonapi.PyThreadState_SetAsyncExc(me, ctypes.py_object(TimeoutError))
        )
        with pytest.raises(TimeoutError):
            r.get(storage)
        commands.done = done
        assert r.get(storage)[0] == 5


def test_ops_in_a_finalizer_at_exit():
    source = """import torch, torch_keel
class Meter:
    def __del__(self):
        print("total", (self.x * 3).sum().item(), self.x.cumsum(0).roll(0).tolist())
meter = Meter()
meter.x = torch.ones(4, device="keel")
"""
    assert "total 12.0 [1.0, 2.0, 3.0, 4.0]" in python("-c", source).stdout
