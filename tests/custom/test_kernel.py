"""Launching a general kernel: its arguments, autograd, tuning and threads."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from programs import python
from torch_keel import language as kl
from torch_keel.plans.plan import Plan


@torch.keel.kernel
def affine(out, x, scale, bias, *, power=1):
    (i,) = kl.position()
    out[i] = x[i] ** power * scale + (0 if bias is None else bias[i])


def empty(size=5):
    return torch.empty(size, device="keel")


def test_numbers_options_and_sizes_may_change():
    for size, scale, power in [(5, 2.0, 1), (5, -0.5, 1), (300, 3, 2), (77, -4, 2), (78, 2**40, 2), (1, True, 3)]:
        x, out = torch.randn(size), empty(size)
        affine(out, x.to("keel"), scale, None, grid=size, power=power)
        torch.testing.assert_close(out.cpu(), x**power * scale)


def test_a_store_bumps_the_version():
    leaf, x = torch.ones(5, device="keel", requires_grad=True), torch.ones(5, device="keel")
    for _ in range(2):  # a first launch takes another path
        loss, version = (leaf * (saved := torch.ones(5, device="keel"))).sum(), x._version
        affine(saved, x, 2.0, None, grid=5)
        assert x._version == version
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_tensor_that_needs_a_gradient_is_refused():
    leaf = torch.ones(5, device="keel", requires_grad=True)
    with torch.no_grad():
        affine(empty(), leaf, 2.0, None, grid=5)
    for out, x in (empty(), leaf), (leaf, empty()), (empty(), leaf * 2):
        with pytest.raises(RuntimeError, match="needs a gradient.*autograd.Function"):
            affine(out, x, 2.0, None, grid=5)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        affine(empty(), torch.autograd.forward_ad.make_dual(empty(), empty()), 2.0, None, grid=5)


def test_inference_mode():
    with torch.inference_mode():
        affine(out := empty(), torch.ones(5, device="keel"), 2.0, None, grid=5)
    assert out.tolist() == [2] * 5


def test_an_input_that_overlaps_the_output_is_read_first():
    x = torch.arange(1000.0, device="keel")
    affine(x[1:], x[:-1], 1.0, None, grid=999)
    assert x.tolist() == [0, *range(999)]


def test_outputs_that_share_memory_are_refused():
    @torch.keel.kernel
    def both(a, b):
        a[0], b[0] = 1, 2

    with pytest.raises(RuntimeError, match="share memory"):
        both(x := empty(), x[:2], grid=1)
    with pytest.raises(RuntimeError, match="share memory"):
        both(empty(1).expand(3), x, grid=1)
    both(x[:1], x[1:], grid=1)
    assert x[:2].tolist() == [1, 2]


def test_bad_launches():
    x, out = torch.ones(5, device="keel"), empty()
    for args, options, kind, message in [
        ((out, x.cpu(), 1.0, None), {}, RuntimeError, r"\.to\("),
        ((out, x.to_sparse(), 1.0, None), {}, TypeError, "dense"),
        ((out, [1], 1.0, None), {}, TypeError, "argument 1 is a list"),
        ((out, x, 2**70, None), {}, OverflowError, "64 bits"),
        ((out, x), {}, TypeError, "scale"),
        ((out, x, 1.0), {"bias": x}, TypeError, "by position"),
        ((out, x, 1.0, None), {"power": x}, TypeError, "is a tensor"),
        ((out, x, 1.0, None), {"power": [1]}, TypeError, "hashable"),
        ((out, x, 1.0, None), {"grid": -1}, ValueError, "grid"),
        ((out, x, 1.0, None), {"grid": 2.5}, ValueError, "grid"),
    ]:
        with pytest.raises(kind, match=message):
            affine(*args, **{"grid": 5} | options)
    affine(out, x, 3.0, x, grid=5)
    assert out.tolist() == [4] * 5


@pytest.mark.parametrize("options", [{"group_size": 100}, {"group_size": ()}, {"tune": {"power": 2}}])
def test_bad_declarations(options):
    with pytest.raises(ValueError, match="affine"):
        torch.keel.kernel(affine.__wrapped__, **options)


def test_a_change_to_a_number_from_outside_is_not_ignored():
    def scaled(x):
        return x * factor

    @torch.keel.kernel
    def double(x):
        x[0] = scaled(x[0])

    factor, x = 2.0, torch.ones(1, device="keel")
    double(x, grid=1)
    factor = 3.0
    with pytest.raises(kl.KernelError, match="`factor` was 2.0 .* is now 3.0"):
        double(x, grid=1)
    factor = float("2")
    double(x, grid=1)
    assert x.item() == 4


def test_tuning_is_offered_each_choice_that_fits_the_device(monkeypatch):
    @torch.keel.kernel(group_size=(32, 2**20, 64), tune={"unroll": (1, 2)})
    def report(out, *, unroll):
        out[1], out[2] = kl.group_size(), unroll

    offered = []

    def choose_last(plan, key, sizes, variants, build):
        offered.append(variants)
        for each in variants:
            build(plan.trial(), each)
        build(plan, variants[-1])

    monkeypatch.setattr(Plan, "choose", choose_last)
    report(out := torch.zeros(3, device="keel"), grid=1)
    assert offered[0] == [(32, 1), (32, 2), (64, 1), (64, 2)] and out.tolist() == [0, 64, 2]
    report(out, grid=1, unroll=7)
    assert out.tolist() == [0, 64, 7]


def test_the_code_can_be_read_and_the_kernel_is_named_in_a_profile():
    out, x = torch.zeros(5, device="keel"), torch.ones(5, device="keel")
    source = affine.source(out, x, 2.0, None, grid=5)
    assert source.startswith("kernel affine") and re.search("load.*mul.*store", source, re.DOTALL) and not out.any()
    with torch.keel.profile() as profile:
        affine(out, x, 2.0, None, grid=5)
    assert [row.name for row in profile.rows()] == ["affine"]


def test_any_thread_may_launch():
    kernel = torch.keel.kernel(affine.__wrapped__)

    def work(number):
        x = torch.zeros(9 + number, device="keel")
        for _ in range(20):
            kernel(out := torch.empty_like(x), x, 1.0, torch.full_like(x, number), grid=len(x))
            x = out
        return x.unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[0], [20], [40], [60]]


def test_a_large_launch_is_right_however_it_is_sliced():
    x = torch.randn(200_000)
    affine(out := empty(len(x)), x.to("keel"), 2.0, None, grid=len(x))
    assert out.cpu().equal(2 * x)


def test_an_edited_kernel_is_not_taken_from_the_cache_on_disk(tmp_path):
    source = """import sys, torch, torch_keel
def helper(x): return x * int(sys.argv[1])
def scale(x): x[0] = helper(x[0])
torch.keel.kernel(scale)(x := torch.ones(1, device="keel"), grid=1)
print(torch.keel.elementwise(helper)(x).item())
"""
    printed = [python("-c", source, factor, KEEL_CACHE_DIR=str(tmp_path)).stdout for factor in (2, 3)]
    assert printed == ["4.0\n", "9.0\n"]
