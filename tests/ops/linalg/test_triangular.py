import pytest
import torch
from torch import linalg

from harness import same_as_cpu
from matrices import as_good_as_cpu, distance, hard_matrices

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def positive_definite(*shape, dtype=torch.float32):
    a = torch.randn(shape, dtype=dtype)
    return a @ a.mH / shape[-1] + torch.eye(shape[-1])


def check_cholesky(a):
    a = a @ a.mH
    a.diagonal(dim1=-2, dim2=-1).mul_(1.0001)
    as_good_as_cpu(linalg.cholesky, lambda factor, a: [distance(factor @ factor.mH, a)], a)


@pytest.mark.parametrize("n", [1, 5, 16, 17, 64, 65, 100])
def test_cholesky_on_both_sides_of_each_size(n):
    check_cholesky(hard_matrices(n, n))


@pytest.mark.parametrize("n", [12, 13, 32, 33])
def test_cholesky_of_many_matrices(n):
    same_as_cpu(linalg.cholesky, positive_definite(257, n, n), **CLOSE)


def test_cholesky_in_registers(as_on_a_gpu):
    check_cholesky(hard_matrices(4, 4).repeat(51, 1, 1))


@pytest.mark.parametrize("shape", [(301, 7, 7), (2, 131, 131)])
def test_cholesky_in_subgroups(by_rows, shape):
    a = positive_definite(*shape)
    a[1, 5, 5] = -1
    factor, info = linalg.cholesky_ex((a + torch.full_like(a, torch.nan).triu(1)).to("keel"))
    assert info.tolist() == [0, 6] + [0] * (len(a) - 2)
    torch.testing.assert_close(factor.cpu()[::2], linalg.cholesky(a[::2]), **CLOSE)


@pytest.mark.parametrize("n", [6, 70])
@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_reads_one_triangle(n, upper):
    a = positive_definite(2, n, n, dtype=torch.complex64)
    unread = torch.ones(n, n, dtype=torch.bool).triu(1)
    a = a.masked_fill(unread.T if upper else unread, torch.nan)
    same_as_cpu(linalg.cholesky, a, upper=upper, strides=True, **CLOSE)


@pytest.mark.parametrize("n", [6, 70])
def test_an_indefinite_matrix_affects_no_other(n):
    a = positive_definite(4, n, n)
    a[1, n - 2, n - 2], a[2, 3, 0] = -1, torch.nan
    factor, info = linalg.cholesky_ex(a.to("keel"))
    assert info.tolist() == [0, n - 1, 4, 0]
    torch.testing.assert_close(factor.cpu()[::3], linalg.cholesky(a[::3]), **CLOSE)
    with pytest.raises(linalg.LinAlgError, match="Batch element 1"):
        linalg.cholesky(a.to("keel"))


@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_solve_and_inverse(upper):
    factor = linalg.cholesky(positive_definite(2, 6, 6, dtype=torch.complex64), upper=upper)
    same_as_cpu(torch.cholesky_solve, torch.randn(3, 1, 6, 2, dtype=torch.complex64), factor, upper, **CLOSE)
    same_as_cpu(torch.cholesky_inverse, factor, upper, strides=True, **CLOSE)
    with pytest.raises(linalg.LinAlgError, match="diagonal element 1 is zero"):
        torch.cholesky_inverse(torch.zeros(6, 6, dtype=torch.complex64).to("keel"), upper)


@pytest.mark.parametrize("n", [5, 32, 33, 100])
@pytest.mark.parametrize("upper", [False, True])
def test_solve_triangular(n, upper):
    a, b = positive_definite(2, n, n), torch.randn(n, 3)
    same_as_cpu(linalg.solve_triangular, a, b, upper=upper, strides=True, **CLOSE)
    same_as_cpu(linalg.solve_triangular, a, b.T, upper=upper, left=False, unitriangular=True, **CLOSE)
    same_as_cpu(torch.ops.aten.triangular_solve, b, a, upper, True, **CLOSE)


def test_gradients_and_lazy_conjugates():
    a = positive_definite(2, 6, 6, dtype=torch.complex64).requires_grad_()
    b = torch.randn(6, 2, dtype=torch.complex64, requires_grad=True)
    same_as_cpu(lambda a, b: linalg.solve_triangular(linalg.cholesky(a).mH, b.conj(), upper=True), a, b, **CLOSE)
