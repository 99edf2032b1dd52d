"""WebGPU's process is killed in the middle of a step, and then its parent is."""

import os
import sys
import warnings

import psutil
import pytest
import torch

import torch_keel  # noqa: F401


def kill_child():
    for child in psutil.Process().children():
        child.kill()


def train(killed_at=None):
    torch.manual_seed(0)
    weights = torch.ones(50, device="keel", requires_grad=True)
    for step in range(6):
        loss = (weights * torch.rand(50, device="keel")).square().sum()
        if step == killed_at:
            kill_child()
        loss.backward()
        weights.data -= 0.1 * weights.grad
        loss.item()
    return weights.detach().cpu()


old = torch.ones(3, device="keel")
with pytest.raises(torch.keel.DeviceLostError, match="process ended with status"):
    train(killed_at=3)
with pytest.raises(torch.keel.DeviceLostError):
    old.cpu()

with torch.keel.configure(recover=True), warnings.catch_warnings(record=True) as caught:
    assert train().equal(train(killed_at=3))
assert any("restoring its tensors" in str(each.message) for each in caught)

(child,) = psutil.Process().children()
if hasattr(os, "fork") and not os.fork():  # a loader's worker, which outlives the parent
    sys.stdin.read()
    os._exit(0)
print(child.pid, flush=True)
sys.stdin.read()
