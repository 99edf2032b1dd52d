import pytest
import torch
import torch.nn.functional as F

from harness import same_as_cpu


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(), (9,), (2, 3, 4)])
def test_weights_and_ignored_targets(shape, reduction):
    scores = torch.randn(*shape[:1], 5, *shape[1:], requires_grad=True)
    same_as_cpu(F.nll_loss, scores, torch.randint(5, shape), torch.rand(5), ignore_index=2, reduction=reduction)


def test_many_samples():
    same_as_cpu(F.nll_loss, torch.randn(20_000, 3, requires_grad=True), torch.randint(3, (20_000,)))


def test_nothing_counted_gives_nan_and_no_gradient():
    same_as_cpu(F.nll_loss, torch.randn(3, 4, requires_grad=True), torch.full((3,), -100))
    same_as_cpu(F.nll_loss, torch.randn(0, 4), torch.zeros(0, dtype=torch.int64))


@pytest.mark.parametrize("bad", [4, -1, 2**32 + 1])
def test_a_bad_target_raises(bad):
    with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
        F.nll_loss(torch.randn(2, 4).to("keel"), torch.tensor([0, bad]).to("keel")).item()
