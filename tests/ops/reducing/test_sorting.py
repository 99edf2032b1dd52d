import math

import pytest
import torch

from harness import same_as_cpu

INF, NAN = math.inf, math.nan
SHAPES = [(3, 7), (45, 100), (2, 1000), (2, 9001)]  # by counting, rows that share a tile, a tile each, and passes


def with_ties(*shape):
    x = (torch.randn(shape) * 30).round() / 7
    special = torch.tensor([NAN, -NAN, INF, -INF, 0.0, -0.0])
    x[0, torch.randperm(shape[-1])[:6]] = special
    return x


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("descending", [False, True])
def test_sort_is_stable_and_keeps_every_bit(shape, descending):
    x = with_ties(*shape)
    values, indices = x.to("keel").sort(descending=descending)
    assert indices.cpu().equal(x.argsort(stable=True, descending=descending))
    assert values.cpu().view(torch.int32).equal(x.view(torch.int32).gather(1, indices.cpu()))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.half, torch.bfloat16, torch.float64])
def test_dtypes(dtype):
    x = with_ties(2, 300) if dtype.is_floating_point else torch.randint(-(2**15), 2**15, (2, 300))
    same_as_cpu(torch.sort, (x > 0 if dtype is torch.bool else x).to(dtype), stable=True)


@pytest.mark.parametrize("length", [500, 5000])
def test_all_64_bits_count(length):
    x = torch.randint(-(2**63), 2**63 - 1, (length,))
    x[:4] = torch.tensor([2**63 - 1, -(2**63), 1, 0])
    same_as_cpu(lambda x: (x.sort(), x.topk(3), x.median()), x)


def test_other_axes_and_strides():
    x = torch.randn(70, 4, 6, requires_grad=True)
    same_as_cpu(lambda x: (x.sort(0), x.permute(2, 0, 1).sort(0), x[:, ::2].argsort(1)), x, strides=True)


@pytest.mark.parametrize("count", [0, 1, 17, 1025, 5000])
def test_topk_of_any_size(count):
    x = (torch.randperm(10_000) + 1).float().view(2, 5000)
    same_as_cpu(lambda x: (x.topk(count), x.topk(count, largest=False)), x)


def test_topk_takes_the_first_of_equals():
    x = with_ties(2, 9001).round()
    indices = x.to("keel").topk(300)[1]
    assert indices.cpu().equal(x.argsort(stable=True, descending=True)[:, :300])


@pytest.mark.parametrize("shape", [(3, 8), (2, 9001)])
def test_ranks(shape):
    x = with_ties(*shape)
    same_as_cpu(lambda x: (x.median(1), x.nanmedian(1, True), x.nanmedian(), x.median(), x.kthvalue(5)[0]), x)


def test_mode_is_the_smallest_of_the_most_frequent():
    same_as_cpu(lambda x: (x.mode(), x.mode(0, True)), torch.randint(4, (9, 12)))
    same_as_cpu(lambda x: x.mode()[0], torch.randint(50, (2, 9001)))


def test_empty_and_0_dim():
    same_as_cpu(lambda x: (x.sort(), x.topk(1), x.kthvalue(1), x.median(0), x.mode()), torch.tensor(2.0))
    same_as_cpu(lambda x: (x.sort(0), x.topk(2), x.median(), x.median(1), x.mode()), torch.empty(0, 3))


def test_a_rank_out_of_range():
    for call in (torch.topk, torch.kthvalue):
        with pytest.raises(RuntimeError, match="out of range"):
            call(torch.ones(3, device="keel"), 4)
