import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from harness import same_as_cpu, to_keel
from torch_keel import lang as k
from torch_keel.bridge.cache import forget_plans
from torch_keel.kernels.attention import Attention, composed, launches, tensor_cores, tiles
from torch_keel.kernels.gemm.tiles import uses_tensor_cores
from torch_keel.plans.plan import Plan
from torch_keel.runtime import devices

LOOSE = {"rtol": 1e-4, "atol": 1e-4}
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def operands(heads=2, queries=12, keys=20, features=(8, 12), dtype=torch.float32):
    shapes = (2, queries, heads, features[0]), (2, keys, 2, features[0]), (2, keys, 2, features[1])
    return [torch.randn(shape).to(dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def same_as_formula(*given, formula=attend, **options):
    """Against float64 on the CPU, whose own halves round more than ours."""
    moved = [to_keel(x) for x in given]
    exact = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in given]
    got = attend(*moved, **options)
    want, seed = formula(*exact, **options), torch.randn(got.shape).to(got.dtype)
    ours = [got, *torch.autograd.grad(got, moved[:3], seed.to("keel"))]
    for a, b in zip(ours, [want, *torch.autograd.grad(want, exact[:3], seed.double())]):
        tolerance = TOLERANCE[got.dtype]
        torch.testing.assert_close(a.detach().cpu().double(), b.detach(), rtol=tolerance, atol=tolerance)


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels in the plans that the test builds."""
    names, launch = [], Plan.launch

    def noting(self, kernel, *args, **options):
        names.extend([kernel.__name__] * (not self.is_symbolic))
        launch(self, kernel, *args, **options)

    monkeypatch.setattr(Plan, "launch", noting)
    forget_plans()
    yield names
    forget_plans()


def test_masks():
    allowed = torch.rand(2, 1, 12, 20) > 0.3
    allowed[0, 0, 3] = False  # a query that sees no key gives zeros
    same_as_cpu(attend, *operands(), allowed, **LOOSE)
    added = torch.randn(12, 20)
    added[5], added[6, :17] = -math.inf, -math.inf
    same_as_cpu(attend, *operands(), added, scale=0.5, **LOOSE)


def test_special_scores():
    query, key, value = (x.detach() for x in operands())
    added = torch.zeros(12, 20)
    added[1], added[2, 3], added[3, 18] = torch.finfo(torch.float32).min, math.nan, math.inf
    query[0, 0, 4] *= 1e4
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = attend(query, key, value, added)
    got = attend(*map(to_keel, (query, key, value, added)))
    torch.testing.assert_close(got.cpu(), want, equal_nan=True, **LOOSE)


@pytest.mark.parametrize(("queries", "keys"), [(70, 45), (19, 150)])
def test_causal_grouped_heads_take_one_launch_and_two(launched, queries, keys):
    same_as_formula(*operands(6, queries, keys), is_causal=True, enable_gqa=True)
    assert launched == ["attend", "query_gradient", "key_gradients"]


@pytest.mark.parametrize("engine", [tensor_cores.InPlace, tensor_cores.ThroughScratch])
def test_each_engine_on_tensor_cores(monkeypatch, engine):
    target = devices.get(0).limits.target
    if not uses_tensor_cores(target, k.float16) or (engine is tensor_cores.InPlace and not target.matrix_layout):
        pytest.skip("this device does not take that engine")
    offered = tiles._on_tensor_cores(target if engine is tensor_cores.InPlace else replace(target, matrix_layout=None))
    assert {tile.engine for tile in offered} == {engine}
    monkeypatch.setattr(tiles, "_on_tensor_cores", lambda _: offered)
    forget_plans()
    same_as_formula(*operands(4, 41, 72, (16, 12), torch.float16), is_causal=True, enable_gqa=True)
    forget_plans()


def test_bfloat16_with_padding():
    padding = torch.arange(72) < torch.tensor([72, 9]).view(2, 1, 1, 1)
    same_as_formula(*operands(2, 40, 72, (16, 24), torch.bfloat16), padding)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_odd_sizes_and_strides(dtype):
    query = torch.randn(2, 3, 37, 20).to(dtype)[..., 1::3]
    key, value = torch.randn(2, 3, 7, 41).to(dtype).mT, torch.randn(2, 1, 41, 5).to(dtype).expand(2, 3, 41, 5)
    same_as_formula(*(x.requires_grad_() for x in (query, key, value)), torch.randn(41, 37).to(dtype).T)


@pytest.mark.parametrize(("dtype", "heads"), [(torch.float32, 2), (torch.float16, 6)])
def test_decoding_takes_one_launch_or_two(launched, dtype, heads):
    for keys, launches_at_most in ((70, 1), (1100, 2)):
        given = [x.detach() for x in operands(heads, 1, keys, (16, 16), dtype)]
        launched.clear()
        same_as_cpu(attend, *given, torch.arange(keys)[None] < keys // 3, enable_gqa=True, rtol=2e-3, atol=2e-3)
        assert len(launched) <= launches_at_most


@pytest.mark.parametrize("causal", [False, True])
def test_long_sequences_are_split_and_taken_in_pieces(launched, monkeypatch, causal):
    monkeypatch.setattr(launches._Pass, "splits", lambda *_: 3)
    monkeypatch.setattr(launches, "_MOST_PARTIALS", 1)
    same_as_formula(*operands(4, 140, 135, (8, 8)), is_causal=causal, enable_gqa=True)
    assert launched.count("attend") > 1 and launched.count("key_gradients") > 1


def test_a_longer_sequence_takes_no_longer_in_a_workgroup_and_memory_is_linear():
    def planned(length):
        plan = devices.get(0).plan("test")
        query, key, value, out, above, *grads = (plan.empty((1, 64, 1, length, 8), k.float32) for _ in range(8))
        sums = plan.empty((1, 64, 1, length, 1), k.float32)
        problem = Attention(query, key, value, None, False, 1.0, 0.0, None)
        launches.forward(plan, out, sums, None, problem)
        launches.backward(plan, grads, above, out, sums, problem)
        return max(step.cost for step in plan.steps), sum(plan.allocations)

    (cost, memory), (longer_cost, more_memory) = planned(2**15), planned(2**17)
    assert longer_cost < 1.2 * cost and more_memory < 4.4 * memory


def test_key_and_value_gradients_apart(launched, monkeypatch):
    fitting = tiles.fitting
    monkeypatch.setattr(tiles, "fitting", lambda t, job, *a, **k: fitting(t, job, *a, **k) * (len(job.summed) == 1))
    same_as_formula(*operands(6, 19, 20), is_causal=True, enable_gqa=True)
    assert launched.count("key_gradients") == 2


def test_large_heads_are_composed(launched, monkeypatch):
    monkeypatch.setattr(composed, "_MOST_SCORES", 400)
    same_as_cpu(attend, *operands(4, 16, 20, (8, 1200)), is_causal=True, enable_gqa=True, **LOOSE)
    assert "attend" not in launched


@pytest.mark.parametrize(
    ("dtype", "composed_pass"), [(torch.float32, None), (torch.float16, None), (torch.float32, 1), (torch.float32, 2)]
)
def test_dropout_uses_one_mask_forward_and_backward(launched, monkeypatch, dtype, composed_pass):
    fitting = tiles.fitting
    monkeypatch.setattr(
        tiles, "fitting", lambda t, job, *a, **k: fitting(t, job, *a, **k) * (len(job.owned) != composed_pass)
    )
    query, key, value = operands(4, 35, 24, (8, 24), dtype)
    options = {"dropout_p": 0.25, "enable_gqa": True}
    torch.manual_seed(1)
    identity = torch.eye(24, dtype=dtype).expand(2, 2, 24, 24)  # so that the output is the weights
    kept = attend(to_keel(query), to_keel(key), to_keel(identity), **options).detach().cpu() != 0
    assert 0.73 < kept.float().mean() < 0.77
    for axis in range(4):
        assert 0.59 < (kept == kept.roll(1, axis)).float().mean() < 0.66  # 0.625 if they are independent

    def formula(query, key, value, **_):
        key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
        return ((query @ key.mT / 8**0.5).softmax(-1) * kept / 0.75) @ value

    torch.manual_seed(1)
    same_as_formula(query, key, value, formula=formula, **options)


def test_dropping_everything_gives_zeros():
    assert not attend(*map(to_keel, operands(4, 35, 24, (8, 24))), dropout_p=1.0, enable_gqa=True).any()


def test_the_fused_op_refuses_a_key_of_another_batch():
    query = torch.ones(2, 2, 2, 2, device="keel")
    with pytest.raises(RuntimeError, match="do not fit"):
        torch.ops.aten._scaled_dot_product_fused_attention_overrideable(query, query[:1], query)
