"""Branches, loops and their limit, and sums over a workgroup."""

import pytest
import torch

from torch_keel import language as kl


def test_branches_and_leaving_a_loop():
    @torch.keel.kernel
    def collatz(steps):
        (i,) = kl.position()
        n, count = kl.var(i + 1), kl.var(0)
        for _ in kl.range(200):
            kl.break_if(n.value == 1)
            with kl.when(n.value % 2 == 0):
                n.value //= 2
            with kl.otherwise():
                n.value = 3 * n.value + 1
            count.value += 1
        steps[i] = count.value

    collatz(steps := torch.empty(9, dtype=torch.int32, device="keel"), grid=9)
    assert steps.tolist() == [0, 1, 7, 2, 5, 8, 16, 3, 19]


@pytest.mark.parametrize("step", [1, 3, -1, -4])
def test_range_is_pythons(step):
    @torch.keel.kernel
    def digest(out, ends, *, step):
        (i,), total = kl.position(), kl.var(0)
        for j in kl.range(ends[i, 0], ends[i, 1], step):
            total.value = (total.value * 7 + j) % 1009
        out[i] = total.value

    def expected(start, stop, total=0):
        for j in range(start, stop, step):
            total = (total * 7 + j) % 1009
        return total

    ends = torch.randint(-12, 12, (40, 2), dtype=torch.int32)
    digest(out := torch.empty(40, dtype=torch.int32, device="keel"), ends.to("keel"), grid=40, step=step)
    assert out.tolist() == [expected(*each) for each in ends.tolist()]


@torch.keel.kernel
def count_to(out, outer, inner):
    total = kl.var(0)
    for _ in kl.range(outer):
        for _ in kl.range(inner[0]):
            total.value += 1
    out[kl.position()] = total.value


def counted(outer, inner):
    count_to(out := torch.empty(3, device="keel"), outer, torch.tensor([inner], device="keel"), grid=3)
    return out


def test_a_loop_that_is_surely_too_long_is_refused_at_the_launch():
    assert counted(100, 250).tolist() == [25_000] * 3
    with pytest.raises(RuntimeError, match="count_to: an invocation would loop about .* several launches"):
        counted(10**9, 1)


@pytest.mark.parametrize(("outer", "inner"), [(1, 2**62), (1000, 1000)])
def test_a_loop_that_the_data_makes_too_long_is_cut_and_raises(outer, inner):
    out = counted(outer, inner)
    with pytest.raises(RuntimeError, match=r"test_control.py:\d+: this loop is too long"):
        out.cpu()
    assert counted(2, 3).tolist() == [6] * 3


def test_the_cost_follows_the_loops(launches):
    @torch.keel.kernel
    def total(out, x):
        held = kl.var(0.0)
        for i in kl.range(x.shape[0]):
            held.value += x[i]
        out[0] = held.value

    out, short, long = (torch.ones(size, device="keel") for size in (1, 10, 1000))
    costs = []
    for x in short, long:
        launches.clear()
        total(out, x, grid=1)
        costs.append(launches[0])
    assert out.item() == 1000 and 50 < costs[1] / costs[0] <= 100


@pytest.mark.parametrize("width", [None, 4, 32])
def test_sums_over_a_workgroup_and_its_parts(width):
    @torch.keel.kernel(group_size=128)
    def reduce(out, x, *, width):
        (row,), lane = kl.position(), kl.local_id()
        for i in kl.range(2):
            for which, function in enumerate((kl.group_sum, kl.group_max, kl.group_min)):
                out[which, row, i, lane] = function(x[row, i, lane], width)

    x, out = torch.randn(5, 2, 128), torch.empty(3, 5, 2, 128, device="keel")
    reduce(out, x.to("keel"), grid=5, width=width)
    runs = x.unflatten(-1, (-1, width or 128))
    want = [each(runs, -1, True).expand_as(runs).flatten(-2) for each in (torch.sum, torch.amax, torch.amin)]
    torch.testing.assert_close(out.cpu(), torch.stack(want))


def test_a_workgroup_leaves_a_loop_together():
    @torch.keel.kernel(group_size=32)
    def halve(out, x):
        value, steps = kl.var(x[kl.local_id()]), kl.var(0)
        for _ in kl.range(100):
            kl.break_if(kl.group_min(value.value < 1))
            value.value /= 2
            steps.value += 1
        out[kl.local_id()] = steps.value

    halve(out := torch.empty(32, device="keel"), torch.arange(32.0, device="keel"), grid=1)
    assert out.tolist() == [5] * 32
