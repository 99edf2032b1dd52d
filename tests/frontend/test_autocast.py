import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_keel.frontend import autocast, dispatcher


def test_every_op_that_cuda_casts_is_listed():
    listed = autocast.LOWER_PRECISION + autocast.FLOAT32 + autocast.FLOAT32_UNLESS_TOLD + autocast.WIDEST
    cudas = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    # Named-tensor overloads call the plain ones.
    wanted = {name[6:] for name in cudas if name.startswith("aten::") and not re.search("(?i)cudnn|name", name)}
    assert wanted - set(listed) == set()
    assert all(dispatcher.overload(name) for name in listed + autocast.RECURRENT)


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_policies(low):
    x = torch.randn(4, 4)
    full, half = x.to("keel"), x.to(low).to("keel")
    with torch.autocast("keel", low):
        product = full @ full
        assert product.dtype == half.relu().dtype == half.sum(dtype=low).dtype == half.atan2(half).dtype == low
        assert half.exp().dtype == half.softmax(0).dtype == half.sum().dtype == half.atan2(full).dtype == torch.float32
        assert (x @ x).dtype == torch.float32
        with torch.autocast("keel", enabled=False):
            assert (full @ full).dtype == torch.float32
    torch.testing.assert_close(product.cpu(), x.to(low) @ x.to(low))


def test_a_weight_is_cast_once_but_never_stale():
    weight, x = nn.Parameter(torch.ones(1, 2).to("keel")), torch.ones(1, 2).to("keel")
    with torch.autocast("keel"):
        with torch.no_grad():
            F.linear(x, weight)
        casts = [torch.mm(x.t(), weight).grad_fn.next_functions[1][0] for _ in range(2)]
        assert casts[0] is casts[1] is not None
        with torch.no_grad():
            weight += 1
        assert F.linear(x, weight).item() == 4
    weight.data += 1
    with torch.autocast("keel"):
        F.linear(x, weight).backward()
        assert F.linear(x, weight).item() == 6
    assert weight.grad.dtype == torch.float32 and weight.grad.tolist() == [[1, 1]]


def test_grad_scaler_skips_an_overflow_and_then_steps():
    weight, x = nn.Parameter(torch.ones(1, 2).to("keel")), torch.ones(1, 2).to("keel")
    optimizer, scaler = torch.optim.SGD([weight], 0.5), torch.keel.amp.GradScaler(2.0**16)
    history = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.keel.amp.autocast():
            loss = F.linear(x, weight).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append((scaler.get_scale(), weight.tolist()))
    assert history == [(2.0**15, [[1, 1]]), (2.0**15, [[0.5, 0.5]])]
