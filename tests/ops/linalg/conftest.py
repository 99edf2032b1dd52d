from dataclasses import replace

import pytest

from torch_keel.bridge import cache
from torch_keel.kernels.linalg import seating
from torch_keel.plans.plan import Plan


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Plans choose what they would for a real GPU, such as keeping tiny matrices in registers."""
    build = Plan.__init__

    def init(plan, *args, **kwargs):
        build(plan, *args, **kwargs)
        plan.target = replace(plan.target, emulated=False)

    monkeypatch.setattr(Plan, "__init__", init)
    cache.forget_plans()
    yield
    cache.forget_plans()


@pytest.fixture
def by_rows(as_on_a_gpu, monkeypatch):
    """A software driver's subgroups are so short that one invocation could hold any matrix that they can."""
    monkeypatch.setattr(seating, "in_registers", lambda *_: None)
