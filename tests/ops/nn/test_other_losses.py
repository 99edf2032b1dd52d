import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from harness import same_as_cpu

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def scores(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_pointwise_losses(reduction):
    x, y, weight = scores(5, 7), torch.rand(5, 7), torch.rand(7)
    same_as_cpu(F.smooth_l1_loss, x, y, reduction=reduction, beta=0.7)
    same_as_cpu(F.huber_loss, x, y, reduction=reduction, delta=0.7)
    same_as_cpu(F.binary_cross_entropy, torch.rand(5, 7, requires_grad=True), y, weight, reduction=reduction)
    same_as_cpu(F.binary_cross_entropy_with_logits, x, y, weight, reduction=reduction, pos_weight=weight)


def test_a_probability_above_one_raises():
    x = torch.tensor([0.5, 1.5], device="keel")
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        F.binary_cross_entropy(x, x / 2).item()


def test_margin_losses():
    same_as_cpu(F.multi_margin_loss, scores(4, 5), torch.tensor([0, 4, 2, 2]), 2, 0.8, torch.rand(5))
    labels = torch.tensor([[3, 0, -1, 1], [2, 2, 1, -1], [-1, 0, 0, 0]])
    same_as_cpu(F.multilabel_margin_loss, scores(3, 4), labels)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_with_repeated_empty_and_impossible_targets(zero_infinity):
    targets = torch.tensor([[1, 1, 2, 3], [4, 2, 0, 0], [0, 0, 0, 0], [2, 2, 2, 2]])
    log_probs = scores(12, 4, 5).log_softmax(2).detach().requires_grad_()
    same_as_cpu(F.ctc_loss, log_probs, targets, (12, 7, 5, 6), (4, 2, 0, 4), 0, "none", zero_infinity, **CLOSE)


def test_ctc_of_more_states_than_a_workgroup_and_more_times_than_a_launch():
    log_probs = scores(700, 1, 6).log_softmax(2).detach().requires_grad_()
    same_as_cpu(F.ctc_loss, log_probs, torch.randint(1, 6, (150,)), (700,), (150,), **CLOSE)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, float("inf")])
def test_distances(p):
    same_as_cpu(torch.cdist, scores(2, 1, 5, 3), scores(3, 4, 3), p, **CLOSE)
    same_as_cpu(F.pdist, scores(9, 3), p, **CLOSE)


def test_a_masked_load_of_a_wild_index_is_not_made_by_the_plain_lowering():
    program = """if True:
        import torch, torch_keel
        scores, target = torch.ones(3, device="keel"), torch.tensor([0, 0x3EE3DAB0], device="keel")[0]
        assert torch.nn.functional.nll_loss(scores, target, scores).item() == -1
    """
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )


@pytest.mark.parametrize("loss", [F.mse_loss, F.smooth_l1_loss])
def test_a_target_of_another_dtype(loss):
    same_as_cpu(lambda x, y: (loss(x, y), loss(x, y, reduction="none")), torch.randn(5, 3), torch.randint(9, (5, 3)))


def test_a_direct_call_of_a_distances_gradient_checks_its_shapes():
    x = torch.ones(4, 4).to("keel")
    with pytest.raises(RuntimeError, match="are not the distances"):
        torch.ops.aten._pdist_backward(x, x, 2.0, x)
    with pytest.raises(RuntimeError, match="are not the distances"):
        torch.ops.aten._cdist_backward(x[:3], x, x, 2.0, x)
