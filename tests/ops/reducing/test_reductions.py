import math

import pytest
import torch

from harness import same_as_cpu
from torch_keel.bridge.cache import forget_plans
from torch_keel.kernels.general import reduce

INF, NAN = math.inf, math.nan


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize("shape", [(3, 5), (2, 70_001), (20_000, 3), (300, 128)])
def test_every_way_to_share_out_rows(shape):
    same_as_cpu(
        lambda x: (x.sum(), x.sum(0), x.sum(1, keepdim=True), x.max(1), x.argmin(0)), whole(*shape), atol=0, rtol=0
    )


def test_axes_and_strides():
    x = whole(4, 6, 5, 7)[:, ::2].permute(2, 0, 3, 1)
    same_as_cpu(lambda x: (x.sum((0, 2)), x.mean((1, -1), True), x.amax((3, 0)), x.argmax(), x[0, 0].trace()), x)


def test_narrow_integers_sum_in_64_bits():
    octets = torch.randint(100, 256, (900,), dtype=torch.uint8)
    same_as_cpu(lambda x, m: (x.sum(), x.sum(dtype=torch.uint8), m.sum(), m.cumsum(0)), octets, octets > 120)
    same_as_cpu(lambda x: (x.sum(), x.prod(), x.aminmax()), torch.tensor([2**62, 1, -3]))


def test_halves_accumulate_in_float32():
    x = (torch.randint(2, (2, 4096)) * 1024).half()
    same_as_cpu(lambda x: (x.mean(1), x.std(1), x.norm(dim=1)), torch.cat([x, 1024 - x], 1))


def test_items_are_converted_before_they_are_summed():
    same_as_cpu(lambda x: (x.sum(dtype=torch.int64), x.sum(dtype=torch.bool)), torch.tensor([0.75, 0.75, -1.5]))


def test_a_mean_that_can_be_exact_is():
    same_as_cpu(lambda x: [x[:n].mean() for n in (3, 7, 41, 49)], torch.full((49,), 3.0), rtol=0, atol=0)


def test_nan_wins_and_so_does_the_first_of_equals():
    x = torch.tensor([[1, NAN, 5, NAN], [2, 7, 7, -INF], [-INF] * 4])
    same_as_cpu(lambda x: (x.max(1), x.argmin(1), x.amin(0), x.aminmax(dim=1), x.nansum(1), x.logsumexp(1)), x)


def test_truth():
    x = torch.tensor([[0, 0.5, NAN], [0, 0, 0]])
    same_as_cpu(lambda x: (x.any(1), x.all(), x.any(()), x.byte().any(), x.count_nonzero(1), (x > 0).max(1)), x)
    same_as_cpu(lambda x: (x.equal(x), x[1].equal(x[1].long()), x[1].equal(x[1:])), x)


def test_empty_and_0_dim():
    x = torch.empty(0, 3)
    same_as_cpu(lambda x: (x.sum(0), x.mean(0), x.prod(), x.all(0), x.amax(1), x.norm(), x.logsumexp(0)), x)
    same_as_cpu(lambda x: (x.sum(0), x.max(-1), x.argmax(), x.norm(), x.var(correction=0)), torch.tensor(-2.0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_statistics(dtype):
    x = torch.randn(5, 300, dtype=dtype, requires_grad=True)
    same_as_cpu(lambda x: (x.std(), *torch.var_mean(x, 1, correction=2), x.logsumexp(1), x.norm(dim=1)), x)


def test_variance_far_from_zero():
    same_as_cpu(torch.var, torch.randn(50_000) + 1e4, rtol=1e-3, atol=0)


@pytest.mark.parametrize("order", [0, 1, 2.5, -1, INF, -INF])
def test_norms(order):
    same_as_cpu(torch.linalg.vector_norm, whole(6, 9), order, 1)


def test_norm_of_one_huge_item():
    same_as_cpu(torch.linalg.vector_norm, torch.tensor([-1e30]))


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (IndexError, lambda x: x.sum(2)),
        (RuntimeError, lambda x: x.sum((0, 0))),
        (RuntimeError, lambda x: x.long().mean()),
        (IndexError, lambda x: x[:0].argmax(0)),
        (RuntimeError, lambda x: x[:0].max()),
    ],
)
def test_errors_are_the_cpus(kind, call):
    for device in ("cpu", "keel"):
        with pytest.raises(kind):
            call(torch.ones(2, 3, device=device))


@pytest.mark.parametrize("length", [520, 523])
def test_long_columns_are_reduced_several_abreast(monkeypatch, length):
    """Under the limits of a GPU. A column far from zero would lose its variance to a careless formula."""
    monkeypatch.setattr(reduce, "_LONG_COLUMN", 2)
    forget_plans()
    x = torch.randn(length, 3, 12) + 100
    x[7, 0, 1], x[:, 1, 2] = NAN, 3.3
    same_as_cpu(lambda x: (x.sum(0), *x[:, :, 4:].max(0), *torch.var_mean(x, 0)), x)
    forget_plans()
