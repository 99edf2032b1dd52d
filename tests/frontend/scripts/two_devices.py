"""One process with two devices."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_keel  # noqa: F401

assert torch.keel.device_count() == 2
torch.manual_seed(0)
x, model = torch.randn(6, 4), nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
model(x).square().sum().backward()


def assert_same_gradients(twin):
    torch.testing.assert_close([p.grad.cpu() for p in twin.parameters()], [p.grad for p in model.parameters()])


def bare_names():
    made = [x.to("keel"), x.keel(), torch.empty(1, device="keel"), torch.tensor([1], device="keel")]
    made += [torch.as_tensor(x, device="keel"), nn.Linear(1, 1).to("keel").weight, torch.Generator("keel")]
    return {thing.device.index for thing in made}


# The current device is each thread's own.
with torch.keel.device(1):
    assert bare_names() == {1} and torch.accelerator.current_device_index() == 1
    assert ThreadPoolExecutor().submit(bare_names).result() == {0}
assert bare_names() == {0}

with pytest.raises(RuntimeError, match="keel:0 and keel:1"):
    x.to("keel:0") + x.to("keel:1")

# One graph spans both devices.
split = copy.deepcopy(model)
split[2].to("keel:1")(split[:2].to("keel:0")(x.to("keel:0")).to("keel:1")).square().sum().backward()
assert_same_gradients(split)

parallel = nn.DataParallel(copy.deepcopy(model).to("keel"))
for batch in (x, x.to("keel:1")):
    parallel.zero_grad()
    parallel(batch).square().sum().backward()
    assert_same_gradients(parallel)
with torch.autocast("keel", torch.bfloat16):
    assert parallel(x).dtype == torch.bfloat16


def train(number):
    torch.keel.set_device(number % 2)
    twin = copy.deepcopy(model).to("keel")
    optimizer = torch.optim.SGD(twin.parameters(), 0.01)
    for _ in range(10):
        optimizer.zero_grad()
        twin((x + number).to("keel")).square().sum().backward()
        optimizer.step()
    return [p.tolist() for p in twin.parameters()]


# Four threads get, bit for bit, what each gets alone.
assert list(ThreadPoolExecutor(4).map(train, range(4))) == list(ThreadPoolExecutor(1).map(train, range(4)))
