import numpy as np
import pytest

from fake_driver import add_some
from rig import rig
from torch_keel import lang as k

pytestmark = pytest.mark.filterwarnings("ignore:keel.\\d")


def test_a_hot_plan_may_start_by_reading_scratch_that_is_empty():
    """As when a copy of an empty matrix, which takes no launch, is reduced."""
    with rig() as r:
        plan = r.device.plan("count")
        whole = plan.operand(k.int32, (64,), (1,))
        plan.launch(add_some, 1, 64, whole, plan.empty((0,), k.int32), 0, 1)
        plan.launch(add_some, 1, 64, whole, whole, 64, 1)
        routine, storage = r.device.routine(plan), r.put(np.zeros(64))
        for runs in range(1, 9):
            r.add_one(storage, routine=routine)
            assert (r.get(storage) == runs).all()
        assert routine.shortcut
