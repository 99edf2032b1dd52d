"""Work follows the data, not a stride, a padding, a dilation or a window that touches none."""

import random

import pytest
import torch
import torch.nn.functional as F

from harness import same_as_cpu
from torch_keel.bridge.cache import forget_plans
from torch_keel.kernels.convolution import methods

LOOSE = {"rtol": 1e-4, "atol": 5e-4}


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("convolve", "shapes", "options"),
    [
        (F.conv_transpose2d, [(1, 1, 2, 2), (1, 1, 3, 3), (1,)], {"stride": 200}),
        (F.conv_transpose2d, [(1, 2, 2, 3), (2, 2, 40, 40), (2,)], {"stride": 20, "padding": 7}),
        (F.conv_transpose3d, [(1, 1, 2, 2, 2), (1, 1, 1, 2, 1)], {"stride": 30}),
        (F.conv2d, [(1, 1, 210, 210), (1, 1, 2, 2)], {"stride": 200}),
    ],
)
def test_convolution_with_a_long_stride(launches, convolve, shapes, options):
    same_as_cpu(convolve, *leaves(*shapes), **options, **LOOSE)
    assert len(launches) < 16


@pytest.mark.parametrize("made", [1, 6])
def test_positions_past_32_bits(launches, made):
    def convolve(x, weight):
        # Whatever the distance, output p sees the input with tap 2 - p alone. The CPU cannot pad so far.
        far = 2**32 if x.device.type == "keel" else 8
        return F.conv1d(x, weight, stride=far, padding=2 * far, dilation=far)

    same_as_cpu(convolve, *leaves((2, 3, 4), (made, 3, 3)), **LOOSE)


@pytest.mark.parametrize(
    ("pool", "image", "options"),
    [
        (F.max_pool2d, (4, 5), {"kernel_size": 2**16, "stride": 1, "padding": 2**15, "return_indices": True}),
        (F.avg_pool2d, (4, 5), {"kernel_size": 2**16, "stride": 2, "padding": 2**15, "count_include_pad": False}),
        (F.max_pool2d, (200, 200), {"kernel_size": 200, "stride": 1}),
        (F.avg_pool2d, (200, 200), {"kernel_size": 199, "stride": 1}),
        (F.max_pool2d, (200, 200), {"kernel_size": 2, "stride": 1, "dilation": 100}),
        (F.unfold, (200, 200), {"kernel_size": 2, "dilation": 100}),
    ],
)
def test_windows_that_are_far_larger_than_their_work(launches, pool, image, options):
    same_as_cpu(pool, *leaves((1, 1, *image)), **options)
    assert len(launches) < 8


def test_the_mean_of_over_four_billion(launches):
    def mean(x):
        return F.avg_pool2d(x, 2**16, padding=2**15) * 2.0**32

    x = torch.randn(1, 4, 4).to("keel").requires_grad_()
    torch.testing.assert_close(mean(x).cpu().squeeze(), x.cpu().sum())
    assert torch.autograd.grad(mean(x).sum(), x)[0].cpu().equal(torch.ones(1, 4, 4))


def test_ctc_does_not_step_through_times_that_no_sample_has(launches):
    targets = torch.tensor([[1, 2]])
    same_as_cpu(F.ctc_loss, torch.randn(2**16, 1, 3), targets, [5], [2])
    assert len(launches) < 16


@pytest.mark.parametrize("seed", range(4))
def test_random_geometry(monkeypatch, seed):
    pick = random.Random(seed).randint
    taps, stride, dilation = ([pick(1, most) for _ in range(2)] for most in (6, 4, 3))
    padding = [pick(0, length // 2) for length in taps]
    space = [max((t - 1) * d + 1 - 2 * p, d) + pick(0, 6) for t, d, p in zip(taps, dilation, padding)]
    x, weight = leaves((2, 2, *space), (2, 1, *taps))
    same_as_cpu(F.max_pool2d, x, taps, stride, padding, dilation, bool(seed % 2))
    same_as_cpu(F.avg_pool2d, x, taps, stride, padding, bool(seed % 2), bool(seed // 2 % 2))
    same_as_cpu(F.unfold, x, taps, dilation, padding, stride)
    for most in (methods._MANY_PHASES, 0):  # a convolution for each phase, and then one gather
        monkeypatch.setattr(methods, "_MANY_PHASES", most)
        same_as_cpu(lambda x: F.conv2d(x, weight.to(x.device), None, stride, padding, dilation, 2), x, **LOOSE)
        forget_plans()
