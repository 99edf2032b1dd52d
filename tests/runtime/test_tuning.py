"""The tuner, against the fake driver's clock."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from fake_driver import ADAPTER, GROUP, named
from rig import MiB, rig
from torch_keel import lang as k
from torch_keel.drivers.limits import limits_of
from torch_keel.settings import settings

KERNELS = {name: named(name) for name in ("first", "second", "third")}


@pytest.fixture(autouse=True)
def tuning(monkeypatch, tmp_path):
    monkeypatch.setattr(settings, "autotune", True)
    monkeypatch.setattr(settings, "cache_dir", tmp_path)


@contextmanager
def gpu(*heaps, **speeds):
    with rig(*heaps, target=replace(limits_of(ADAPTER).target, emulated=False), first_rate=1e-9) as r:
        r.speeds = speeds
        yield r


def choice(r, count):
    def build(plan, name):
        plan.launch(KERNELS[name], -(-count // GROUP), GROUP, view, view, count, 1)

    plan = r.device.plan("tuned")
    view = plan.operand(k.int32, (count,), (1,))
    plan.choose("adding", [count], list(KERNELS), build)
    return plan.steps[0].program.name


def test_the_quickest_wins_and_the_programs_data_is_untouched():
    with gpu(second=3e-7, third=5e-7) as r:
        mine = r.put(np.arange(4096))
        before = r.device.memory_stats()
        assert choice(r, 4096) == "second"
        after = r.device.memory_stats()
        assert [after[name] for name in ("allocated", "peak_allocated")] == [before["allocated"]] * 2
        assert (r.get(mine) == np.arange(4096)).all()


def test_a_later_variant_must_be_clearly_better():
    with gpu(second=0.99e-6) as r:
        assert choice(r, 4096) == "first"


def test_a_choice_holds_for_nearby_sizes_and_in_the_next_process():
    with gpu(third=1e-7) as r:
        assert choice(r, 4096) == "third"
        r.speeds["second"] = 1e-8
        assert (choice(r, 4000), choice(r, 40_000)) == ("third", "second")
        r.device.finish()
    with gpu() as r:
        assert choice(r, 4096) == "third" and not r.groups


def test_the_rules_choose_when_tuning_is_off_or_memory_is_short(monkeypatch):
    with gpu(4 * MiB, second=1e-7) as r:
        assert choice(r, MiB) == "first"
        monkeypatch.setattr(settings, "autotune", False)
        assert choice(r, 4096) == "first" and not r.groups
