import pytest
import torch
from torch import linalg

from harness import same_as_cpu
from matrices import as_good_as_cpu, distance, from_orthogonal, hard_matrices

CLOSE = {"rtol": 1e-3, "atol": 1e-3}


def with_degenerate(a):
    """Adds matrices of rank 0, 1 and 2, and one whose values are all equal."""
    eye = torch.eye(*a.shape[1:], dtype=a.dtype)
    return torch.cat([a, torch.stack([a[0] * 0, torch.ones_like(eye), a[0, :, :2] @ a[0, :2], eye])])


def check_eigh(a):
    def errors(results, a):
        values, vectors = results
        assert (values.real.diff() >= 0).all()
        return [distance(vectors * values[..., None, :] @ vectors.mH, a), from_orthogonal(vectors)]

    as_good_as_cpu(linalg.eigh, errors, a + a.mH)


def check_svd(a):
    def errors(results, a):
        (u, values, vh), rank = results, min(a.shape[-2:])
        assert (values.real.diff() <= 0).all() and (values.real >= 0).all()
        product = u[..., :rank] * values[..., None, :] @ vh[..., :rank, :]
        return [distance(product, a), from_orthogonal(u), from_orthogonal(vh)]

    as_good_as_cpu(linalg.svd, errors, a)


@pytest.mark.parametrize("n", [2, 5, 16, 17, 32, 70])
def test_eigh(n):
    check_eigh(with_degenerate(hard_matrices(n, n)))


def test_values_that_crowd_together():
    """Equal, nearly equal, and graded; then Wilkinson's matrices, whose values come in close pairs, glued together."""
    n = 70
    q, steps = linalg.qr(torch.randn(n, n)).Q, torch.arange(n)
    crowded = [q * values @ q.T for values in (steps % 3 - 1.0, 1 + 1e-6 * steps, torch.logspace(0, -9, n))]
    glued = (steps % 21 - 10.0).abs().diag() + torch.where(steps[1:] % 21 == 0, 1e-5, 2.0).diag(1)
    check_eigh(torch.stack([*crowded, glued, torch.ones(n - 1).diag(1), (steps // 2).float().diag()]))


def test_a_large_complex_matrix_again_and_again():
    """It takes a launch for each row, so later calls are replayed."""
    a = with_degenerate(hard_matrices(67, 67, torch.complex64))[::3]
    for _ in range(4):
        check_eigh(a := a.roll(1, 0))


@pytest.mark.parametrize("shape", [(5, 5), (9, 6), (6, 9), (70, 66)])
def test_svd(shape):
    check_svd(with_degenerate(hard_matrices(*shape)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_dtypes(dtype):
    a = with_degenerate(hard_matrices(7, 7, dtype))
    check_eigh(a)
    check_svd(a[:, :5])


def test_in_registers(as_on_a_gpu):
    check_eigh(with_degenerate(hard_matrices(3, 3)).repeat(31, 1, 1))


@pytest.mark.parametrize("uplo", "LU")
def test_eigenvalues_come_from_one_triangle(uplo):
    same_as_cpu(linalg.eigvalsh, torch.randn(2, 3, 7, 7), uplo, **CLOSE)


def test_gradients():
    def unique(a):
        values, vectors = linalg.eigh(a + a.mT)
        u, singular, vh = linalg.svd(a, full_matrices=False)
        return values, vectors.abs(), singular, u @ vh

    same_as_cpu(unique, torch.randn(2, 5, 5, requires_grad=True), **CLOSE)


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 0), (2, 3, 0), (0, 3), (2, 1, 1)])
def test_empty_and_trivial(shape):
    a = torch.rand(shape)
    same_as_cpu(lambda a: [x.abs() for x in linalg.svd(a)], a)
    if shape[-1] == shape[-2]:
        same_as_cpu(linalg.eigh, a)


@pytest.mark.parametrize("n", [6, 70])
@pytest.mark.parametrize("function", [linalg.eigh, linalg.svd])
def test_a_matrix_that_is_not_finite_gives_nan_and_affects_no_other(function, n):
    a = torch.randn(3, n, n)
    a[0, 3, 1], a[2, 2, 2] = torch.nan, torch.inf
    for ours, theirs in zip(function(a.to("keel")), function(a[1])):
        assert ours[::2].isnan().all()
        torch.testing.assert_close(ours[1].cpu().abs(), theirs.abs(), **CLOSE)
