"""Which devices a program gets, on machines that have several."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from fake_driver import ADAPTER
from harness import BASICS
from torch_keel.runtime import devices
from torch_keel.settings import settings

SOFTWARE = replace(ADAPTER, name="llvmpipe", features=BASICS | {"subgroups"}, subgroup_size=8)
DISCRETE, INTEGRATED = (replace(SOFTWARE, name=kind.title(), kind=kind) for kind in ("discrete", "integrated"))


@pytest.fixture
def machine(monkeypatch):
    def having(*adapters, failures=None):
        listed = [replace(each, position=i, uuid=f"{i + 1}") for i, each in enumerate(adapters)]
        monkeypatch.setattr(devices, "_found", lambda: (listed, ""))
        monkeypatch.setattr(devices, "Verdicts", lambda *_: SimpleNamespace(failures=lambda: failures or {}))
        devices._visible.cache_clear()

    with monkeypatch.context() as patch:
        patch.setattr(devices, "_opened", {}), patch.setattr(devices, "_failures", {})
        patch.setattr(devices, "configure", devices._as_found)
        patch.setattr(devices, "Device", lambda index, adapter, *_: adapter)
        patch.setattr(settings, "visible_devices", None)
        patch.setattr(devices.multiprocessing, "parent_process", lambda: None)
        patch.delenv("LOCAL_RANK", raising=False)
        yield having
    devices._visible.cache_clear()


def names():
    return [adapter.name for adapter in devices.adapters()]


def test_a_gpu_that_was_once_refused_takes_no_others_index(machine):
    old_arc = replace(DISCRETE, name="Arc", features=BASICS - {"int64"})
    machine(SOFTWARE, old_arc, INTEGRATED, DISCRETE.without(["int64"], "KEEL_DISABLE names it"))
    assert names() == ["Discrete", "Integrated", "Arc"]
    machine(SOFTWARE, old_arc)
    assert names() == ["Arc"]


@pytest.mark.parametrize(
    ("system", "driver", "lacks", "wanted"),
    [
        ("win32", "auto", (), ["Discrete Vulkan", "Integrated WebGPU"]),
        ("win32", "auto", ("Vulkan 1.2",), ["Discrete WebGPU", "Integrated WebGPU"]),
        ("win32", "vulkan", (), ["Discrete Vulkan"]),
        ("win32", "webgpu", (), ["Discrete WebGPU", "Integrated WebGPU"]),
        ("linux", "auto", (), ["Discrete Vulkan"]),
        ("linux", "auto", ("Vulkan 1.2",), ["Discrete WebGPU", "Integrated WebGPU"]),
    ],
)
def test_webgpu_serves_the_gpus_that_vulkan_cannot(machine, monkeypatch, system, driver, lacks, wanted):
    kinds = enumerate([SOFTWARE, INTEGRATED, DISCRETE], 1)
    others = [replace(each, position=i, uuid=f"{i}", model=i, api="WebGPU", features=frozenset()) for i, each in kinds]
    lists = {"Vulkan": [replace(DISCRETE, model=3, missing=lacks)], "WebGPU": others}
    with monkeypatch.context() as patch:
        patch.setattr(devices, "listed_by", lambda api: (lists[api], ""))
        patch.setattr(devices, "_found", devices._found.__wrapped__)
        patch.setattr(devices, "sys", SimpleNamespace(platform=system))
        patch.setattr(settings, "driver", driver)
        devices._visible.cache_clear()
        assert [f"{adapter.name} {adapter.api}" for adapter in devices.adapters()] == wanted


def test_asking_for_webgpu_without_the_package_says_how_to_install_it(machine, monkeypatch):
    monkeypatch.setattr(devices, "has_webgpu", lambda: False)
    monkeypatch.setattr(devices, "listed_by", devices.listed_by.__wrapped__)
    monkeypatch.setattr(devices, "_found", devices._found.__wrapped__)
    monkeypatch.setattr(settings, "driver", "webgpu")
    assert "needs the wgpu package. To install it: pip install '.[webgpu]'" in devices.why_none()
    with pytest.raises(ValueError, match="Valid values: auto, vulkan, webgpu"):
        settings.set("driver", "metal")


def test_data_parallel_takes_the_best_kind_unless_told_otherwise(machine):
    machine(INTEGRATED, DISCRETE, DISCRETE)
    assert torch.keel.device_count() == 3 and torch.nn.DataParallel(torch.nn.ReLU()).device_ids == [0, 1]
    settings.set("visible_devices", "0,2")
    assert names() == ["Discrete", "Integrated"] and torch.nn.DataParallel(torch.nn.ReLU()).device_ids == [0, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)])
def test_sharing_work_between_kinds_warns_once(machine, order):
    machine(INTEGRATED, DISCRETE, INTEGRATED)
    devices.get(order[0])
    with pytest.warns(UserWarning, match="KEEL_VISIBLE_DEVICES=discrete"):
        devices.get(order[1])
    devices.get(order[2])


def test_a_worker_that_is_given_the_lesser_kind_warns(machine, monkeypatch):
    machine(INTEGRATED, DISCRETE)
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.warns(UserWarning, match="may set the pace"):
        devices.get(1)


def test_the_warning_about_software_says_what_the_gpu_lacks(machine):
    machine(SOFTWARE, replace(DISCRETE, missing=("buffer device addresses",)))
    with pytest.warns(UserWarning, match="slowly. Discrete lacks buffer device addresses"):
        devices.get(0)


def test_a_feature_that_fails_its_check_is_turned_off_with_a_warning(machine):
    machine(DISCRETE, failures={"subgroups": "3 of 8 results are wrong"})
    with pytest.warns(UserWarning, match="check of subgroups: 3 of 8 results are wrong"):
        assert devices.get(0).subgroup_size == 1
    assert "subgroups" not in torch.keel.get_device_properties(0).features
