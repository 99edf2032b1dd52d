import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from compiled import launches, same_as_eager
from torch_keel.compile.formulas import carried
from torch_keel.compile.jobs import Job
from torch_keel.lang import int32
from torch_keel.plans.view import View, dense_strides
from torch_keel.runtime import devices
from torch_keel.settings import settings


def chain(x, y):
    return ((((x * y + 1).relu() - y).abs().sqrt() * 3 + x).clamp(max=2) / 7).neg()


def counts_are_plain():
    """Under tiny limits a launch is cut into slices, and each is counted."""
    return devices.get(0).limits.slice_seconds > 0.01


ONE_LAUNCH = {
    "chain": (chain, (9, 8), (8,)),
    "views between": (lambda x, y: ((x * 2).t().reshape(8, 3, 3).permute(2, 0, 1) + y).abs(), (9, 8), (3,)),
    "slices of one result": (lambda x, y: torch.mul(*(x + y).chunk(2, 1)), (9, 8), (8,)),
    "several results": (lambda x, y: ((z := x + y) * 2, z > 0, z), (9, 8), (8,)),
    "around a reduction": (lambda x, y: ((x - y) * x).sum(1).abs() + 1, (9, 8), (8,)),
    "around softmax": (lambda x, y: (x * 2 + y).softmax(1) * y, (9, 8), (8,)),
    "after layer norm": (lambda x, y: F.layer_norm(x, [8], y).relu().half(), (9, 8), (8,)),
    "after a product": (lambda x, y: (x @ y + y[0]).relu() * 2, (9, 8), (8, 12)),
    "after a convolution": (lambda x, y: F.conv2d(x, y).relu() + 1, (2, 2, 5, 5), (6, 2, 3, 3)),
    "dropout": (lambda x, y: F.dropout(x + y, 0.5) + x, (9, 8), (8,)),
    "into an input": (lambda x, y: x.mul_(2).add_(y), (9, 8), (8,)),
}


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_one_launch(name):
    function, *shapes = ONE_LAUNCH[name]
    args = [torch.randn(shape) for shape in shapes]
    compiled = same_as_eager(function, *args)
    assert len(launches(compiled, *args)) == 1 or not counts_are_plain()


def test_the_profile_names_what_was_fused_and_a_setting_turns_fusion_off(monkeypatch):
    compiled, x = torch.compile(lambda x: (x * x).relu(), backend="keel"), torch.randn(5)
    assert set(launches(compiled, x)) == {"mul+relu"}
    monkeypatch.setattr(settings, "fusion", False)
    assert set(launches(compiled, x)) == {"mul", "relu"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
def test_each_op_rounds_as_it_does_alone(dtype):
    def function(x, y):
        return x * y - y * x, (x + y * 100) - y * 100, (x * y).clone() + x

    same_as_eager(function, (torch.randn(64) * 9).to(dtype), (torch.randn(64) * 9).to(dtype), rtol=0, atol=0, calls=1)


def test_a_result_may_be_read_as_any_dtype_of_its_size():
    def function(x, y):
        return (x + 1).clone() * 2, (x - 1).view(torch.int64) + 1, (y + 1).view(torch.complex64) * 2

    x = torch.randn(6, dtype=torch.complex64)
    same_as_eager(function, x, x.view(torch.int64).clone(), calls=1)


def test_a_long_chain_over_many_inputs_is_cut_into_bounded_kernels():
    def function(*inputs):
        total = inputs[0]
        for x in inputs[1:]:
            total = (total + x).neg()
        return total

    inputs = torch.randn(100, 4).unbind()
    compiled = same_as_eager(function, *inputs, calls=1)
    assert 5 < len(launches(compiled, *inputs)) < 20 or not counts_are_plain()


def test_a_cache_is_changed_in_place():
    def function(cache, at, x):
        return cache.index_copy_(0, at, x).sum(0)

    args = torch.randn(6, 4), torch.tensor([2]), torch.randn(1, 4)
    assert len(launches(same_as_eager(function, *args), *args)) == len(launches(function, *args))


def test_a_launch_that_reads_many_changed_inputs_is_rewritten_once(monkeypatch):
    def function(at, x, *caches):
        return torch.cat([cache.index_copy_(0, at, x) for cache in caches])

    moves, moved = [], Job.moved
    monkeypatch.setattr(Job, "moved", lambda job, move: moves.append(job.ops) or moved(job, move))
    same_as_eager(function, torch.tensor([2]), torch.randn(1), *(torch.randn(3) for _ in range(6)), calls=1)
    assert moves.count(["cat"]) == 1


def test_an_input_is_not_overwritten_while_it_is_still_read():
    def function(x, y, z):
        x.copy_(x.t() * 2)
        y.copy_(y @ y + 1)
        old = z + 1
        z.sub_(z.mean(0))
        return old * x

    same_as_eager(function, *(torch.randn(12, 12) for _ in range(3)))


_STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: torch.where(a > b, a, b / 2),
    lambda a, b: a.relu() - 0.5,
    lambda a, b: a.t(),
    lambda a, b: a.t().reshape(6, 24).view(12, 12),
    lambda a, b: a - b.mean(0),
    lambda a, b: a * (b[:, :1] + 1),
    lambda a, b: a @ b / 4,
    lambda a, b: a.softmax(1),
    lambda a, b: torch.cat([a[:5] * 2, b[5:]]),
    lambda a, b: a.clone().index_fill_(1, torch.arange(2, device=a.device), 1.0),
    lambda a, b: a.flip(0) + b[3],
    lambda a, b: F.dropout(a, 0.25),
]


def random_graph(seed, length):
    chance = random.Random(seed)
    recent = [[chance.randrange(max(0, i - 3), i + 3) for _ in range(2)] for i in range(length)]
    program = [(chance.choice(_STEPS), *operands) for operands in recent]
    shown = chance.sample(range(3, length + 2), 2)

    def function(x, y, state):
        values = [x, y, state.clone()]
        for step, a, b in program:
            values.append(step(values[a], values[b]))
        state.copy_(values[shown[0]].detach())
        return values[-1] + 1, values[shown[1]] * x

    return function


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(seed):
    inputs = [torch.randn(12, 12, requires_grad=i < 2) for i in range(3)]
    same_as_eager(random_graph(seed, 12), *inputs, calls=2, rtol=1e-4, atol=1e-4)


def test_carried_views_pick_the_same_elements():
    def offsets(view):
        coordinates = itertools.product(*map(range, view.shape))
        return [view.offset // 4 + sum(a * b for a, b in zip(at, view.strides)) for at in coordinates]

    chance, found = random.Random(0), 0
    for _ in range(2000):
        shape = [chance.randint(1, 4) for _ in range(3)]
        known = View(0, int32, shape, dense_strides(shape, chance.sample(range(3), 3)), 4 * chance.randrange(2))
        view = View(1, int32, shape, [chance.randrange(9) for _ in shape])
        wanted = View(0, int32, [chance.randint(1, 3), 2], [chance.randrange(7) for _ in "ab"], 4 * chance.randrange(4))
        if result := carried(view, known, wanted):
            partner = dict(zip(offsets(known), offsets(view)))
            assert offsets(result) == [partner[offset] for offset in offsets(wanted)]
            found += 1
    assert found > 200
