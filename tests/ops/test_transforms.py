"""Ways of differentiating, other than one backward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.utils.checkpoint import checkpoint

from harness import same_as_cpu

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def network(weights, x):
    hidden = F.max_pool2d(F.conv2d(x, weights["filters"], padding=1).tanh(), 2).flatten(1)
    return F.linear(F.gelu(F.layer_norm(hidden, [8])), weights["out"]).log_softmax(1)


def arguments(requires_grad=False):
    weights = {"filters": torch.randn(2, 1, 3, 3), "out": torch.randn(3, 8)}
    return {name: w.requires_grad_(requires_grad) for name, w in weights.items()}, torch.randn(4, 1, 4, 4)


def test_gradient_penalty():
    def penalty(weights, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(network(weights, x)[:, 0].sum(), x, create_graph=True)[0].square().sum()

    same_as_cpu(penalty, *arguments(requires_grad=True), rtol=1e-3, atol=1e-3)


def test_gradients_for_each_sample():
    def loss(weights, x):
        return network(weights, x[None])[0, 1]

    same_as_cpu(func.vmap(func.grad(loss), (None, 0)), *arguments(), **CLOSE)


def test_forward_mode_and_hessians():
    same_as_cpu(lambda w, x: func.jvp(lambda x: network(w, x), (x,), (x.flip(0),)), *arguments(), **CLOSE)
    same_as_cpu(func.hessian(lambda x, a: (a @ x).sin().sum()), torch.randn(3), torch.randn(2, 3), **CLOSE)


def test_functionalize():
    def update(x):
        y = x.clone()
        y[1:].mul_(2)
        return y.t().add_(1)

    same_as_cpu(func.functionalize(update), torch.randn(3, 2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_same_dropout(reentrant):
    x = torch.ones(1000, device="keel", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=reentrant)
    y.sum().backward()
    assert 0 < y.count_nonzero() < 1000
    assert torch.equal(x.grad, 2 * y)
