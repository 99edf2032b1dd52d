"""The tuner, against the fake driver's clock."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fake_driver import ADAPTER, GROUP, named
from rig import MiB, rig
from torch_keel import lang as k
from torch_keel.drivers.limits import limits_of
from torch_keel.runtime.tuning import tuner
from torch_keel.settings import settings

KERNELS = {name: named(name) for name in ("first", "second", "third")}


@pytest.fixture(autouse=True)
def tuning(monkeypatch, tmp_path):
    monkeypatch.setattr(settings, "autotune", True)
    monkeypatch.setattr(settings, "cache_dir", tmp_path)


@contextmanager
def gpu(*heaps, **speeds):
    with rig(*heaps, target=replace(limits_of(ADAPTER).target, emulated=False), first_rate=2e-7) as r:
        r.speeds = speeds
        yield r


def planned(r, count, is_final=False):
    def build(plan, name):
        plan.launch(KERNELS[name], -(-count // GROUP), GROUP, view, view, count, 1)

    plan = r.device.plan("tuned")
    plan.is_final, view = is_final, plan.operand(k.int32, (count,), (1,))
    plan.choose("adding", [count], list(KERNELS), build)
    return plan


def choice(r, count, is_final=True):
    return planned(r, count, is_final).steps[0].program.name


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


class Program:
    """Takes steps of a second each, by a clock that otherwise moves only with the fake GPU's."""

    def __init__(self, r, monkeypatch, may_change=True):
        self._r, self._driver, self.steps, self.changes = r, r.connection.driver, 0, []
        monkeypatch.setattr(tuner, "time", SimpleNamespace(monotonic=lambda: 1e9 + self.steps + self._driver.now))
        r.supervisor.pipelines.start = lambda *_: None  # other threads would keep the real clock
        self._storage, plan = r.put(np.zeros(4096)), planned(r, 4096)
        self._routine = r.device.routine(plan)
        r.device.tuner.watch(plan, self._routine, lambda: may_change, lambda: self.changes.append(self.steps))

    def step(self):
        """Gives the GPU's seconds."""
        self.steps, before = self.steps + 1, self._driver.now
        assert self._r.get(self._r.add_one(self._storage, routine=self._routine))[0] == self.steps
        return self._driver.now - before


def test_an_op_starts_untuned_and_is_tuned_a_little_at_a_time_as_it_is_used(monkeypatch):
    with gpu(first=1e-4, second=0.5e-4, third=2e-4) as r:
        program = Program(r, monkeypatch)
        assert choice(r, 4096, is_final=False) == "first" and not r.groups
        seconds = [program.step() for _ in range(20)]
        assert choice(r, 4096, is_final=False) == "second" and len(program.changes) == 1
        assert max(seconds) < 0.07 and program.changes[0] > 3 and seconds[0] == pytest.approx(seconds[-1])


def test_a_program_that_has_just_waited_for_kernels_is_tuned_at_its_second_step(monkeypatch):
    with gpu(first=1e-4, second=0.5e-4, third=2e-4) as r:
        program, r.supervisor.pipelines.seconds = Program(r, monkeypatch), 3.0
        for _ in range(3):
            program.step()
        assert program.changes == [2]


def test_nothing_changes_while_results_must_repeat(monkeypatch):
    with gpu(first=1e-4, second=0.5e-4) as r:
        program, r.supervisor.pipelines.seconds = Program(r, monkeypatch, may_change=False), 3.0
        seconds = [program.step() for _ in range(20)]
        assert choice(r, 4096, is_final=False) == "first" and max(seconds) == pytest.approx(min(seconds))
