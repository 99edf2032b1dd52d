"""Under autocast a layer casts its own parameters. That must give just what casting them first does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

LAYERS = {
    "linear": lambda: (nn.Linear(6, 6), (2, 3, 6)),
    "no bias": lambda: (nn.Linear(6, 6, bias=False), (6,)),
    "conv2d": lambda: (nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last), (2, 4, 5, 5)),
    "conv3d": lambda: (nn.Conv3d(4, 4, 1, groups=2, bias=False), (1, 4, 2, 2, 2)),
    "no batch": lambda: (nn.Conv2d(4, 4, 1), (4, 3, 3)),
}


def once(layer, x):
    return layer(x).float().square().sum()


def penalty(layer, x):
    return torch.autograd.grad(once(layer, layer(x)), x, create_graph=True)[0].square().sum()


def batched(layer, x):
    y = layer(x)
    return torch.autograd.grad(y, x, torch.ones(2, *y.shape).to(y), is_grads_batched=True, create_graph=True)[0].sum()


def changed_before_backward(layer, x):
    loss = once(layer, x)
    layer.weight.detach().mul_(2)
    return loss


USES = [once, penalty, batched, changed_before_backward, lambda *given: checkpoint(once, *given, use_reentrant=False)]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients_are_the_cpus(name, use):
    layer, shape = LAYERS[name]()
    x, found = torch.randn(shape), []
    for device in ("keel", "cpu"):
        mine, given = copy.deepcopy(layer).to(device), x.to(device, copy=True).requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            loss = use(mine, given)
        loss.backward()
        found.append([loss, *(torch.zeros_like(p) if p.grad is None else p.grad for p in (given, *mine.parameters()))])
        assert mine.weight.grad.stride() == mine.weight.stride()
    for ours, theirs in zip(*found):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0.03, atol=0.02 * theirs.abs().max().item())


def test_the_bits_are_those_of_separate_casts_and_a_shared_weight_is_cast_once():
    layer, x = nn.Linear(8, 8).to("keel"), torch.randn(4, 8).to("keel", torch.float16)
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.data_ptr()) or t, lambda t: t):
        with torch.autocast("keel"):
            ours, _ = layer(x), layer(x)
    theirs = F.linear(x, layer.weight.half(), layer.bias.half())
    got, want = (torch.autograd.grad(y, list(layer.parameters()), torch.full_like(y, 3e4)) for y in (ours, theirs))
    assert len(saved) == 2 and ours.equal(theirs) and want[1].isinf().all()
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(2, 3, 5, 5), (2, 4, 1, 1), (5, 5)])
def test_bad_shapes_raise(shape):
    with pytest.raises(RuntimeError), torch.autocast("keel"):
        nn.Conv2d(4, 4, 3).to("keel")(torch.zeros(shape, device="keel"))
