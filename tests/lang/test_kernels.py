"""The language itself: small kernels, their lowerings, and the errors for mistakes in them."""

import traceback
from dataclasses import replace

import pytest
import torch

from harness import run_planner
from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import generate
from torch_keel.lang.kernel import KernelBugError
from torch_keel.plans.view import positions


def run(kernel, x, *args, groups=1, size=32, **limits):
    def planner(plan, x):
        plan.limits = replace(plan.limits, **limits)
        plan.launch(kernel, groups, size, x, *args)
        return x

    return run_planner(planner, x)


def test_loops_branches_and_variables():
    def collatz_steps(x):
        i = k.global_id()
        n, steps = k.var(x[i]), k.var(0, k.i32)
        with k.forever():
            k.break_if(n.value == 1)
            with k.when(n.value % 2 == 0):
                n.value //= 2
            with k.otherwise():
                n.value = 3 * n.value + 1
            steps.value += 1
        x[i] = steps.value

    assert run(collatz_steps, torch.arange(1, 33))[[0, 1, 2, 26]].tolist() == [0, 1, 7, 111]


@pytest.mark.parametrize("divisor", [1, 3, 641, 2**16, 2**30 - 1])
def test_quick_division(divisor):
    def divide(x, by):
        x[k.global_id()] = k.cast(x[k.global_id()], k.index_type()) // by

    x = torch.cat([torch.randint(2**31, (28,)), torch.tensor([0, divisor - 1, divisor, 2**31 - 1])])
    assert run(divide, x, k.Divisor(divisor)).equal(x // divisor)


@pytest.mark.parametrize(("width", "stride"), [(4, 1), (128, 1), (8, 16), (32, 2)])
def test_group_reduce(width, stride):
    def team_sums(x):
        (x[k.global_id()],) = k.group_reduce([x[k.global_id()]], lambda a, b: (a[0] + b[0],), width, stride)

    x = torch.randint(100, (256,))
    teams = x.view(-1, width, stride)
    assert run(team_sums, x, groups=2, size=128).equal(teams.sum(1, keepdim=True).expand_as(teams).flatten())


def test_atomics():
    def count(x):
        x.atomic("add", k.local_id() % 2 + 1, 1)

    assert run(count, torch.zeros(5, dtype=torch.int32), groups=3).tolist() == [0, 48, 48, 0, 0]
    with pytest.raises(k.KernelError, match="no atomic add of uint8"):
        run(count, torch.zeros(5, dtype=torch.uint8))


def test_more_arguments_than_can_be_pushed():
    def total(x, numbers):
        x[k.global_id()] = sum(numbers)

    assert run(total, torch.zeros(32, dtype=torch.int64), list(range(100)))[0] == 4950


def test_indices_past_32_bits():
    def planner(plan):
        out, far = plan.empty((3,), k.int64), positions((3,), (2**33 + 1,))
        generate(plan, lambda at, x: x.get(at), [out], Strided.of(far))
        return out

    assert run_planner(planner).tolist() == [0, 2**33 + 1, 2**34 + 2]


def past_the_end(x):
    x[k.global_id() + 1] = 0


def past_shared_memory(x):
    k.shared(k.f32, 8)[k.local_id()] = x[0]
    x[0] = 0


def too_many_trips(x):
    with k.loop(33_000):
        x[k.local_id()] += 1


@pytest.mark.parametrize("kernel", [past_the_end, past_shared_memory, too_many_trips])
def test_the_checked_lowering_catches(kernel):
    with pytest.raises(KernelBugError, match=kernel.__name__):
        run(kernel, torch.zeros(32), checked=True)


def mixes_types(x):
    x[0] = x[0] + k.local_id()


def branches_in_python(x):
    x[0] = 1 if x[0] > 0 else 2


def leaks_a_value(x):
    with k.when(x[0] > 0):
        inner = x[1]
    x[0] = inner + 1


def indexes_by_a_float(x):
    x[0] = x[x[0]]


def orders_complex_numbers(x):
    x[0] = k.least(k.Complex(x[0], x[1]), 1.0)


@pytest.mark.parametrize(
    "kernel", [mixes_types, branches_in_python, leaks_a_value, indexes_by_a_float, orders_complex_numbers]
)
def test_a_mistake_raises_at_its_line(kernel):
    with pytest.raises(k.KernelError) as caught:
        run(kernel, torch.zeros(2))
    (frame,) = [each for each in traceback.extract_tb(caught.tb) if each.name == kernel.__name__]
    assert frame.line.startswith("x[0] =")
