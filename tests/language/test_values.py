"""Operators and functions mean what Python's and PyTorch's do."""

import itertools
import operator

import pytest
import torch

from harness import has
from torch_keel import language as kl

INTEGERS = [-(2**31) + 1, -100, -7, -2, -1, 1, 2, 3, 7, 64, 2**31 - 1]


def pairs(values, dtype):
    return torch.tensor(list(itertools.product(values, values)), dtype=dtype).unbind(1)


def on_keel(function, *args):
    results = torch.keel.elementwise(function)(*(x.to("keel") if isinstance(x, torch.Tensor) else x for x in args))
    return [x.cpu() for x in results] if isinstance(results, tuple) else results.cpu()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
def test_division_rounds_down_as_in_python(dtype):
    a, b = pairs(INTEGERS[1:-1] if dtype.is_floating_point else INTEGERS, dtype)
    quotients, remainders = on_keel(lambda x, y: divmod(x, y), a, b)
    assert list(zip(quotients.tolist(), remainders.tolist())) == list(map(divmod, a.tolist(), b.tolist()))


def test_division_of_indices_by_constants_and_arguments():
    divisors = 2, -2, 3, -3, 1

    @torch.keel.kernel
    def divide(out, divisor):
        (i,) = kl.position()
        for column, each in enumerate((*divisors, divisor)):
            out[i, column, 0], out[i, column, 1] = (i - 7) // each, (i - 7) % each

    divide(out := torch.empty(15, 6, 2, dtype=torch.int64, device="keel"), -5, grid=15)
    assert out.tolist() == [[list(divmod(i, each)) for each in (*divisors, -5)] for i in range(-7, 8)]


def test_integer_division_by_zero_raises():
    with pytest.raises(ZeroDivisionError, match="test_values.py"):
        on_keel(lambda x, y: x // y, torch.tensor([1, 2]), torch.tensor([1, 0]))


def test_true_division_of_integers_gives_floats():
    torch.testing.assert_close(on_keel(lambda x: x / 2, torch.tensor([-7, 3])), torch.tensor([-3.5, 1.5]))


def test_bits_shifts_powers_and_comparisons():
    names = "and_ or_ xor lt le eq ne ge gt".split()
    a, b = pairs(INTEGERS, torch.int32)
    got = on_keel(lambda x, y: [getattr(operator, name)(x, y) for name in names], a, b)
    torch.testing.assert_close(got, [getattr(operator, name)(a, b) for name in names])
    a, counts = torch.tensor([[-9], [5]]), torch.tensor([0, 3, 40, 64, 100])
    torch.testing.assert_close(
        on_keel(lambda x, n: (x << n, x >> n, x**3 + 0 * n, ~x + abs(-x) * n), a, counts),
        [a << counts, a >> counts, a**3 + 0 * counts, ~a + abs(-a) * counts],
    )


def test_a_constant_that_does_not_fit_widens_the_arithmetic():
    assert on_keel(lambda x: x * 2**40, torch.tensor([-3], dtype=torch.int32)).tolist() == [-3 * 2**40]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions(dtype):
    if dtype is torch.float64 and not has("float64"):
        pytest.skip("this device has no float64")
    unary = "ceil cos erf exp expm1 floor isinf isnan log log1p rsqrt sigmoid sin sqrt tanh".split()
    a, b = pairs([-2.5, -0.3, 0.0, 0.7, 9.0, torch.inf, torch.nan], dtype)

    def every(module):
        return lambda x, y: (
            *(getattr(module, name)(x) for name in unary),
            *(getattr(module, name)(x, y) for name in ("atan2", "minimum", "maximum")),
            module.where(x < y, x, 2.0),
        )

    torch.testing.assert_close(on_keel(every(kl), a, b), every(torch)(a, b), equal_nan=True)


def test_complex_numbers():
    def function(z):
        return z * z.conj() + 2j / z, abs(z) + z.real - z.imag

    z = torch.randn(9, dtype=torch.complex64)
    torch.testing.assert_close(on_keel(function, z), function(z))


def test_to_rounds_as_a_tensor_would():
    x = torch.tensor([-2.7, 0.1, 100.9])
    got = on_keel(lambda x: (x.to(torch.bfloat16), x.to(torch.int8)), x)
    torch.testing.assert_close(got, [x.bfloat16(), x.to(torch.int8)], rtol=0, atol=0)
    assert on_keel(lambda x: (x * 1000).to(torch.float32), x.half()).max() > 100_000
