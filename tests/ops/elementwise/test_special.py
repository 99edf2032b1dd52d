"""Against the CPU's float64, since its float32 functions are less accurate than Keel's."""

import functools
import math

import mpmath
import pytest
import torch
from torch import special

from harness import has

EDGES = [0.0, 1.0, 2.0, -1.0, -3.0, 0.5, 1e-20, 4.0, 5.0, 8.0, 80.0, math.nan]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def check(function, dtype, *args, slack=1.0, least=0.0):
    if dtype is torch.float64 and not has("float64"):
        pytest.skip("this device has no float64")
    args = [x.to(dtype) for x in args]
    got, want = function(*(x.to("keel") for x in args)).cpu(), function(*(x.double() for x in args)).to(dtype)
    error = max(least, slack * (2e-6 if dtype is torch.float32 else 1e-13))
    torch.testing.assert_close(got, want, rtol=error, atol=error, equal_nan=True)


def numbers():
    return torch.cat([torch.tensor(EDGES), 3 * torch.randn(500), 12 * torch.randn(500)])


@DTYPES
@pytest.mark.parametrize(
    "name",
    "gammaln digamma log_ndtr i0 i0e i1 i1e modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0".split(),
)
def test_functions_of_one_number(name, dtype):
    check(getattr(special, name), dtype, numbers(), slack=5)


@DTYPES
@pytest.mark.parametrize("name", ["bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "airy_ai"])
def test_waves_against_mpmath(name, dtype):
    """The CPU's are off by up to a few millionths, in float64 too."""

    def function(x):
        if not x.is_cpu:
            return getattr(special, name)(x)
        exact = (
            mpmath.airyai if name == "airy_ai" else functools.partial(getattr(mpmath, name[:6] + name[7]), int(name[8]))
        )
        return x.clone().apply_(lambda each: float(exact(each)))

    check(function, dtype, torch.linspace(0.01 if "_y" in name else -12, 12, 40))


@DTYPES
def test_zeta_and_polygamma(dtype):
    check(special.zeta, dtype, torch.cat([8 * torch.rand(512), torch.randint(2, 5, (500,))]), numbers(), slack=50)
    check(lambda x: special.polygamma(3, x), dtype, numbers())


@DTYPES
def test_incomplete_gamma(dtype):
    a = torch.logspace(-3, 4, 1000)
    x = (a + a.sqrt() * 2 * torch.randn(1000)).abs()
    edges = torch.cartesian_prod(*[torch.tensor([0.0, 1.0, -1.0, 1e-20, 1e20, math.inf])] * 2)
    for function in (torch.igamma, torch.igammac):
        check(
            function, dtype, torch.cat([a, a, edges[:, 0]]), torch.cat([x, x.flip(0), edges[:, 1]]), slack=5, least=1e-8
        )


def test_gradients_of_samples():
    """The CPU's are approximations, good to about a hundredth."""
    a, b = torch.logspace(-1, 2, 300), torch.logspace(-1, 2, 300)[torch.randperm(300)]
    check(torch._standard_gamma_grad, torch.float32, a, torch._standard_gamma(a), least=2e-3)
    x = torch.distributions.Beta(a, b).sample().clamp(1e-3, 1 - 1e-3)
    check(lambda x, a, total: torch._dirichlet_grad(x, a, total) * (1 - x), torch.float32, x, a, a + b, least=1e-2)


@pytest.mark.parametrize(
    "name",
    "chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v shifted_chebyshev_polynomial_w "
    "hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p".split(),
)
def test_polynomials(name):
    x, n = torch.cartesian_prod(torch.tensor([-2, -1, -0.3, 0, 0.7, 1, 1.5]), torch.tensor([-1, 0, 1, 2.5, 7, 12])).T
    check(getattr(special, name), torch.float32, x, n, slack=10)
