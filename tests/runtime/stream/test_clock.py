"""Clocks that wrap, and clocks that stop."""

import numpy as np
import pytest

import fake_driver
from rig import rig
from torch_keel.runtime.stream.batch import Timing
from torch_keel.runtime.stream.clock import Clock


@pytest.mark.parametrize("pause", [1.9, 3000.0, 5497.0, 86400.0])
def test_time_goes_on_across_any_number_of_wraps(pause):
    tick, told = 80e-9, []
    clock, timing = Clock(tick, 36), Timing(0, 1, lambda *times: told.append(times))
    for seconds in (0, pause):
        start = 2**36 - 500 + round(seconds / tick)
        clock.read([start % 2**36, (start + 1000) % 2**36], [timing], submitted_at=7 + 1.001 * seconds)
    (first, length), (second, _) = told
    assert second - first == pytest.approx(pause) and length == pytest.approx(1000 * tick)


def test_work_stays_sliced_when_the_clock_stands_still(monkeypatch):
    monkeypatch.setattr(fake_driver.Commands, "stamps", lambda _, count: [12345] * count)
    with rig() as r:
        storage, routine, driver = r.put(np.zeros(2**20)), r.routine(2**20, in_place=True), r.connection.driver
        monkeypatch.setattr("time.perf_counter", lambda: driver.now)
        r.speeds["add_some"], times, submit = 1e-4, [], r.connection.stream.submit
        r.connection.stream.submit = lambda: (submit(), times.append(driver.now))
        with pytest.warns(UserWarning, match="times its work as zero") as caught:
            for _ in range(4):
                r.add_one(storage, routine=routine)
            assert (r.get(storage) == 4).all()
        assert len(caught) == 1 and max(np.diff(times)) < 0.2 and times[-1] > 6
        before = r.dispatches
        r.get(r.add_one(storage, routine=routine))
        assert r.dispatches - before < 40, "the host's clock has shown how large a slice may be"
