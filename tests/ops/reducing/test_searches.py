"""searchsorted, isin, unique and histograms."""

import math

import pytest
import torch

from harness import same_as_cpu


@pytest.mark.parametrize("right", [False, True])
def test_searchsorted(right):
    bounds, order = torch.randint(20, (3, 50)).float().sort()
    values = torch.randint(-2, 22, (3, 9)).float()
    values[0, 0] = math.nan
    shuffled = torch.empty_like(bounds).scatter_(1, order, bounds)
    same_as_cpu(torch.searchsorted, bounds, values, right=right)
    same_as_cpu(torch.searchsorted, shuffled, values, right=right, sorter=order, out_int32=True)
    same_as_cpu(lambda x, b: (torch.bucketize(x, b, right=right), torch.searchsorted(b, 4.5)), values, bounds[0].long())


@pytest.mark.parametrize("count", [0, 5, 200])
def test_isin(count):
    x, members = torch.randint(300, (7, 30)), torch.randint(300, (count,))
    same_as_cpu(
        lambda x, m: (torch.isin(x, m), torch.isin(x, m, invert=True), torch.isin(7, m), torch.isin(x, 7)), x, members
    )


@pytest.mark.parametrize("shape", [(), (0, 2), (6, 7), (5000,)])
def test_unique_values(shape):
    x = torch.randint(9, shape).float()
    same_as_cpu(torch.unique, x, return_inverse=True, return_counts=True)
    same_as_cpu(torch.unique_consecutive, x, return_inverse=True, return_counts=True)


@pytest.mark.parametrize("span", [1, 300, 2**32, 2**33])
def test_many_unique_integers(span):
    x = torch.randint(span, (2**16,)) - 2**40
    same_as_cpu(torch.unique, x, return_inverse=True)


def test_no_nan_equals_another():
    same_as_cpu(torch.unique, torch.tensor([math.nan, 1, math.nan, 1]), return_counts=True)


@pytest.mark.parametrize("dim", [0, -1])
def test_unique_slices(dim):
    x = torch.randint(2, (40, 5)).movedim(0, dim)
    same_as_cpu(torch.unique, x, dim=dim, return_inverse=True, return_counts=True)
    same_as_cpu(torch.unique_consecutive, x, dim=dim, return_inverse=True, return_counts=True)


@pytest.mark.parametrize("bins", [1, 300, 6000])
def test_bincount(bins):
    x = torch.randint(bins, (20_000,))
    same_as_cpu(lambda x, w: (x.bincount(minlength=5), x.bincount(w)), x, torch.randint(4, x.shape).float())
    with pytest.raises(RuntimeError, match="non-negative"):
        torch.tensor([1, -1]).to("keel").bincount()


def test_values_on_an_edge_go_where_the_cpu_puts_them():
    x = torch.arange(-10, 111) / 100
    same_as_cpu(lambda x: (x.histc(10, 0, 1), x.histc(7), x[:1].histc(3)), x)
    same_as_cpu(torch.histogram, x, x[10::9], weight=torch.rand(121), density=True)


def test_histc_counts_integers_as_cuda_does():
    x = torch.randint(-1, 9, (500,), dtype=torch.int32)
    assert x.to("keel").histc(8, 0, 7).cpu().equal(x.float().histc(8, 0, 7).int())


def test_histogramdd():
    same_as_cpu(torch.histogramdd, torch.randn(4, 50, 2), [3, 4], density=True)


def test_histc_of_one_large_value():
    assert torch.full((2,), 1e10, device="keel").histc(5).tolist() == [0, 0, 2, 0, 0]
