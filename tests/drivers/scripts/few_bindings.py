"""WebGPU with four bindings of 2 MiB: tensors are paged, spilled, and in more slabs than a launch can bind."""

from dataclasses import replace

import pytest
import torch

import torch_keel  # noqa: F401
from torch_keel.drivers.limits import limits_of
from torch_keel.runtime import devices


def few_bindings(adapter):
    adapter = replace(adapter, bindings=4, max_allocation=2**21)
    return adapter, replace(limits_of(adapter), checked=True)


def same(function, *tensors):
    got, wanted = function(*(each.to("keel") for each in tensors)), function(*(each.clone() for each in tensors))
    torch.testing.assert_close(got.cpu(), wanted)


def over_many_slabs(*parts):
    corners = [each[-1, 1:].view(torch.uint8)[1:] for each in parts]
    torch._foreach_add_(corners, 3)
    return torch.cat([each[-2:].view(torch.uint8).flatten() for each in parts])


def ragged_copies(x):
    for start, end in ((1, 2), (3, 6), (5, 22), (8, 11), (2**20 - 3, 2**21 + 2)):
        x[start:end] = torch.arange(start, end).to(torch.uint8)
        assert x[start:end].cpu().equal(torch.arange(start, end).to(torch.uint8))
    return x


def fused(*xs):
    return torch.compile(lambda *xs: sum(xs) * 2)(*xs) if xs[0].is_keel else sum(xs) * 2


devices.configure = few_bindings
torch.manual_seed(0)
same(over_many_slabs, *(torch.randint(2**30, (4000, 100), dtype=torch.int32) for _ in range(9)))
same(lambda x, y: x.add_(y.flip(0)), torch.randn(700_001), torch.randn(700_001))
same(ragged_copies, torch.ones(2**21 + 9, dtype=torch.uint8))
same(fused, *torch.randn(6, 50))

torch.keel.empty_cache()
with torch.keel.configure(memory_limit="6M"), pytest.warns(UserWarning, match="is full"):
    held = [torch.full((400_000,), float(i), device="keel") for i in range(8)]
    assert [(each + 1).max().item() for each in held] == list(range(1, 9))
    assert torch.keel.memory_stats()["spilled"]

with pytest.raises(RuntimeError, match="4 bindings of"):
    torch.ones(2**22, device="keel")[:: 2**20].sum().item()
assert torch.ones(3, device="keel").sum().item() == 3
