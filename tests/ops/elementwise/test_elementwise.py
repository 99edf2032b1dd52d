import math
import sys

import pytest
import torch
import torch.nn.functional as F

from harness import same_as_cpu

EDGES = [0.0, -0.0, 0.1, -0.5, 1.0, -1.0, 2.5, -3.0, 7.0, 30.0, -200.0, math.inf, -math.inf, math.nan]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]


def pairs(values, dtype=None):
    values = torch.tensor(values).to(dtype)
    return [x.contiguous() for x in torch.cartesian_prod(values, values).unbind(1)]


def each(names, space=torch):
    return lambda *args: [getattr(space, name)(*args) for name in names.split()]


def test_special_values():
    unary = "neg abs reciprocal floor ceil trunc round frac sign angle isnan isinf isposinf signbit nan_to_num relu"
    same_as_cpu(each(f"{unary} sigmoid tanh logit logical_not"), torch.tensor(EDGES))
    # C leaves open the exponent of a number that is not finite, and Windows gives another than Linux.
    same_as_cpu(lambda x: x.frexp().mantissa, torch.tensor(EDGES))
    same_as_cpu(torch.frexp, torch.tensor([x for x in EDGES if math.isfinite(x) or sys.platform != "win32"]))
    binary = "add sub mul div floor_divide remainder fmod pow maximum minimum fmax fmin copysign nextafter heaviside"
    same_as_cpu(each(f"{binary} eq ne lt ge logaddexp logaddexp2 xlogy logical_xor"), *pairs(EDGES))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_round_as_on_the_cpu(dtype):
    a, b = pairs([1, -1, 2, 3, -7, 8, 31, 64, 100, -127, 2**31 - 1, 2**62 + 3], dtype)
    same_as_cpu(each("mul floor_divide remainder fmod gcd bitwise_left_shift bitwise_right_shift"), a, b)
    same_as_cpu(lambda a, b: (a.div(b, rounding_mode="trunc"), a ** (b & 7), a + 300, a == 257, ~a), a, b)


def test_truth_values():
    a, b = pairs([0, 1], torch.bool)
    same_as_cpu(lambda a, b: (a + b, a * b, a < b, ~a, a ^ b, a + 2, a.masked_fill(b, 2), a.maximum(b), a / b), a, b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_numbers_meet_halves_as_on_the_cpu(dtype):
    x = torch.tensor([0.1, 0.3, 1e-3, -0.7]).to(dtype)
    same_as_cpu(lambda x: (x == 0.1, x > 0.3, x * 65536.0, x / 1e5, x * torch.tensor(7e4), x.nextafter(-x)), x)
    same_as_cpu(lambda x: (x * 100).fmod(0.3), x)


def test_the_sign_of_a_zero_divisor():
    same_as_cpu(lambda x: (x / 0.0, x / -0.0), torch.ones(2))


def test_a_cpu_scalar_is_read_but_never_written():
    total, x = torch.tensor(1.0), torch.tensor(2.0).to("keel")
    assert (total + x).item() == 3
    with pytest.raises(RuntimeError, match="same device"):
        total += x
    assert (total.item(), x.item()) == (1, 2)


def test_promotion():
    n, x, z = torch.arange(1, 5), torch.randn(4), torch.randn(4, dtype=torch.complex64)
    same_as_cpu(lambda n, x, z: (n / n, n + 0.5, n.sqrt(), x.half() + n, x * z, z.abs(), n < 2.5, 2**n), n, x, z)
    same_as_cpu(lambda n, x: (torch.where(x > 0, n, x), n.clamp(1.5), x.lt_(n), n.masked_fill(n > 2, x[0])), n, x)


def test_layouts_and_in_place_forms():
    a, b = torch.randn(2, 3, 20, 21).contiguous(memory_format=torch.channels_last), torch.randn(3, 1, 21)
    same_as_cpu(lambda a, b: (a * b, b - a, a.masked_fill(b > 0, 1), a[..., 1::2].exp()), a, b, strides=True)
    same_as_cpu(lambda a, b: a.mT.add_(b.mT, alpha=2).clamp_(max=1).pow_(2).lerp_(b.mT, 0.7).mul_(a.mT), a, b)


@pytest.mark.parametrize(
    "name",
    "relu relu6 leaky_relu elu selu celu gelu silu mish softplus logsigmoid hardtanh hardsigmoid hardswish hardshrink "
    "softshrink glu sigmoid tanh".split(),
)
def test_activations_and_their_gradients(name):
    same_as_cpu(getattr(F, name), (4 * torch.randn(10, 30)).requires_grad_())


@pytest.mark.parametrize("name", ["silu", "mish", "gelu", "hardswish"])
def test_an_activations_gradient_is_one_kernel(name):
    x = torch.randn(8, device="keel", requires_grad=True)
    y = getattr(F, name)(x)
    with torch.keel.profile() as profile:
        torch.autograd.grad(y, x, x.detach())
    assert [row.name for row in profile.rows()] == [f"{name}_backward"]


def test_other_gradients():
    a, b = torch.randn(7, 9).requires_grad_(), torch.rand(7, 9).requires_grad_()
    same_as_cpu(lambda a, b: (F.gelu(a, approximate="tanh"), b**a, b.logit(0.1), a.addcdiv(a, b, value=2)), a, b)
    same_as_cpu(lambda a, b: [F.mse_loss(a, b, reduction=how) for how in ("none", "mean", "sum")], a, b)


def test_complex_functions():
    z = torch.cat([2 * torch.randn(200, dtype=torch.complex64), torch.complex(*pairs([0.0, -0.0, 0.5, -2.0, 1.0]))])
    same_as_cpu(each("sqrt exp expm1 log log1p sin cos tan tanh asin acos atanh asinh acosh sigmoid sgn angle"), z)
    same_as_cpu(torch.Tensor.conj_physical_, z)
    same_as_cpu(each("div pow"), z[:100], z[100:200], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda n: n // (n - 1),
        lambda n: n % 0,
        lambda n: n**-1,
        lambda n: n.add_(0.5),
        lambda n: n.add(n, alpha=0.5),
        lambda n: n.to(torch.int8).clamp(min=300),
        lambda n: n.half().masked_fill(n > 0, -1e9),
        lambda n: (n > 0) - (n > 1),
        lambda n: n[:1].add_(n),
        lambda n: n[1:].add_(n[:-1]),
        lambda n: F.softshrink(n.float(), -1),
    ],
)
def test_refuses_what_the_cpu_does(call):
    for device in ("cpu", "keel"):
        with pytest.raises(RuntimeError):
            call(torch.tensor([1, 2, 3]).to(device)).cpu()


@pytest.mark.parametrize(
    "call",
    [
        lambda n: n.to(torch.uint8).clamp(min=-1),
        lambda n: n.to(torch.int8).clamp(-300, 300),
        lambda n: n.to(torch.int8).clamp_min_(-300),
        lambda n: n.to(torch.int8).clamp(max=torch.tensor(300)),
        lambda n: n.int().clamp_max(2**40),
        lambda n: F.hardtanh(n.to(torch.int8), -300, 300),
        lambda n: torch._foreach_clamp_max([n.to(torch.int8)], 300)[0],
    ],
)
def test_a_bound_beyond_the_dtype_does_what_this_pytorch_does(call):
    def outcome(device):
        try:
            return call(torch.tensor([-100, 2, 100]).to(device)).tolist()
        except RuntimeError as error:
            return str(error)

    assert outcome("keel") == outcome("cpu")
