import pytest
import torch

from harness import run_planner, same_as_cpu
from torch_keel import lang as k
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.general.triangles import Triangle


def same(make, *args, **kwargs):
    got = make(*args, **kwargs, device="keel")
    assert got.device.type == "keel"
    torch.testing.assert_close(got.cpu(), make(*args, **kwargs))


def test_eye():
    same(torch.eye, 3, 5)
    same(torch.eye, 4, dtype=torch.bool)
    same(torch.eye, 0)


def test_evenly_spaced():
    same(torch.linspace, -3, 7.5, 101)
    same(torch.linspace, 2, 9, 1)
    same(torch.linspace, 0, 1j, 5)
    same(torch.linspace, -4.7, 20, 7, dtype=torch.int64)
    same(torch.logspace, -2, 3, 11, base=3)


def test_windows():
    same(torch.hann_window, 9)
    same(torch.kaiser_window, 9, True, 5.0)


@pytest.mark.parametrize("make", [torch.tril_indices, torch.triu_indices])
def test_triangle_indices(make):
    for rows, columns in ((7, 4), (4, 7), (0, 3), (3, 0)):
        for diagonal in (-9, -2, 0, 1, 5, 9):
            same(make, rows, columns, diagonal)


def _place(number, triangle):
    return triangle.place(number)


def test_places_in_a_triangle_too_large_for_float32():
    side = 2**27
    rows = torch.randint(side, (200,)).repeat(2)
    columns = torch.cat([torch.zeros(200, dtype=torch.int64), rows[:200]])

    def planner(plan, numbers):
        outputs = [plan.empty(numbers.shape, k.int64) for _ in range(2)]
        elementwise(plan, _place, outputs, [numbers, Triangle.of(side, side, 0, upper=False)])
        return outputs

    assert torch.equal(
        torch.stack(run_planner(planner, rows * (rows + 1) // 2 + columns)), torch.stack([rows, columns])
    )


@pytest.mark.parametrize(("start", "base"), [(400, 10), (0.5, -2), (-1, 0)])
def test_a_lone_power_that_is_not_finite(start, base):
    same_as_cpu(lambda like: torch.logspace(start, 1, 1, base, device=like.device), torch.ones(1))
