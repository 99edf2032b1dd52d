"""Random programs on a small device, against plain arrays. The rig checks every barrier meanwhile."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from fake_driver import FAKE
from harness import needs_webgpu
from rig import MiB, Rig
from torch_keel.drivers.vulkan.backend import VULKAN
from torch_keel.drivers.webgpu.backend import WEBGPU
from torch_keel.settings import settings as keel_settings

pytestmark = pytest.mark.filterwarnings("ignore:keel.\\d")
picks = st.integers(0, 100)
holds_some = precondition(lambda self: self.model)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.rig, self.model = Rig(3 * MiB, 5 * MiB, backend=self.backend, max_groups=50), {}

    def pick(self, number):
        return list(self.model)[number % len(self.model)]

    @rule(count=st.sampled_from([1, 63, 5000, 70_000, 200_000, 300_000]), start=picks)
    def make(self, count, start):
        values = np.arange(start, start + count, dtype=np.int32)
        try:
            self.model[self.rig.put(values)] = values
        except torch.OutOfMemoryError:
            assert sum(each.nbytes for each in self.model) + 4 * count > 4 * MiB

    @holds_some
    @rule(number=picks, in_place=st.booleans())
    def launch(self, number, in_place):
        storage = self.pick(number)
        try:
            self.model[self.rig.add_one(storage, in_place)] = self.model[storage] + 1
        except torch.OutOfMemoryError:
            assert not in_place

    @holds_some
    @rule(number=picks)
    def overwrite_the_end(self, number):
        storage = self.pick(number)
        first = len(self.model[storage]) // 2
        self.model[storage][first:] = number
        self.rig.put(self.model[storage][first:], storage, first)

    @holds_some
    @rule(number=picks)
    def grow(self, number):
        storage = self.pick(number)
        with contextlib.suppress(torch.OutOfMemoryError):
            self.rig.device.resize(storage, storage.nbytes + 400)
            self.rig.put(np.arange(100), storage, len(self.model[storage]))
            self.model[storage] = np.append(self.model[storage], np.arange(100))

    @holds_some
    @rule(number=picks)
    def free(self, number):
        storage = self.pick(number)
        del self.model[storage]
        self.rig.device.discard(storage)

    @holds_some
    @rule(number=picks)
    def read(self, number):
        storage = self.pick(number)
        assert np.array_equal(self.rig.get(storage), self.model[storage])

    @rule()
    def empty_cache(self):
        self.rig.device.empty_cache()

    @precondition(lambda self: keel_settings.recover and 0 < sum(each.nbytes for each in self.model) < 3 * MiB)
    @rule(number=picks)
    def lose_the_device(self, number):
        self.rig.lose_in = 1
        self.read(number)

    @invariant()
    def blocks_are_apart_and_within_budget(self):
        stats = self.rig.device.memory_stats()
        spans = sorted((block.address, block.size) for storage in self.model for block in storage.blocks)
        assert all(a + size <= b for (a, size), (b, _) in zip(spans, spans[1:]))
        assert stats["reserved"] <= 3 * MiB and stats["storages"] == len(self.model) + 1

    def teardown(self):
        try:
            for number in range(len(self.model)):
                self.read(number)
        finally:
            self.rig.close()


@pytest.mark.parametrize("recover", [False, True])
@pytest.mark.parametrize(
    "backend", [FAKE, VULKAN, pytest.param(WEBGPU, marks=needs_webgpu)], ids=["fake", "vulkan", "webgpu"]
)
def test_random_programs(monkeypatch, backend, recover):
    Machine.backend = backend
    monkeypatch.setattr(keel_settings, "recover", recover)
    count = 3 if backend is WEBGPU else 12  # it starts a process for each, and for each recovery
    quick = {"max_examples": count, "stateful_step_count": 60, "deadline": None, "derandomize": True, "database": None}
    run_state_machine_as_test(Machine, settings=settings(**quick, suppress_health_check=list(HealthCheck)))
