import contextlib
import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fake_driver import ADAPTER, named
from programs import python
from rig import MiB, rig
from torch_keel.drivers.limits import limits_of
from torch_keel.runtime.launch.timing import Speed
from torch_keel.runtime.stream import stream
from torch_keel.runtime.stream.pace import Pace
from torch_keel.settings import settings


def test_barriers_stand_only_between_launches_that_depend():
    with rig(slice_seconds=100.0, first_rate=1e-12) as r:
        routine, a, b = r.routine(64, in_place=True), r.put(np.zeros(64)), r.put(np.zeros(64))
        r.device.synchronize()
        before = r.barriers
        for storage in (a, b):
            r.add_one(storage, routine=routine)
        assert r.connection and r.barriers == before
        r.add_one(a, routine=routine)
        assert r.connection and r.barriers == before + 1
        assert r.get(a)[0] == 2


def test_a_hot_plan_takes_a_shortcut_that_keeps_its_barriers_and_minds_spilled_storages():
    with rig(4 * MiB, slice_seconds=100.0, first_rate=1e-12) as r, pytest.warns(UserWarning, match="is full"):
        routine, storage = r.routine(64, in_place=True), r.put(np.zeros(64))
        for _ in range(10):
            r.add_one(storage, routine=routine)
        assert r.connection and routine.shortcut
        for _ in range(8):
            r.put(np.zeros(MiB // 4))
        assert storage.address is None
        assert r.get(r.add_one(storage, routine=routine))[0] == 11


@pytest.mark.parametrize("recover", [False, True])
def test_a_shortcut_takes_memory_borrows_scratch_folds_its_grid_and_is_journalled(monkeypatch, recover):
    monkeypatch.setattr(settings, "recover", recover)
    with rig(slice_seconds=100.0, first_rate=1e-12, max_groups=3) as r:
        routine, storage = r.routine_with_scratch(448), r.put(np.arange(448))
        slow = r.count_slow_runs()
        for turn in range(200):
            if turn == 10:
                r.device.reset_peaks()
            old, storage = storage, r.add_one(storage, routine=routine)
            r.device.discard(old)
        assert r.connection and len(slow) < 10, "the others took the shortcut"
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


@pytest.mark.parametrize("waits", [False, True])
def test_bad_data_is_followed_through_shortcuts(waits):
    source = f"""
import pytest, torch, torch_keel
table, good, bad = (torch.tensor(values).to("keel") for values in ([5.0, 6.0], [1], [2]))
for index in (*[good] * 8, bad, good):
    x = table.index_select(0, index)
    for turn in range(600):
        x = x + 1
        if {waits} and turn % 100 == 0:
            torch.keel.synchronize()
    if index is good:
        assert x.item() == 606
    else:
        pytest.raises(IndexError, x.item)
print("followed")
"""
    assert "followed" in python("-c", source).stdout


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
        a.used = a.written = 0 if r.connection else None
        with pytest.raises(AssertionError, match="no barrier"):
            r.get(r.add_one(a))


@pytest.mark.parametrize("groups", [1, 3, 4, 9, 10, 100])
def test_any_number_of_workgroups_is_folded_exactly(groups):
    with rig(max_groups=3) as r:
        assert (r.get(r.add_one(r.put(np.zeros(64 * groups)), in_place=True)) == 1).all()


def test_an_unmeasured_kernel_starts_with_a_small_slice_and_its_slices_grow():
    with rig() as r:
        storage, routine = r.put(np.zeros(2**21)), r.routine(2**21, in_place=True)
        counts = []
        for _ in range(3):
            before = r.dispatches
            r.add_one(storage, routine=routine)
            r.device.synchronize()
            counts.append(r.dispatches - before)
        assert counts[0] > 2 and counts[-1] < counts[0]
        assert (r.get(storage) == 3).all()


def test_a_launch_that_is_found_quick_half_way_through_still_runs_once():
    with rig(first_rate=1e-5, slice_seconds=0.02) as r:
        storage, routine, stream = r.put(np.zeros(2**14)), r.routine(2**14, in_place=True), r.connection.stream
        launch, recorded = routine.launches[0], stream.recorded
        launch.measured(launch.work, 1.0), launch.measured(launch.work, 1.0)

        def learn(seconds):
            launch.measured(launch.work, 0.0)
            recorded(seconds)

        stream.recorded = learn
        r.get(r.add_one(storage, routine=routine))
        assert r.dispatches > 1 and r.groups == launch.groups


def test_slices_shrink_when_the_gpu_slows_down_and_grow_again():
    pace, speed = Pace(limits := replace(limits_of(ADAPTER), slice_seconds=0.1)), Speed(limits)
    for _ in range(4):
        speed.measured(1e7, 0.1, handicapped=False)
    assert pace.budget / speed.rate(varies=False) == pytest.approx(1e7, rel=0.01)
    speed.measured(1e7, 0.8, handicapped=False)
    assert pace.budget / speed.rate(varies=False) == pytest.approx(1.25e6, rel=0.01)
    pace.measured(0.1, 0.5)  # many small launches, none of them timed
    assert pace.budget == pytest.approx(0.02)
    for _ in range(20):
        pace.measured(0.02, 0.02)
    assert pace.budget == 0.1


def test_no_submission_outlasts_its_budget_by_much_as_the_gpu_slows_down():
    with rig() as r:
        storage, routine, driver = r.put(np.zeros(2**20)), r.routine(2**20, in_place=True), r.connection.driver
        times, submit = [], r.connection.stream.submit
        r.connection.stream.submit = lambda: (submit(), times.append(driver.now))
        for turn in range(12):
            r.speeds["add_some"] = 2e-5 * 1.5**turn  # the last launch takes half a minute
            r.add_one(storage, routine=routine)
        assert (r.get(storage) == 12).all() and max(np.diff(times)) < 0.2 and times[-1] > 60


def test_a_slow_run_on_spilled_operands_can_only_show_a_kernel_to_be_quicker():
    speed = Speed(limits_of(ADAPTER))
    before = speed.rate(varies=False)
    speed.measured(0.1 / before, 10.0, handicapped=True)
    assert speed.rate(varies=False) == before
    speed.measured(0.1 / before, 0.01, handicapped=True)
    assert speed.rate(varies=False) < before / 5


def test_launches_that_are_quicker_than_their_estimates_come_to_share_submissions(monkeypatch):
    monkeypatch.setattr(stream, "time", SimpleNamespace(perf_counter=lambda: 0.0))
    with rig(worth_submitting=1e-4) as r:
        mine, storage = r.connection.stream, r.put([0])
        r.device.synchronize()
        mine.wait_always()
        for _ in range(200):
            mine.fill(storage, storage.blocks[0], 0)
            mine.recorded(2e-3)
        assert mine.submitted < 30


def test_submissions_shrink_towards_the_point_at_which_the_host_last_waited():
    pace, left = Pace(replace(limits_of(ADAPTER), worth_submitting=1e-4)), []
    for _ in range(2):
        gathered = 0.0
        for _ in range(1000):
            if (gathered := gathered + 4e-6) >= pace.enough:
                pace.submitted(gathered, 0.0, is_alone=False)
                pace.ended(gathered, was_last=True)
                gathered = 0.0
        left.append(gathered)
        pace.submitted(gathered, 0.0, is_alone=False)
        pace.ended(gathered, was_last=True)
        pace.waited()
    assert left[0] > 5e-4 and left[1] < 1e-4


def test_easy_data_never_earns_a_kernel_a_large_slice():
    speed = Speed(limits := limits_of(ADAPTER))
    for _ in range(10):
        speed.measured(1e10, 1e-3, handicapped=False)
    assert speed.rate(varies=True) >= limits.ordinary_rate > speed.rate(varies=False)


def test_a_long_run_makes_no_new_objects_and_bounds_its_work_in_flight():
    with rig() as r:
        r.reads_pushes = False
        storage, routine, stream = r.put(np.zeros(64)), r.routine(64), r.connection.stream
        objects = r.objects
        for _ in range(20_000):
            storage, old = r.add_one(storage, routine=routine), storage
            r.device.discard(old)
        assert r.objects == objects and len(stream.in_flight) <= 3
        assert r.get(storage)[0] == 20_000


def test_counters_pass_the_ends_of_machine_integers():
    with rig() as r:
        r.device.synchronize()
        stream = r.connection.stream
        stream.barriers.epoch = stream.submitted = stream.ended = 2**64 - 3
        stream.staging.head = stream.staging.tail = 2**64 - 256
        storage = r.put(np.zeros(5000))
        for count in range(1, 8):
            assert r.get(r.add_one(storage, in_place=True))[-1] == count


def test_timestamps_that_wrap_still_give_a_duration():
    with rig() as r:
        stream = r.connection.stream
        storage, routine = r.put(np.zeros(64)), r.routine(64)
        r.device.start_profile()
        top, driver = 2**stream._driver.stamp_bits, stream._driver
        stream.batch.commands.stamps = lambda count: [
            n % top for n in itertools.islice(itertools.count(top - 150, 100), count)
        ]
        r.add_one(storage, routine=routine)
        (span,) = r.device.stop_profile()
        assert span.seconds == pytest.approx(100 * driver.tick_seconds)


def test_old_pipelines_are_dropped_and_rebuilt():
    with rig(most_programs=1) as r:
        storage, routines = r.put(np.zeros(64)), [r.routine(64, in_place=True)]
        routines.append(r.routine(64, in_place=True, kernel=named("other")))
        for routine in routines * 2:
            r.add_one(storage, routine=routine)
            assert len(r.connection.driver._pipelines) == 1
        assert r.get(storage)[0] == 4


def test_limits_follow_the_adapter():
    limits = limits_of(replace(ADAPTER, max_allocation=16 * MiB, max_groups=64))
    assert limits.largest_block == 16 * MiB > 1 << limits.target.page_bits and limits.max_groups == 64
