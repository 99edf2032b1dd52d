"""Arguments that few programs pass. Each call gives the CPU's values, or raises as the CPU does."""

import math

import pytest
import torch
import torch.nn.functional as F

from harness import outcome_on_both, same_as_cpu


def ones(device, dtype=None):
    return torch.ones(3, dtype=dtype, device=device)


NUMBERS_FOR_TENSORS = {
    "copy_": lambda d: ones(d).copy_(2.5),
    "copy_ of a bool": lambda d: ones(d, torch.int32).copy_(False),
    "copy_ of a large integer": lambda d: ones(d, torch.int64).copy_(2**62 + 1),
    "add with out": lambda d: torch.add(1, 2.5, out=torch.empty((), device=d)),
}


@pytest.mark.parametrize("name", NUMBERS_FOR_TENSORS)
def test_a_number_in_place_of_a_tensor(name):
    assert not isinstance(outcome_on_both(NUMBERS_FOR_TENSORS[name]), type)


TOO_LARGE = {
    "randperm": lambda d: torch.randperm(200, dtype=torch.int8, device=d),
    "linspace": lambda d: torch.linspace(0, 300, 4, dtype=torch.uint8, device=d),
    "linspace of halves": lambda d: torch.linspace(0, 7e4, 4, dtype=torch.float16, device=d),
    "tril_indices": lambda d: torch.tril_indices(3, 3, dtype=torch.uint8, device=d),
    "index_add": lambda d: (x := ones(d, torch.uint8)).index_add(0, x.long(), x, alpha=300),
    "addr": lambda d: torch.addr(x := ones(d, torch.uint8), x, x, alpha=300),
    "histc": lambda d: torch.histc(ones(d), 2, 0, 1e39),
    "range": lambda d: torch.ops.aten.range(0, math.inf, out=ones(d)),
    "var": lambda d: ones(d).var(correction=1j),
    "topk of a negative count": lambda d: ones(d).topk(-1).values,
    "kthvalue of a negative rank": lambda d: ones(d).kthvalue(-1).values,
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_number_that_does_not_fit_is_refused(name):
    assert issubclass(outcome_on_both(TOO_LARGE[name]), RuntimeError)


@pytest.mark.parametrize("op", [torch.add, torch.mul, torch.div])
def test_a_number_too_large_for_float16_is_rounded_when_the_cpu_rounds_it(op):
    same_as_cpu(op, torch.tensor([-6e4, 0.001, 6e4], dtype=torch.float16), 70000.0)


def test_the_longest_permutation_that_a_dtype_holds():
    assert outcome_on_both(lambda d: torch.randperm(128, dtype=torch.int8, device=d).sort().values) == [*range(128)]


def test_new_memory_is_filled_when_algorithms_are_deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        assert all(outcome_on_both(lambda d: torch.empty(3, device=d).isnan()))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("shape, factor", [((1, 2, 5), 1.1), ((1, 2, 3, 3), 2.3), ((1, 1, 70, 70), 1.01)])
def test_a_scale_factor_that_rounds_to_the_same_or_twice_the_size(shape, factor):
    same_as_cpu(F.interpolate, torch.randn(shape), scale_factor=factor)
