import pytest
import torch

from harness import same_as_cpu


@pytest.mark.parametrize("op", ["sum", "mean", "max", "prod"])
def test_lengths_and_gradients(op):
    data = torch.randint(-2, 3, (2, 7, 3)).float().requires_grad_()
    same_as_cpu(torch.segment_reduce, data, op, lengths=torch.tensor([[3, 0, 4], [1, 1, 5]]), axis=1, initial=1)


def test_segments_of_very_different_lengths():
    offsets = torch.tensor([0, 3, 3, 256, 1024, 1030, 140_000, 140_300])
    same_as_cpu(
        torch.segment_reduce, torch.randint(-3, 4, (140_300, 2)).float(), "sum", offsets=offsets, rtol=0, atol=0
    )


@pytest.mark.parametrize("lengths", [[2, 1], [2, 9], [5, -1]])
def test_lengths_that_do_not_fit(lengths):
    with pytest.raises(RuntimeError, match="segment_reduce"):
        torch.segment_reduce(torch.ones(4).to("keel"), "sum", lengths=torch.tensor(lengths).to("keel")).cpu()
