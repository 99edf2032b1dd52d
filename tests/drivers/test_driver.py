"""The Vulkan driver: types of memory and budgets, on the heaps that real drivers report; and what it asks for."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fake_driver
from rig import rig
from torch_keel.drivers.limits import MiB, limits_of
from torch_keel.drivers.vulkan import api, heaps, instance
from torch_keel.drivers.vulkan.backend import VULKAN
from torch_keel.drivers.vulkan.driver import Allocation, Driver
from torch_keel.drivers.vulkan.heaps import Heaps
from torch_keel.drivers.vulkan.report import Heap, MemoryType, Report
from torch_keel.runtime import devices
from torch_keel.runtime.memory import host
from torch_keel.runtime.memory.allocator import Allocator
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.trust import checks
from torch_keel.runtime.trust.bench import Bench

GiB = 2**30


def report(kind, sizes, types, driver=1):
    """A negative size is that of a heap that is not local."""
    made = tuple(Heap(abs(size), size > 0) for size in sizes)
    return Report("A GPU", kind, (1, 3), driver=driver, heaps=made, memory_types=tuple(MemoryType(*t) for t in types))


def ryzen_on_windows(carve_out, shared):
    types = [(0, 0x1), (1, 0x6), (2, 0x7), (1, 0xE), (0, 0xC1), (1, 0xC6)]
    return report("integrated", [carve_out - 256 * MiB, -shared, 256 * MiB], types)


def ryzen_on_linux(both):
    return report("integrated", [-both // 3, both * 2 // 3], [(1, 0x1), (0, 0x6), (1, 0x7), (0, 0xE)], driver=3)


RESIZABLE_BAR = report("discrete", [12 * GiB, -16 * GiB], [(1, 0x0), (0, 0x1), (1, 0x6), (1, 0xE), (0, 0x7)])
METEOR_LAKE = report("integrated", [12 * GiB], [(0, 0x1), (0, 0x7), (0, 0xB)])


class Simulated(Driver):
    """The real driver's choices, with no memory behind them."""

    def __init__(self, described):
        self._report, self._heaps, self._allocations, self.kinds = described, Heaps(described), set(), []
        self.adapter = replace(fake_driver.ADAPTER, kind=described.kind, max_allocation=2 * GiB)

    def _allocate(self, size, kind, mapped_if):
        self.kinds.append(kind)
        self._allocations.add(
            made := Allocation(size, self._report.memory_types[kind].heap, len(self.kinds) << 32, 0, 0, 0)
        )
        return made


@pytest.fixture
def machine(monkeypatch):
    def allocator(described, total, free):
        ram = SimpleNamespace(virtual_memory=lambda: SimpleNamespace(total=total, available=free))
        monkeypatch.setattr(host, "_psutil", lambda: ram)
        monkeypatch.setattr(host, "_container", lambda: None)
        driver, counts = Simulated(described), Counter()
        return Allocator(driver, None, replace(limits_of(driver.adapter), checked=False), counts), driver, counts

    return allocator


def fill(allocator, count, size):
    storages = [Storage(0, size) for _ in range(count)]
    for storage in storages:
        allocator.place(storage)
    return storages


def test_a_small_carve_out_is_filled_first_and_then_outgrown_without_a_spill(machine):
    allocator, driver, counts = machine(ryzen_on_windows(512 * MiB, 8 * GiB), 16 * GiB, 12 * GiB)
    assert allocator.budget("device") == (8 * GiB + 512 * MiB) * 7 // 8
    assert all(storage.address for storage in fill(allocator, 64, 32 * MiB)) and not +counts
    assert list(dict.fromkeys(driver.kinds)) == [0, 2, 1], "memory that the CPU caches is slower for the GPU"
    assert Heaps(driver._report).size == 8 * GiB + 512 * MiB


