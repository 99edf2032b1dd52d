import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from fake_driver import ADAPTER
from rig import rig
from torch_keel.drivers.vulkan import api
from torch_keel.drivers.vulkan.backend import VULKAN
from torch_keel.runtime import devices
from torch_keel.runtime.errors import DeviceLostError
from torch_keel.runtime.recovery import journal, losses
from torch_keel.settings import settings

pytestmark = pytest.mark.filterwarnings("ignore:keel.\\d")


@pytest.fixture
def recovering(monkeypatch):
    monkeypatch.setattr(settings, "recover", True)


def test_a_loss_names_the_op_spoils_old_data_and_leaves_the_device_usable():
    with rig() as r:
        old = r.put(np.ones(100))
        r.device.synchronize()
        r.lose_in = 1
        with pytest.raises(DeviceLostError, match="add_one.*KEEL_RECOVER=1"):
            r.get(r.add_one(old))
        for use in (r.get, r.add_one, lambda storage: r.put([1], storage)):
            with pytest.raises(DeviceLostError):
                use(old)
        assert r.get(r.add_one(r.put(np.ones(100))))[0] == 2
        assert r.get(r.put(np.full(100, 5), old))[0] == 5  # as loading a checkpoint does


def test_recovery_repeats_the_work_and_keeps_its_journal_short(recovering, monkeypatch):
    monkeypatch.setattr(journal, "MOST_EVENTS", 40)
    with rig() as r, pytest.warns(UserWarning, match="restoring"):
        storage = r.put(np.zeros(1000))
        for step in range(1, 101):
            r.lose_in = 1 if step % 30 == 0 else r.lose_in
            storage, old = r.add_one(storage), storage
            r.device.discard(old)
            assert len(r.supervisor.journal.events) <= 42
            if step % 7 == 0:
                assert r.get(storage)[0] == step
        assert r.get(storage)[-1] == 100


def test_a_program_that_reads_nothing_survives_many_losses(recovering):
    with rig() as r:
        storage = r.put(np.zeros(10))
        for step in range(40):
            r.lose_in = 1 if step % 5 == 4 else r.lose_in
            r.add_one(storage, in_place=True)
            r.device.synchronize()
        assert r.get(storage)[0] == 40


def test_losses_without_progress_end_in_an_error(recovering):
    with rig() as r:
        storage = r.put(np.zeros(10))
        r.always_lose = True
        with pytest.raises(DeviceLostError, match="3 times in a row"):
            r.get(r.add_one(storage))
        r.always_lose = False
        assert r.get(r.put([4]))[0] == 4


def test_real_hardware_is_not_reset_a_fourth_time_in_a_minute(monkeypatch):
    slept = []
    monkeypatch.setattr(losses.time, "sleep", slept.append)
    policy = losses.Losses("keel:0", replace(ADAPTER, kind="discrete"))
    for _ in range(3):
        assert not any(slept)
        policy.record(RuntimeError(), ["mm"], 0, recovering=True)
        policy.reopen(lambda: None)
    assert 55 < slept[-1] <= 60


_FALLIBLE = ("Create", "Allocate", "Bind", "Map", "Begin", "End", "Reset", "Queue", "Wait", "Enumerate", "GetQuery")


@pytest.mark.parametrize(("code", "recover"), [(-1, False), (-4, True)])
def test_a_failure_at_every_driver_call_in_turn(monkeypatch, code, recover):
    """Each ends in the right answer or an exception; then the device works, and no data is ever wrong."""
    monkeypatch.setattr(settings, "recover", recover)
    monkeypatch.setattr(losses, "_PAUSES", (0.0,))
    real, left = api.call, [0]
    backend = VULKAN._replace(survey=devices.survey)
    devices.adapters()  # the list is kept, so it must not be made with a failure

    def failing(name, *args):
        left[0] -= name[2:].startswith(_FALLIBLE)
        if left[0] == 0:
            left[0] = -1
            api.check(name, code)
        return real(name, *args)

    monkeypatch.setattr(api, "call", failing)
    for turn in itertools.count(1):
        left[0], made = turn, []
        try:
            with rig(backend=backend) as r:
                try:
                    made.append(r.put(np.full(300, 1)))
                    made.append(r.add_one(made[0]))
                    assert r.get(made[1])[-1] == 2
                    r.device.empty_cache()
                except (DeviceLostError, torch.OutOfMemoryError):
                    assert not recover
                except RuntimeError as error:
                    assert "could not compile" in str(error)
                unused, left[0] = left[0] > 0, -1
                assert r.get(r.put([7]))[0] == 7
                for value, storage in enumerate(made, 1):
                    assert storage.spoiled or r.get(storage)[0] == value
        except (RuntimeError, torch.OutOfMemoryError) as error:
            assert not made and (
                "could not be opened" in str(error) or "was lost" in str(error) or "memory" in str(error)
            )
            unused = False
        if unused:
            break
    assert turn > 30
