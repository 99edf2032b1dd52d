"""The checks before a device's first use, against a real driver that is made to misbehave."""

import json
import subprocess
import sys

import pytest

from torch_keel import lang as k
from torch_keel.drivers.errors import DriverLostError
from torch_keel.drivers.limits import limits_of
from torch_keel.drivers.vulkan.backend import VULKAN
from torch_keel.drivers.vulkan.commands import Commands
from torch_keel.lang.spirv.emitter import _Emitter
from torch_keel.runtime import devices, disk_cache
from torch_keel.runtime.trust import checks, verdicts
from torch_keel.runtime.trust.verdicts import Verdicts
from torch_keel.settings import settings


@pytest.fixture
def adapter(monkeypatch, tmp_path):
    monkeypatch.setattr(settings, "cache_dir", tmp_path)
    return devices.survey()[devices.adapters()[0].position]


def failures(adapter, backend=VULKAN, **options):
    return Verdicts(adapter, limits_of(adapter), backend, **options).failures()


def only(feature, adapter):
    if feature not in adapter.features:
        pytest.skip(f"this device has no {feature}")
    needed = {"matrices": ["subgroups"], "matrix_elements": ["subgroups", "matrices"]}.get(feature, [])
    return adapter.without(set(checks.CHECKS) - {feature, *needed}, "a test")


UNOPENED = VULKAN._replace(open=lambda *_: pytest.fail("the device was opened"))


def test_a_sound_driver_passes_and_is_not_checked_again(adapter):
    assert failures(adapter) == {} and failures(adapter, UNOPENED) == {}


def flush(emitter, node, word, unpack=_Emitter.on_unpack_half):
    value, module = unpack(emitter, node, word), emitter.module
    is_small = emitter.typed(
        "FOrdLessThan", k.boolean, emitter.extended("FAbs", k.f32, value), module.constant(6e-5, k.f32)
    )
    return emitter.typed("Select", k.f32, is_small, module.constant(0.0, k.f32), value)


def load_another_tile(emitter, node, start, stride, load=_Emitter.on_load_matrix):
    return load(emitter, node, emitter.module.constant(0), stride)


def hold_in_another_order(emitter, node, *elements, make=_Emitter.on_matrix_of):
    return make(emitter, node, *reversed(elements))


@pytest.mark.parametrize(
    ("feature", "method", "fault"),
    [
        ("half_conversion", "on_unpack_half", flush),
        ("subgroups", "on_shuffle_xor", lambda emitter, node, x, mask: x),
        ("matrices", "on_load_matrix", load_another_tile),
        ("matrix_elements", "on_matrix_of", hold_in_another_order),
    ],
)
def test_wrong_answers_are_found_and_remembered(adapter, monkeypatch, feature, method, fault):
    adapter = only(feature, adapter)
    with monkeypatch.context() as patch:
        patch.setattr(_Emitter, method, fault)
        found = failures(adapter)
    assert list(found) == [feature] and "are wrong" in found[feature]
    assert failures(adapter, UNOPENED) == found
    assert failures(adapter, afresh=True) == {} and failures(adapter, UNOPENED) == {}


@pytest.mark.parametrize("stamps", [[5, 5], [5, 6], [0, 2**50]])
def test_a_wrong_clock_is_found_and_gets_another_chance(adapter, monkeypatch, stamps):
    adapter = only("timestamps", adapter)
    with monkeypatch.context() as patch:
        patch.setattr(checks, "_LONG", 0.01)
        patch.setattr(Commands, "stamps", lambda *_: stamps)
        assert "was timed as" in failures(adapter)["timestamps"]
    assert failures(adapter) == {}


@pytest.mark.parametrize("losses", [1, 2])
def test_a_check_that_loses_the_device_twice_has_failed(adapter, monkeypatch, losses):
    adapter, submit, left = only("subgroups", adapter), Commands.submit, [DriverLostError("reset")] * losses

    def lose(commands):
        if left:
            raise left.pop()
        submit(commands)

    monkeypatch.setattr(Commands, "submit", lose)
    assert failures(adapter) == ({"subgroups": "the device was lost (reset)"} if losses == 2 else {})


def test_a_check_that_ended_a_process_has_failed(adapter):
    adapter = only("subgroups", adapter)
    ended = int(subprocess.check_output([sys.executable, "-c", "import os; print(os.getpid())"]))
    disk_cache.write(verdicts._file(adapter), json.dumps({"subgroups": ended}).encode())
    assert "ended in the middle" in failures(adapter, UNOPENED)["subgroups"]