@pytest.mark.parametrize("system", ["Windows", "Linux"])
def test_a_large_carve_out_is_not_bounded_by_the_systems_free_memory(machine, monkeypatch, tmp_path, system):
    (card := tmp_path / "renderD128" / "device").mkdir(parents=True)
    (card / "device").write_text("0x0000\n"), (card / "mem_info_vram_total").write_text(f"{96 * GiB}\n")
    monkeypatch.setattr(heaps, "_CARDS", tmp_path)
    described = ryzen_on_windows(96 * GiB, 16 * GiB) if system == "Windows" else ryzen_on_linux(112 * GiB)
    allocator, _, counts = machine(described, 32 * GiB, 24 * GiB)
    assert 86 * GiB < (budget := allocator.budget("device")) <= 98 * GiB
    fill(allocator, 60, GiB)
    assert allocator.budget("device") == budget and not +counts


def test_memory_that_is_the_systems_is_bounded_by_what_is_free(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(heaps, "_CARDS", tmp_path)
    for described in (METEOR_LAKE, ryzen_on_linux(12 * GiB)):
        assert machine(described, 20 * GiB, 5 * GiB)[0].budget("device") == 3 * GiB
    assert machine(ryzen_on_windows(GiB, 8 * GiB), 20 * GiB, 5 * GiB)[0].budget("device") == 3 * GiB + GiB * 7 // 8


def test_only_small_tensors_are_in_mapped_video_memory(machine):
    allocator, driver, _ = machine(RESIZABLE_BAR, 32 * GiB, 24 * GiB)
    fill(allocator, 1, 4), fill(allocator, 1, 8 * MiB)
    assert driver.kinds == [4, 1] and allocator.budget("device") == 12 * GiB * 7 // 8


def test_a_cached_type_serves_downloads_where_the_coherent_one_is_not_cached():
    assert Heaps(METEOR_LAKE).types("host") == [1] and Heaps(METEOR_LAKE).cached_type() == 2
    assert Heaps(RESIZABLE_BAR).cached_type() is None


def test_downloads_through_memory_that_is_not_coherent_are_refreshed():
    class Stale(fake_driver.Driver):
        def allocate_cached(self, size):
            made, self.seen = fake_driver.Driver.allocate(self, size, "host"), np.zeros(size, np.uint8)
            made.mapped = self.seen.ctypes.data
            return made

        def refresh(self, allocation, start, size):
            self.seen[start : start + size] = allocation.memory[start : start + size]

    with rig(backend=fake_driver.FAKE._replace(open=Stale)) as r:
        assert (r.get(r.put(np.arange(MiB))) == np.arange(MiB)).all() and r.connection.driver.seen.any()


def test_the_real_driver_can_download_that_way(monkeypatch):
    monkeypatch.setattr(Heaps, "cached_type", lambda self: self.types("host")[0])
    with rig(backend=VULKAN) as r:
        assert (r.get(r.put(np.arange(100_001))) == np.arange(100_001)).all()
        assert r.connection.stream.downloads is not r.connection.stream.staging


@pytest.mark.parametrize("without", [(), ("pinned_subgroups",)])
def test_full_subgroups_are_asked_for_whether_or_not_their_size_is_pinned(monkeypatch, without):
    adapter, call, stages = devices.adapters()[0].without(without, "a test"), api.call, []
    if "subgroups" not in adapter.features:
        pytest.skip("this device has no subgroups")

    def noting(name, *args):
        if name == "vkCreateComputePipelines":
            stages.append((args[3].stage.flags, bool(args[3].stage.pNext)))
        return call(name, *args)

    monkeypatch.setattr(api, "call", noting)
    with closing(Driver(adapter)) as driver:
        bench = Bench(driver, limits_of(adapter), VULKAN)
        bench.prepare(checks.exchange, adapter.subgroup_size), bench.prepare(checks.spin, 64)
    assert stages == [(0x2, "pinned_subgroups" in adapter.features), (0, False)]


def test_the_largest_buffer_is_read():
    with closing(instance.Instance()) as loader:
        reports = [instance.read_report(each) for each in loader.physical_devices()]
    assert all(each.max_buffer >= 2**30 for each in reports if each.api_version >= (1, 3)) and reports
