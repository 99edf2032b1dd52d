from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rig import MiB, add_one, rig
from torch_keel import lang as k
from torch_keel.drivers.vulkan.commands import Secondary
from torch_keel.runtime import devices
from torch_keel.runtime.launcher import Launcher
from torch_keel.runtime.replay import Replayer
from torch_keel.settings import settings

pytestmark = pytest.mark.filterwarnings("ignore:keel.0")


@pytest.fixture(autouse=True)
def seconds(monkeypatch):
    """What each launch is taken to last, so that the machine's load decides nothing."""
    supposed = [1e-6]
    monkeypatch.setattr(Replayer, "_seconds", lambda self, step: supposed[0])
    return supposed


def warm(run):
    run()
    run()
    torch.keel.synchronize()


@pytest.fixture
def forbid_launches(monkeypatch):
    def refuse(*args):
        raise AssertionError("a launch was recorded again")

    def forbid():
        if devices.get(0).limits.largest_block > MiB and devices.get(0).limits.slice_seconds > 0.01:
            monkeypatch.setattr(Launcher, "launch", refuse)

    return forbid


def test_inputs_move_results_are_kept_and_random_numbers_advance(forbid_launches):
    def function(x, scale):
        return F.dropout(x * scale, 0.5).cumsum(0) + torch.rand_like(x)

    compiled, inputs = torch.compile(function), [torch.randn(32).to("keel") for _ in range(40)]
    warm(lambda: compiled(inputs[0], torch.tensor(1.0)))
    torch.manual_seed(1)
    want = [function(x, torch.tensor(float(i))).cpu() for i, x in enumerate(inputs)]
    forbid_launches()
    torch.manual_seed(1)
    got = [compiled(x, torch.tensor(float(i))) for i, x in enumerate(inputs)]
    torch.testing.assert_close([each.cpu() for each in got], want)


def test_a_bad_index_in_a_replay_raises_with_its_op_and_spoils_only_what_depends_on_it(forbid_launches):
    compiled = torch.compile(lambda ids, table: (F.embedding(ids, table).cumsum(0) + 1, table * 2))
    table, good, bad = (x.to("keel") for x in (torch.ones(4, 2), torch.tensor([0, 3]), torch.tensor([0, 4])))
    warm(lambda: compiled(good, table))
    forbid_launches()
    (spoiled, unrelated), (fine, _) = compiled(bad, table), compiled(good, table)
    with pytest.raises(IndexError, match="embedding"):
        spoiled.cpu()
    assert fine.cpu().sum() == 10 and unrelated.cpu().sum() == 16


def test_threads_share_a_compiled_function():
    compiled = torch.compile(lambda x: (x * 2).cumsum(0) + 1)
    compiled(torch.ones(8).to("keel"))

    def work(n):
        return [compiled(torch.full((8,), float(n)).to("keel")).cpu()[-1].item() for _ in range(20)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [[16 * n + 1] * 20 for n in range(3)]


def counting_plan(r, count, steps):
    """Adds one, `steps` times over, to each half of a storage. The halves do not depend on each other."""
    r.reads_pushes = False
    plan = r.device.plan("count")
    plan.indirect = True
    whole = plan.operand(k.int32, (2, count // 2), (count // 2, 1))
    for half in [whole.select(0, 0)] * steps + [whole.select(0, 1)] * steps:
        plan.launch(add_one, -(-half.numel // 64), 64, half, half, half.numel)
    return plan


def run_until_recorded(r, plan, storage):
    for runs in range(1, 20):
        r.add_one(storage, plan=plan)
        r.device.synchronize()
        if plan.recording and plan.recording.pieces:
            return runs
    raise AssertionError("the plan was never recorded")


def test_a_recording_has_barriers_just_where_byte_ranges_meet(monkeypatch):
    calls, begin = [], Secondary.begin

    def watched(self):
        for name in ("dispatch", "kernel_barrier"):
            real = getattr(self, name)
            setattr(self, name, lambda *args, name=name, real=real: (calls.append(name), real(*args)))
        begin(self)

    monkeypatch.setattr(Secondary, "begin", watched)
    with rig() as r:
        run_until_recorded(r, counting_plan(r, 128, 2), r.put(np.zeros(128)))
    assert calls == ["dispatch", "dispatch", "kernel_barrier", "dispatch", "dispatch"]


def test_a_long_recording_is_several_submissions_and_its_grids_are_folded():
    with rig(max_groups=3) as r:
        plan, storage = counting_plan(r, 1280, 300), r.put(np.zeros(1280))
        runs = run_until_recorded(r, plan, storage)
        before = r.device.memory_stats()["submissions"]
        assert (r.get(r.add_one(storage, plan=plan)) == 300 * (runs + 1)).all()
        assert r.device.memory_stats()["submissions"] > before + 2


def test_long_launches_are_left_to_the_launcher_until_they_prove_short(seconds):
    with rig() as r:
        plan, storage, seconds[0] = counting_plan(r, 128, 2), r.put(np.zeros(128)), 1.0
        runs = run_until_recorded(r, plan, storage)
        assert plan.recording.pieces == plan.steps
        seconds[0] = 1e-6
        r.add_one(storage, plan=plan)
        runs += 1 + run_until_recorded(r, plan, storage)
        assert len(plan.recording.pieces) == 1 and (r.get(storage) == 2 * runs).all()


def test_a_recording_survives_spilling_and_a_loss(monkeypatch):
    monkeypatch.setattr(settings, "recover", True)
    with rig(8 * MiB) as r:
        plan, storage = counting_plan(r, 256, 1), r.put(np.zeros(256))
        runs = run_until_recorded(r, plan, storage)
        r.lose_in = 1
        r.add_one(storage, plan=plan)
        assert (r.get(r.add_one(storage, plan=plan)) == runs + 2).all()
        runs += 2 + run_until_recorded(r, plan, storage)
        r.device._link.memory._evacuate(storage.blocks[0].slab, spill=True)
        assert storage.address is None
        assert (r.get(r.add_one(storage, plan=plan)) == runs + 1).all()


def test_command_buffers_are_reused_when_their_plans_die():
    with rig() as r:
        storage = r.put(np.zeros(128))
        for _ in range(10):
            run_until_recorded(r, counting_plan(r, 128, 1), storage)
        assert sum(isinstance(each, Secondary) for each in r.device._link.driver._commands) <= 2
