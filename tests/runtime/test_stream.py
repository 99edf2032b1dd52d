import contextlib
import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rig import MiB, rig
from torch_keel.drivers.limits import limits_of
from torch_keel.runtime import devices, stream
from torch_keel.runtime.pace import Pace
from torch_keel.settings import settings


def test_barriers_stand_only_between_launches_that_depend():
    with rig(slice_seconds=100.0, first_rate=1e-12) as r:
        plan, a, b = r.plan(64, in_place=True), r.put(np.zeros(64)), r.put(np.zeros(64))
        r.device.synchronize()
        before = r.barriers
        for storage in (a, b):
            r.add_one(storage, plan=plan)
        assert r.barriers == before
        r.add_one(a, plan=plan)
        assert r.barriers == before + 1
        assert r.get(a)[0] == 2


def test_a_hot_plan_takes_a_shortcut_that_keeps_its_barriers_and_minds_spilled_storages():
    with rig(4 * MiB, slice_seconds=100.0, first_rate=1e-12) as r, pytest.warns(UserWarning, match="is full"):
        plan, storage = r.plan(64, in_place=True), r.put(np.zeros(64))
        for _ in range(10):
            r.add_one(storage, plan=plan)
        assert plan.shortcut
        for _ in range(8):
            r.put(np.zeros(MiB // 4))
        assert storage.address is None
        assert r.get(r.add_one(storage, plan=plan))[0] == 11


@pytest.mark.parametrize("recover", [False, True])
def test_a_shortcut_takes_memory_borrows_scratch_folds_its_grid_and_is_journalled(monkeypatch, recover):
    monkeypatch.setattr(settings, "recover", recover)
    with rig(slice_seconds=100.0, first_rate=1e-12, max_groups=3) as r:
        plan, storage = r.plan_with_scratch(448), r.put(np.arange(448))
        for turn in range(200):
            if turn == 10:
                r.device.reset_peaks()
            old, storage = storage, r.add_one(storage, plan=plan)
            r.device.discard(old)
        assert plan.runs < 10, "the others took the shortcut"
        stats = r.device.memory_stats()
        assert stats["storages"] == 2 and stats["peak_allocated"] - stats["allocated"] == 3 * storage.nbytes
        r.lose_in = int(recover)
        with pytest.warns(UserWarning, match="lost") if recover else contextlib.nullcontext():
            assert (r.get(storage) == np.arange(448) + 600).all()


def test_a_hot_launch_still_reports_its_faults():
    table, good, bad = (torch.tensor(values).to("keel") for values in ([5.0, 6.0], [1], [2]))
    results = [table.index_select(0, bad if turn == 280 else good) for turn in range(300)]
    assert results[279].item() == results[281].item() == 6
    with pytest.raises(IndexError):
        results[280].item()


def test_one_number_is_read_with_no_submission_of_its_own():
    with rig() as r:
        storage = r.put([7])
        r.device.synchronize()
        before = r.device.memory_stats()["launches"]
        assert r.get(r.add_one(storage, in_place=True))[0] == 8
        mapped = bool(storage.blocks[0].slab.allocation.mapped)
        assert r.device.memory_stats()["launches"] - before == 2 - mapped


def test_the_rig_sees_a_missing_barrier():
    with rig(slice_seconds=100.0, first_rate=1e-12) as r:
        a = r.add_one(r.put(np.zeros(64)))
        a.used = a.written = 0
        with pytest.raises(AssertionError, match="no barrier"):
            r.add_one(a)


@pytest.mark.parametrize("groups", [1, 3, 4, 9, 10, 100])
def test_any_number_of_workgroups_is_folded_exactly(groups):
    with rig(max_groups=3) as r:
        assert (r.get(r.add_one(r.put(np.zeros(64 * groups)), in_place=True)) == 1).all()


def test_an_unmeasured_kernel_starts_with_a_small_slice_and_its_slices_grow():
    with rig() as r:
        storage, plan = r.put(np.zeros(2**21)), r.plan(2**21, in_place=True)
        counts = []
        for _ in range(3):
            before = r.dispatches
            r.add_one(storage, plan=plan)
            r.device.synchronize()
            counts.append(r.dispatches - before)
        assert counts[0] > 2 and counts[-1] < counts[0]
        assert (r.get(storage) == 3).all()


def test_a_launch_that_is_found_quick_half_way_through_still_runs_once():
    with rig(first_rate=1e-5, slice_seconds=0.02) as r:
        storage, plan, stream = r.put(np.zeros(2**14)), r.plan(2**14, in_place=True), r.device._link.stream
        step, recorded = plan.steps[0], stream.recorded
        step.samples, step.estimate = 2, 1.0

        def learn(seconds):
            step.estimate = 0.0
            recorded(seconds)

        stream.recorded = learn
        r.add_one(storage, plan=plan)
        assert r.dispatches > 1 and r.groups == step.groups


def test_slices_shrink_when_the_gpu_slows_down_and_grow_again():
    with rig() as r:
        step = r.plan(2**20).steps[0]
        pace, program = Pace(r.device.limits), step.program
        for _ in range(4):
            pace.measured(step, program, 10_000, 0.1, handicapped=False)
        assert pace.slice(step, program, 1) == pytest.approx(10_000, rel=0.01)
        pace.measured(step, program, 10_000, 0.8, handicapped=False)
        assert pace.slice(step, program, 1) == pytest.approx(1250, rel=0.01)
        pace.submitted(0.1, 0.5)  # many small launches, none of them timed
        assert pace.budget == pytest.approx(0.02)
        for _ in range(20):
            pace.submitted(0.02, 0.02)
        assert pace.budget == 0.1


def test_a_slow_run_on_spilled_operands_can_only_show_a_kernel_to_be_quicker():
    with rig() as r:
        step, pace = r.plan(2**20).steps[0], Pace(r.device.limits)
        before = pace.slice(step, step.program, 1)
        pace.measured(step, step.program, before, 10.0, handicapped=True)
        assert pace.slice(step, step.program, 1) == before
        pace.measured(step, step.program, before, 0.01, handicapped=True)
        assert pace.slice(step, step.program, 1) > 5 * before


def test_launches_that_are_quicker_than_their_estimates_come_to_share_submissions(monkeypatch):
    monkeypatch.setattr(stream, "time", SimpleNamespace(perf_counter=lambda: 0.0))
    with rig(worth_submitting=1e-4) as r:
        mine, storage = r.device._link.stream, r.put([0])
        mine.wait_always = True
        for _ in range(200):
            mine.fill(storage, storage.blocks[0], 0)
            mine.recorded(2e-3)
        assert mine.submitted < 30


def test_easy_data_never_earns_a_kernel_a_large_slice():
    with rig() as r:
        step, limits = r.plan(2**20, varies=True).steps[0], r.device.limits
        pace = Pace(limits)
        for _ in range(10):
            pace.measured(step, step.program, 10**7, 1e-3, handicapped=False)
        assert pace.slice(step, step.program, 1) * step.cost * limits.ordinary_rate <= limits.slice_seconds


def test_a_long_run_makes_no_new_objects_and_bounds_its_work_in_flight():
    with rig() as r:
        r.reads_pushes = False
        storage, plan, stream = r.put(np.zeros(64)), r.plan(64), r.device._link.stream
        objects = r.objects
        for _ in range(20_000):
            storage, old = r.add_one(storage, plan=plan), storage
            r.device.discard(old)
        assert r.objects == objects and len(stream.in_flight) <= 3
        assert r.get(storage)[0] == 20_000


def test_counters_pass_the_ends_of_machine_integers():
    with rig() as r:
        r.device.synchronize()
        stream = r.device._link.stream
        stream.epoch = stream.submitted = stream.ended = 2**64 - 3
        stream.staging.head = stream.staging.tail = 2**64 - 256
        storage = r.put(np.zeros(5000))
        for count in range(1, 8):
            assert r.get(r.add_one(storage, in_place=True))[-1] == count


def test_timestamps_that_wrap_still_give_a_duration():
    with rig() as r:
        stream = r.device._link.stream
        if not stream.has_clock:
            pytest.skip("this device has no timestamps")
        storage, plan = r.put(np.zeros(64)), r.plan(64)
        r.device.start_profile()
        top, driver = 2**stream._driver.stamp_bits, stream._driver
        stream.batch.commands.stamps = lambda count: [
            n % top for n in itertools.islice(itertools.count(top - 150, 100), count)
        ]
        r.add_one(storage, plan=plan)
        (span,) = r.device.stop_profile()
        assert span.seconds == pytest.approx(100 * driver.tick_seconds)


def test_old_pipelines_are_dropped_and_rebuilt():
    with rig(most_programs=1) as r:
        storage, plans = r.put(np.zeros(64)), [r.plan(64, in_place=True)]
        r.device.limits = replace(r.device.limits, always_wide=True)
        plans.append(r.plan(64, in_place=True))
        for plan in plans * 2:
            r.add_one(storage, plan=plan)
            assert len(r.device._link.driver._pipelines) == 1
        assert r.get(storage)[0] == 4


def test_limits_follow_the_adapter():
    limits = limits_of(replace(devices.adapters()[0], max_allocation=16 * MiB, max_groups=64))
    assert limits.largest_block == 16 * MiB > 1 << limits.target.page_bits and limits.max_groups == 64
