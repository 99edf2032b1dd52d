import torch

from harness import run_planner
from torch_keel import lang as k
from torch_keel.kernels.general.elementwise import elementwise


def is_negative(x):
    return k.cast(x, k.i64) < 0


def test_a_widened_integer_keeps_its_sign_in_a_comparison():
    def planner(plan, x):
        out = plan.empty(x.shape, k.bool8)
        elementwise(plan, is_negative, [out], [x])
        return out

    assert run_planner(planner, torch.tensor([-2, 0, 1], dtype=torch.int32)).tolist() == [True, False, False]
