"""Accuracy in ULP, against float64 for float32 and against the CPU's own few ULP for float64."""

import math
from dataclasses import dataclass

import numpy
import pytest
import torch

from harness import has, run_planner
from torch_keel import lang as k
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.lang import maths

EDGES = [0.0, 0.5, 1.0, 2.0, 3.0, 88.7, 89.2, 709.7, 710.2, 1e-30, 1e30, 3e38, math.pi / 2, math.inf, math.nan]
# Name: the most ULP.
UNARY = {
    "sqrt": 0.51, "rsqrt": 3, "exp": 2, "exp2": 2, "expm1": 3, "log": 2, "log2": 3, "log10": 2, "log1p": 3,
    "sigmoid": 5, "sinh": 4, "cosh": 4, "tanh": 5, "asinh": 4, "acosh": 4, "atanh": 5, "sin": 4, "cos": 4, "tan": 6,
    "asin": 4, "acos": 4, "atan": 3, "erf": 3, "erfc": 6, "erfcx": 6, "erfinv": 6, "ndtri": 8,
}  # fmt: skip
BINARY = {"divide": 0.51, "hypot": 2, "atan2": 3, "pow": 4, "fmod": 0, "remainder": 0.5}


@dataclass(frozen=True)
class Loosely:
    """Runs functions with the device's own quotients and roots put off by 2 ULP, as Vulkan allows."""

    names: tuple

    def __call__(self, *args):
        def off(x):
            bits = k.bitcast(x, k.signed(x.type))
            moved = k.bitcast(bits + k.cast(k.where(bits & 16 == 0, 2, -2), bits.type), x.type)
            return k.where((abs(x) > 1e-37) & (abs(x) < 1e38) & (abs(x) != 1), moved, x)

        divide, native = k.Value.__truediv__, k.native
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(k.Value, "__truediv__", lambda a, b: off(divide(a, b)))
            patch.setattr(k, "native", lambda name, x: off(native(name, x)) if name == "sqrt" else native(name, x))
            return tuple(getattr(maths, name)(*args) for name in self.names)


def computed(names, *args):
    def planner(plan, *views):
        outputs = [plan.empty(views[0].shape, views[0].element) for _ in names]
        for start in range(0, views[0].numel, 2000):  # short runs share the narrow kernel, which compiles sooner
            parts = [x.narrow(0, start, min(2000, x.numel - start)) for x in (*outputs, *views)]
            elementwise(plan, Loosely(tuple(names)), parts[: len(names)], parts[len(names) :], cost=1000)
        return outputs

    return dict(zip(names, run_planner(planner, *args)))


def spread(dtype, count=3000):
    info = torch.finfo(dtype)
    exponents = torch.empty(count, dtype=torch.float64).uniform_(math.log(info.tiny), math.log(info.max))
    near_one = 1 + torch.randn(count, dtype=torch.float64) * torch.logspace(-15, 0, count)
    sizes = torch.cat([exponents.exp(), near_one, *(torch.rand(count, dtype=torch.float64) * n for n in (1, 8, 100))])
    return (sizes * torch.randn(len(sizes)).sign()).to(dtype)


def reference(name, *args):
    if name in ("fmod", "remainder", "sqrt", "sinh", "cosh"):  # the CPU's vector code is looser, or overflows early
        with numpy.errstate(all="ignore"):
            want = torch.from_numpy(getattr(numpy, name)(*(x.double().numpy() for x in args)))
        return torch.where(want == 0, want.copysign(args[0]), want)
    return (getattr(torch, name, None) or getattr(torch.special, name))(*(x.double() for x in args))


def check(bounds, dtype, *args):
    if dtype is torch.float64 and not has("float64"):
        pytest.skip("this device has no float64")
    info, wrong = torch.finfo(dtype), []
    for name, got in computed(bounds, *args).items():
        want = reference(name, *args)
        ulp = torch.exp2(want.abs().log2().floor()) * info.eps
        error = ((got - want).abs() / ulp).nan_to_num(math.inf)
        same = (got == want.to(dtype)) & (got.signbit() == want.signbit()) | got.isnan() & want.isnan()
        error[same | (got != want) & ((got - want).abs() < 4 * info.tiny)] = 0
        if name == "remainder":
            error[args[1].abs() < info.tiny / info.eps] = 0  # by way of a denormal
        if name == "erfcx" and dtype is torch.float64:
            error[args[0] < -2] /= 100  # the CPU rounds the square
        worst = error.argmax()
        if error[worst] > bounds[name] * (1 if dtype is torch.float32 else 4 if name == "pow" else 2):
            wrong.append(f"{name}{[x[worst].item() for x in args]} = {got[worst]}, not {want[worst]}: {error[worst]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_of_one_number(dtype):
    edges = torch.tensor(EDGES, dtype=dtype)
    check(UNARY, dtype, torch.cat([edges, -edges, spread(dtype), (torch.arange(5000.0).double() * math.pi).to(dtype)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_of_two_numbers(dtype):
    edges = torch.tensor(EDGES, dtype=dtype)
    pairs = torch.cartesian_prod(*[torch.cat([edges, -edges])] * 2)
    a, b = spread(dtype), spread(dtype)
    check(BINARY, dtype, torch.cat([pairs[:, 0], a, a]), torch.cat([pairs[:, 1], b, b[torch.randperm(len(b))]]))


def test_the_normal_distribution_function():
    x = torch.cat([torch.tensor(EDGES), -torch.tensor(EDGES), torch.linspace(-7, 7, 1900)])
    got = computed(["ndtr"], x)["ndtr"]
    torch.testing.assert_close(got, reference("ndtr", x).float(), rtol=0, atol=2e-7, equal_nan=True)


def test_results_that_can_be_exact_are():
    a, b = torch.cartesian_prod(torch.arange(1.0, 200), torch.arange(1.0, 11)).unbind(1)
    fits = a.double() ** b < 2**24
    assert torch.equal(computed(["pow"], a[fits], b[fits])["pow"], (a.double() ** b)[fits].float())
    assert torch.equal(computed(["divide"], a * b, b)["divide"], a)
    assert torch.equal(computed(["log10"], (10 ** b.double()).float())["log10"], b)
