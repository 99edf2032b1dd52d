import pytest
import torch
import torch.nn.functional as F

from harness import same_as_cpu


@pytest.mark.parametrize("options", [(2,), (3, 2, 1, 1, True), (6, 1, 2, 2)])
def test_max_pool(options):
    x = torch.randint(5, (2, 3, 13, 12)).float()  # with many ties
    x[0, 0, :2, :2], x[1, 1] = torch.nan, -torch.inf
    same_as_cpu(lambda x: F.max_pool2d(x, *options, return_indices=True), x.requires_grad_())


@pytest.mark.parametrize("options", [(3, 2, 1, True, True), (3, 2, 1, True, False), (7, 3, 0, False, True, 5)])
def test_average_pool(options):
    same_as_cpu(lambda x: F.avg_pool2d(x, *options), torch.randn(2, 3, 12, 11, requires_grad=True))


@pytest.mark.parametrize("size", [(3, 5), (20, 4)])
def test_adaptive_average_pool(size):
    same_as_cpu(F.adaptive_avg_pool2d, torch.randn(2, 3, 12, 11, requires_grad=True), size)


def test_other_ranks_and_layouts():
    same_as_cpu(lambda x: F.max_pool3d(x, 2), torch.randn(2, 5, 4, 6, requires_grad=True))
    x = torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    same_as_cpu(lambda x: F.max_pool2d(x, 2), x, strides=True)


def test_a_window_larger_than_the_image_is_refused():
    with pytest.raises(RuntimeError, match="too small"):
        F.max_pool2d(torch.ones(1, 2, 2, device="keel"), 3)
