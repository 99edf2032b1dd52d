import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

from fake_driver import ADAPTER
from rig import MiB, rig
from torch_keel.drivers.limits import limits_of
from torch_keel.runtime.memory import allocator, host
from torch_keel.settings import settings

pytestmark = pytest.mark.filterwarnings("ignore:keel.\\d")
WORDS = MiB // 4


def test_many_small_storages_share_a_few_slabs():
    with rig(512 * MiB) as r:
        held = [r.allocate(40_000) for _ in range(5000)]
        stats = r.device.memory_stats()
        assert stats["slabs"] < 50 and stats["reserved"] < 1.15 * 40_000 * len(held)
        for storage in held:
            r.device.discard(storage)
        r.device.empty_cache()
        assert r.device.memory_stats()["reserved"] <= 2 * MiB


def test_slabs_that_tensors_have_outgrown_go_back_to_the_driver(monkeypatch):
    monkeypatch.setattr(allocator, "_MOST_SLACK", 8 * MiB)
    with rig(1024 * MiB) as r:
        for size in range(17, 40):
            r.device.discard(r.allocate(size * MiB))
        assert r.device.memory_stats()["peak_reserved"] <= 80 * MiB
        objects = r.objects
        for size in [20, 39, 5, 30] * 5:
            r.device.reset_peaks()
            r.device.discard(r.allocate(size * MiB))
        assert r.device.memory_stats()["slabs"] <= 3 and r.objects == objects


def test_the_coldest_spill_with_one_warning_and_come_back_when_there_is_room():
    with rig(8 * MiB) as r, warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        hot, held = r.put(np.zeros(WORDS)), []
        for i in range(12):
            held.append(r.put(np.full(WORDS, i)))
            r.add_one(hot, in_place=True)
        r.device.synchronize()
        assert hot.address is not None and held[0].address is None and len(heard) == 1
        for storage in held[4:]:
            r.device.discard(storage)
        r.add_one(held[0], in_place=True)
        r.device.synchronize()
        assert held[0].address is not None
        assert [r.get(storage)[-1] for storage in (hot, *held[:3])] == [12, 1, 1, 2]


def test_a_loop_over_more_than_fits_does_not_thrash():
    with rig(8 * MiB) as r:
        held = [r.put(np.zeros(WORDS)) for _ in range(12)]
        before = r.device.memory_stats()["spills"]
        for storage in held * 4:
            r.add_one(storage, in_place=True)
        assert r.device.memory_stats()["spills"] == before


def test_a_storage_larger_than_either_heap_is_paged_across_both():
    target = replace(limits_of(ADAPTER).target, page_bits=20)
    with rig(8 * MiB, 8 * MiB, target=target) as r:
        values = np.arange(11 * WORDS + 5)
        assert np.array_equal(r.get(r.add_one(r.put(values), in_place=True)), values + 1)


def test_gaps_are_compacted_before_giving_up():
    with rig(16 * MiB, MiB) as r:
        held = [r.put(np.full(WORDS // 4, i)) for i in range(56)]
        for storage in held[::2]:
            r.device.discard(storage)
        r.allocate(6 * MiB)
        assert [r.get(storage)[0] for storage in held[1::2]] == list(range(1, 56, 2))


def test_out_of_memory_gives_numbers_and_loses_nothing():
    with rig(8 * MiB, 4 * MiB) as r:
        kept = r.put(np.full(1000, 7))
        with pytest.raises(torch.OutOfMemoryError, match=r"empty needs 20 MiB\. .* is in use on the GPU .* of \d+ MiB"):
            r.allocate(20 * MiB)
        assert r.get(r.add_one(kept))[0] == 8


def test_the_memory_limit_is_kept(monkeypatch):
    monkeypatch.setattr(settings, "memory_limit", 4 * MiB)
    with rig() as r:
        held = [r.put(np.full(WORDS, i)) for i in range(8)]
        assert r.device.memory_stats()["peak_reserved"] <= 4 * MiB
        assert [r.get(storage)[0] for storage in held] == list(range(8))


def test_memory_that_is_the_machines_own_is_never_exhausted(monkeypatch):
    with rig() as r:
        monkeypatch.setattr(host, "spare_ram", lambda taken: MiB)
        with pytest.raises(torch.OutOfMemoryError):
            r.allocate(16 * MiB)
