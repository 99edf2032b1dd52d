"""Plans that serve a range of sizes. `python -m tools.templates` does the first test's work for all of OpInfo."""

import collections
import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db

from harness import same_as_cpu
from tools import templates as tool
from torch_keel.bridge import cache, planning, retention, templates
from torch_keel.bridge.building import Request
from torch_keel.kernels.general.elementwise import fill
from torch_keel.lang import symbols
from torch_keel.runtime import devices

SLICE = "add sum cat matmul softmax index_select cumsum topk nn.functional.conv2d nn.functional.layer_norm".split()


@pytest.fixture(autouse=True)
def afresh():
    cache.forget_plans()
    yield
    cache.forget_plans()


@pytest.fixture
def builds(monkeypatch):
    """The op of each plan that is built from now on."""
    labels, build = [], cache.build
    monkeypatch.setattr(cache, "build", lambda request, *rest: labels.append(request.label) or build(request, *rest))
    return labels


def test_a_reused_plan_is_the_one_that_would_be_built_afresh():
    wrong, counts = tool.run([each for each in op_db if each.name in SLICE], seed=0, rounds=2, samples=2)
    assert not wrong and counts["reused"] > 50 and counts["refused"] > 50


def test_that_check_finds_a_missing_guard():
    def planner(plan, x):
        return fill(plan, plan.empty(x.shape, x.element), int(symbols.peek(x.shape[0]) % 2))

    op = planning._Operation(planner, "peeks", (), None, False)
    request = Request(planner, "peeks", (), devices.get(0), [torch.ones(6, device="keel")], {})
    with tool.planning_only():
        assert tool.check(op, request, random.Random(0), 8, collections.Counter())


def test_a_symbol_in_a_late_numbers_function_is_pinned():
    def planner(plan, x, value):
        return fill(plan, plan.empty(x.shape, x.element), value.map(lambda number: number * x_size(x)))

    def x_size(x):
        return x.shape[0]

    op = planning.operation(planner, "scaled", late=("value",))
    assert [op(torch.ones(n, device="keel"), 2.0)[0].item() for n in range(3, 9)] == [2 * n for n in range(3, 9)]


def block(n):
    def model(x, weight, ids, kernel):
        h = F.layer_norm(F.linear(x[:, :n], weight), [16]) + weight[ids[:n]]
        h = torch.cat([h, h[:, :1]], 1).softmax(-1)
        h = F.scaled_dot_product_attention(*[h[None]] * 3)
        return F.max_pool2d(F.conv2d(h, kernel), 2).mean((0, 1)).cumsum(0)

    return model


def arguments():
    x, weight, kernel = (torch.randn(shape, requires_grad=True) for shape in [(2, 200, 16), (16, 16), (6, 2, 3, 3)])
    return x, weight, torch.randint(16, (200,)), kernel


def test_new_sizes_get_the_cpus_answers_and_soon_need_no_new_plans(builds):
    for n in range(72, 120, 8):
        same_as_cpu(block(n), *arguments(), rtol=1e-3, atol=1e-4)
    first, builds[:] = len(builds), []
    for n in (80, 96):
        same_as_cpu(block(n), *arguments(), rtol=1e-3, atol=1e-4)
    assert first > 30 and not builds
    x = torch.ones(3000, 8, device="keel")
    for n in range(1000, 1300):
        assert n % 50 or (x[:n] + 1).sum().item() == 16 * n
        x[:n].exp().sum(0)
    assert len(builds) < 20


@pytest.mark.parametrize("function", [lambda x: x.pow(2), lambda x: F.max_pool2d(x, 3, 2, 1)], ids=["pow", "max_pool"])
def test_ops_that_build_their_integers_into_a_kernel_have_templates(builds, function):
    for n in range(20, 60, 2):
        same_as_cpu(function, torch.randn(2, 6, n, requires_grad=True))
    assert max(collections.Counter(builds).values()) < 10


def test_sizes_that_allow_no_useful_width_share_a_template(builds):
    def planner(plan, x):
        return fill(plan, plan.empty((1,), x.element), x.width(-1, 8, least=4))

    op = planning.operation(planner, "width")
    assert [op(torch.ones(n, device="keel")).item() for n in (6, 10, 11, 13, 14)] == [1] * 5
    assert builds.count("width") == 2
    assert [op(torch.ones(n, device="keel")).item() for n in (12, 16, 18)] == [4, 4, 1]


def test_a_copied_symbol_keeps_its_guards():
    def planner(plan, x):
        return fill(plan, plan.empty(x.shape, x.element), int(copy.deepcopy(x.shape)[0] > 5))

    op = planning.operation(planner, "is_long")
    assert [op(torch.ones(n, device="keel"))[0].item() for n in range(3, 9)] == [0, 0, 0, 1, 1, 1]


def test_wrong_shapes_raise_as_before():
    for n in range(3, 9):
        torch.ones(n, 4, device="keel") @ (torch.ones(4, n, device="keel") + torch.ones(n, device="keel"))
    with pytest.raises(RuntimeError, match=r"tensor a \(9\) must match the size of tensor b \(8\)"):
        torch.ones(4, 9, device="keel") + torch.ones(8, device="keel")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(9, 4, device="keel") @ torch.ones(5, 9, device="keel")


@pytest.fixture
def substitutes(monkeypatch):
    """A plan for other sizes runs while a better one compiles, or when there is no time to build one, as here."""
    found, nearly = [], templates.Family.nearly
    cache.forget_plans()
    monkeypatch.setattr(cache, "_may_substitute", lambda device: True)
    monkeypatch.setattr(cache, "may_vary", lambda: True)
    monkeypatch.setattr(cache.Allowance, "permits", lambda self, key: False)
    monkeypatch.setattr(templates.Family, "nearly", lambda *args, **_: found.append(nearly(*args)) or found[-1])
    yield found
    cache.forget_plans()


def test_a_plan_for_other_sizes_is_right_where_only_its_preferences_fail(substitutes):
    for n in (9, 11, 13, 64, 131, 200, 37, 128, 6):
        same_as_cpu(block(n), *arguments(), rtol=1e-3, atol=1e-4)
    assert sum(map(bool, substitutes)) > 20


@pytest.mark.parametrize(
    "function", [lambda x: x.softmax(1), lambda x: x.sum(1), lambda x: x @ x.T], ids=["softmax", "sum", "product"]
)
def test_a_plan_that_splits_its_rows_and_one_that_does_not_serve_each_others_sizes(substitutes, monkeypatch, function):
    monkeypatch.setattr(cache.Allowance, "is_ragged", True)
    for lengths in (21, 23, 5, 4001, 9001), (1501, 1503, 5, 301, 9001), (9001, 9003, 5, 70001):
        cache.forget_plans()
        for length in lengths:
            same_as_cpu(function, torch.rand(9, length), rtol=1e-4, atol=0)
    assert any(substitutes)


def test_plans_are_dropped_a_few_at_a_time_and_hot_ones_stay(builds, monkeypatch):
    monkeypatch.setattr(retention, "MOST_WEIGHT", 200)
    x = torch.ones(4, device="keel")
    for turn in range(100):
        assert x.exp().round(decimals=turn % 50 - 25).cpu().shape == (4,)
        torch.rms_norm(x, [4], eps=turn + 1.0)
        x.new_zeros([1] * (turn % 40))
    assert builds.count("exp") == 1 and builds.count("zero_") + builds.count("zeros") > 60
