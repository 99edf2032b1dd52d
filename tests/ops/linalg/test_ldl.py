import pytest
import torch
from torch import linalg

from harness import same_as_cpu


@pytest.mark.parametrize(
    ("n", "dtype", "hermitian"), [(40, torch.float32, False), (6, torch.complex64, False), (6, torch.complex64, True)]
)
def test_factors_pivots_and_solutions_are_lapacks(n, dtype, hermitian):
    a = torch.randn(2, 3, n, n, dtype=dtype)
    a = a + (a.mH if hermitian else a.mT)
    a[0, 0].diagonal().zero_()
    same_as_cpu(linalg.ldl_factor_ex, a, hermitian=hermitian, rtol=2e-3, atol=2e-3, strides=True)
    factors, pivots = linalg.ldl_factor(a, hermitian=hermitian)
    assert (pivots < 0).any()
    b = torch.randn(3, n, 2, dtype=dtype)
    same_as_cpu(linalg.ldl_solve, factors, pivots, b, hermitian=hermitian, rtol=2e-3, atol=2e-3)


def test_singular_matrices_and_bad_pivots():
    same_as_cpu(linalg.ldl_factor_ex, torch.stack([torch.ones(4, 4), torch.eye(4), torch.zeros(4, 4)]))
    eye = torch.eye(4, device="keel")
    for pivots in [1, 9, 3, -4], [1, 2, 1, 4]:
        with pytest.raises(RuntimeError, match="pivot.* between"):
            linalg.ldl_solve(eye, torch.tensor(pivots, device="keel"), eye).cpu()


def test_outputs_that_the_cpu_is_asked_about():
    """It is asked with stand-ins, and PyTorch 2.11 does not check their pivots."""
    factors, pivots = linalg.ldl_factor(torch.rand(5, 5) + 5 * torch.eye(5))
    same_as_cpu(lambda *args: linalg.ldl_solve(*args, out=args[2]), factors, pivots, torch.randn(5, 5).T)
    with pytest.raises(RuntimeError, match="dtype"):
        given = (x.to("keel") for x in (factors, pivots, factors))
        linalg.ldl_solve(*given, out=torch.empty(5, 5, dtype=torch.int64, device="keel"))
