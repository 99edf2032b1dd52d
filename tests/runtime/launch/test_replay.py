import random

import numpy as np
import pytest

from fake_driver import Commands, add_some
from rig import MiB, rig
from torch_keel import lang as k
from torch_keel.runtime.launch.replay import Replayer
from torch_keel.settings import settings

pytestmark = pytest.mark.filterwarnings("ignore:keel.\\d")


@pytest.fixture(autouse=True)
def seconds(monkeypatch):
    """What each launch is taken to last."""
    supposed = [1e-6]
    monkeypatch.setattr(Replayer, "_seconds", lambda self, launch: supposed[0])
    return supposed


def counting(r, count, steps, is_compiled=True):
    """Adds one, `steps` times over, to each half of a storage. The halves do not depend on each other."""
    r.reads_pushes = False
    plan = r.device.plan("count")
    plan.indirect = plan.is_packed = is_compiled
    whole = plan.operand(k.int32, (2, count // 2), (count // 2, 1))
    for half in [whole.select(0, 0)] * steps + [whole.select(0, 1)] * steps:
        plan.launch(add_some, -(-half.numel // 64), 64, half, half, half.numel, 1)
    return r.device.routine(plan)


def run_until_recorded(r, routine, storage):
    for runs in range(1, 20):
        r.add_one(storage, routine=routine)
        r.device.synchronize()
        if routine.recording and routine.recording.pieces:
            return runs
    raise AssertionError("the routine was never recorded")


def test_a_recording_has_barriers_just_where_byte_ranges_meet():
    with rig() as r:
        run_until_recorded(r, routine := counting(r, 128, 2), r.put(np.zeros(128)))
        calls = [name for name, _ in routine.recording.pieces[0].commands._commands if name not in ("bind", "push")]
    assert calls == ["dispatch", "dispatch", "kernel_barrier", "dispatch", "dispatch"]


def test_a_long_recording_is_several_submissions_and_its_grids_are_folded():
    with rig(max_groups=3) as r:
        routine, storage = counting(r, 1280, 300), r.put(np.zeros(1280))
        runs = run_until_recorded(r, routine, storage)
        before = r.device.memory_stats()["submissions"]
        assert (r.get(r.add_one(storage, routine=routine)) == 300 * (runs + 1)).all()
        assert r.device.memory_stats()["submissions"] > before + 2


def test_long_launches_are_left_to_the_launcher_until_they_prove_short(seconds):
    with rig() as r:
        routine, storage, seconds[0] = counting(r, 128, 2), r.put(np.zeros(128)), 1.0
        runs = run_until_recorded(r, routine, storage)
        assert routine.recording.pieces == routine.launches
        seconds[0] = 1e-6
        r.add_one(storage, routine=routine)
        runs += 1 + run_until_recorded(r, routine, storage)
        assert len(routine.recording.pieces) == 1 and (r.get(storage) == 2 * runs).all()


def test_a_recording_survives_spilling_and_a_loss(monkeypatch):
    monkeypatch.setattr(settings, "recover", True)
    with rig(8 * MiB) as r:
        routine, storage = counting(r, 256, 1), r.put(np.zeros(256))
        runs = run_until_recorded(r, routine, storage)
        r.lose_in = 1
        r.add_one(storage, routine=routine)
        assert (r.get(r.add_one(storage, routine=routine)) == runs + 2).all()
        runs += 2 + run_until_recorded(r, routine, storage)
        r.connection.allocator._evacuate(storage.blocks[0].slab, spill=True)
        assert storage.address is None
        assert (r.get(r.add_one(storage, routine=routine)) == runs + 1).all()


def test_command_buffers_are_reused_when_their_plans_die():
    with rig() as r:
        storage, made = r.put(np.zeros(128)), []
        driver = r.connection.driver
        driver.reusable = lambda: made.append(Commands(driver)) or made[-1]
        for _ in range(10):
            run_until_recorded(r, counting(r, 128, 1), storage)
        assert len(made) <= 2


def random_routine(r, seed, indirect):
    """Launches among three operands, a result and some scratch. Each has its number as its amount."""
    chance, plan = random.Random(seed), r.device.plan("random")
    plan.indirect = indirect
    views = [plan.operand(k.int32, (64,), (1,)) for _ in range(3)]
    for number in range(1, chance.randint(2, 12)):
        source = chance.choice(views)
        # An eager plan allows for operands that are one storage, and a compiled one need not. So none is written.
        if len(views) == 3 or chance.random() < 0.5:
            views.append(target := plan.empty((64,), k.int32))
        else:
            target = chance.choice(views[3:])
        plan.launch(add_some, 1, 64, target, source, 64, number)
    plan.keep(views[-1])
    return r.device.routine(plan)


@pytest.mark.parametrize("seed", range(25))
def test_launcher_shortcut_and_replay_record_the_same_barriers_and_give_the_same_bits(seed):
    with rig(slice_seconds=100.0, first_rate=1e-12) as r:
        r.reads_pushes = False
        operands, trace = [r.put(np.arange(64) * 100**i) for i in range(3)], r.connection.driver.trace

        def outcome(routine):
            r.device.synchronize()
            trace.clear()
            r.device.run(run := routine.run(0, operands, [0, 0, 0]))
            bits = r.get(run.storages[-1]).tolist()
            launches = [at for at, each in enumerate(trace) if each != "barrier"]
            return trace[launches[0] : launches[-1] + 1], bits

        eager, compiled = random_routine(r, seed, False), random_routine(r, seed, True)
        slow = r.count_slow_runs()
        by_launcher, *_, by_shortcut = [outcome(eager) for _ in range(5)]
        *_, by_replay = [outcome(compiled) for _ in range(3)]
        assert slow.count(eager) == 3 and len(compiled.recording.pieces) == 1
        assert by_launcher == by_shortcut == by_replay


def test_an_eager_plan_of_very_many_launches_is_replayed():
    with rig() as r:
        routine, storage = counting(r, 128, 70, is_compiled=False), r.put(np.zeros(128))
        runs = run_until_recorded(r, routine, storage)
        assert (r.get(r.add_one(storage, routine=routine)) == 70 * (runs + 1)).all()
        assert not counting(r, 128, 10, is_compiled=False).indirect
