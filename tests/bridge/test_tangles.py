"""An op that writes over its own inputs, or one place twice, gives the CPU's values or the CPU's refusal."""

import pytest
import torch

from harness import outcome_on_both
from torch_keel.bridge import tangles


def ramp(device, count=6):
    return torch.arange(1.0, count + 1, device=device)


def expanded(device, dtype=None):
    return torch.zeros(1, dtype=dtype, device=device).expand(6)


REFUSED = {
    "add_": lambda d: expanded(d).add_(1),
    "copy_": lambda d: expanded(d).copy_(ramp(d)),
    "linspace": lambda d: torch.linspace(1, 10, 6, out=expanded(d)),
    "neg of a neighbour": lambda d: torch.neg((x := ramp(d))[1:], out=x[:-1]),
    "neg of a large neighbour": lambda d: torch.neg((x := ramp(d, 9000))[1:], out=x[:-1]),
    "cat": lambda d: torch.cat([x := ramp(d)], out=x),
    "index_select": lambda d: torch.index_select(x := ramp(d), 0, x.long() - 1, out=x),
    "index_add_": lambda d: (x := ramp(d)).index_add_(0, x.long() - 1, x),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_cpus_refusal_is_given_even_with_the_fallback_off(name):
    assert outcome_on_both(REFUSED[name]) is RuntimeError


ON_THE_DEVICE = {
    "masked_fill_ of an expanded tensor": lambda d: expanded(d).masked_fill_(ramp(d) == 3, 1),
    "masked_fill_ that fills nothing": lambda d: expanded(d).masked_fill_(ramp(d) == 9, 1),
    "index_fill_ of an expanded tensor": lambda d: expanded(d).index_fill_(0, ramp(d, 2).long(), 5),
    "fill_ of an expanded tensor": lambda d: expanded(d).fill_(2),
    "fill_ from its own element": lambda d: (x := ramp(d)).fill_(x[2]),
    "cumsum over its input": lambda d: torch.cumsum(x := ramp(d), 0, out=x),
    "sort over its input": lambda d: torch.sort(x := -ramp(d), out=(x, x.long()))[0],
    "neg into the other half": lambda d: torch.neg((x := ramp(d))[3:], out=x[:3]),
    "neg into the gaps": lambda d: torch.neg((x := ramp(d))[::2], out=x[1::2]),
}


@pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors")
@pytest.mark.parametrize("name", ON_THE_DEVICE)
def test_an_overlap_that_cannot_matter_needs_no_fallback(name):
    assert isinstance(outcome_on_both(ON_THE_DEVICE[name]), list)


IN_THE_CPUS_ORDER = {
    "add_ to windows": lambda d: ramp(d).unfold(0, 3, 1).add_(1),
    "masked_scatter_ from itself": lambda d: (x := ramp(d)).masked_scatter_(x > 1, x),
    "tril one place on": lambda d: torch.tril((x := ramp(d, 10))[:9].view(3, 3), out=x[1:].view(3, 3)),
}


@pytest.mark.parametrize("name", IN_THE_CPUS_ORDER)
def test_a_result_that_depends_on_the_order_of_writing_comes_from_the_cpu(name):
    with pytest.raises(NotImplementedError, match="memory.*fallback is off"):
        IN_THE_CPUS_ORDER[name]("keel")
    with torch.keel.configure(fallback="allow"):
        assert isinstance(outcome_on_both(IN_THE_CPUS_ORDER[name]), list)


def test_tensors_that_are_apart_need_no_trial(monkeypatch):
    monkeypatch.delattr(tangles, "by_name")
    x = ramp("keel")
    assert torch.cumsum(x, 0, out=torch.empty_like(x))[-1] == 21


def test_made_up_indices_are_not_given_to_a_kernel_that_trusts_them():
    indices = torch.zeros(2, 2, 2, 2, dtype=torch.int64, device="keel")
    with pytest.raises(RuntimeError, match="must not overlap"):
        torch._convert_indices_from_csr_to_coo(indices, indices, out=indices.new_empty(1).expand(5, 16))
