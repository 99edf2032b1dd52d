import math

import pytest
import torch

from harness import same_as_cpu

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("shape", [(3, 5), (100_003,), (2, 40_000), (9000, 5), (70, 300)])
def test_every_way_to_share_out_rows(shape):
    x = torch.randint(-3, 4, shape).float()
    same_as_cpu(lambda x: (x.cumsum(0), x.cumsum(-1)), x, rtol=0, atol=0)


def test_extremes_take_the_last_of_equals_and_keep_nan():
    x = torch.randint(0, 50, (2, 9000)).float()
    x[1, 5000] = x[1, 7000] = NAN
    x[0, :40] = -INF
    same_as_cpu(lambda x: (x.cummax(1), x[:, :7].cummin(0), (x[:, :7] > 9).cummax(1)), x)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bfloat16, torch.float64, torch.complex64])
def test_dtypes(dtype):
    x = torch.randint(1, 3, (3, 4, 6)).to(dtype).permute(2, 0, 1)
    same_as_cpu(lambda x: (x.cumsum(1), x.cumprod(0)), x)


def test_a_part_of_a_product_may_overflow_where_no_prefix_does():
    x = torch.ones(2, 3000)
    x[0, 0], x[0, 100:110] = 0, 1e30
    x[1, 0], x[1, 1024:1026], x[1, 2000] = 1e-30, 1e30, -INF
    same_as_cpu(lambda x: x.cumprod(1), x, rtol=1e-5, atol=0)


def test_logcumsumexp():
    x = torch.randn(3, 2000) * 100
    x[0, :50], x[1, 70:72], x[2, 90] = -INF, INF, NAN
    same_as_cpu(lambda x: x.logcumsumexp(1), x)


def test_gradients_in_place_and_out():
    x = torch.tensor([[2.0, 0, 3], [1, 4, 0]], requires_grad=True)
    same_as_cpu(lambda x: (x.cumsum(1), x.cumprod(1), x.cummax(0)[0]), x)
    same_as_cpu(lambda x, i: (x.cumsum_(0), torch.cummax(x, 1, out=(x * 0, i))), x.detach(), torch.zeros(2, 3).long())


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0)])
def test_empty_and_0_dim(shape):
    same_as_cpu(lambda x: (x.cumsum(0), x.cummax(-1)), torch.ones(shape))


@pytest.mark.parametrize("length", [4, 300])
def test_a_nan_stays_in_logcumsumexp(length):
    x = torch.randn(4, length)
    x[0, 0] = x[1:, 1] = math.nan
    x[2, 0], x[3, 2] = -math.inf, math.inf
    same_as_cpu(lambda x: x.logcumsumexp(1), x)
