import pytest
import torch
import torch.nn.functional as F

from harness import same_as_cpu


@pytest.mark.parametrize("count", [5, 3000])
def test_embedding(either_path, count):
    weight, words = torch.randn(300, 8, requires_grad=True), torch.randint(min(count, 300), (3, count))
    same_as_cpu(F.embedding, words, weight, padding_idx=1, scale_grad_by_freq=count == 5, rtol=1e-4, atol=1e-4)


def test_max_norm_shrinks_each_row_once():
    same_as_cpu(F.embedding, torch.tensor([[1, 3, 1], [1, 0, 3]]), torch.randn(5, 4), max_norm=1.5)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_that_are_empty_short_and_long(mode):
    weight, words = torch.randn(50, 6, requires_grad=True), torch.randint(50, (1500,))
    offsets = torch.tensor([0, 0, 3, 4, 1400, 1500])
    words[3] = 7
    options = {"mode": mode, "padding_idx": 7, "include_last_offset": mode == "mean"}
    same_as_cpu(F.embedding_bag, words, weight, offsets, **options, rtol=1e-4, atol=1e-4)


def test_weighted_bags():
    weight, scales = torch.randn(9, 40, requires_grad=True), torch.randn(4, 3, requires_grad=True)
    same_as_cpu(F.embedding_bag, torch.randint(9, (4, 3)), weight, mode="sum", per_sample_weights=scales)


@pytest.mark.parametrize(("words", "offsets"), [([0, 9], [0]), ([0, 1], [1]), ([0, 1], [0, 2, 1]), ([0, 1], [0, 5])])
def test_bad_bags(words, offsets):
    with pytest.raises(RuntimeError, match="embedding_bag"):
        F.embedding_bag(
            torch.tensor(words).to("keel"), torch.ones(3, 2).to("keel"), torch.tensor(offsets).to("keel")
        ).cpu()
