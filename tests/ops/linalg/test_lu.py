import pytest
import torch
from torch import linalg

from harness import same_as_cpu
from matrices import as_good_as_cpu, distance, hard_matrices, residual

CLOSE = {"rtol": 1e-3, "atol": 1e-3}


def well_conditioned(*shape, dtype=torch.float32):
    """They still need pivoting."""
    return linalg.qr(torch.randn(shape, dtype=dtype)).Q.contiguous() + 0.02 * torch.randn(shape, dtype=dtype)


def check_solve(a, columns=1):
    b = torch.randn(*a.shape[:-1], columns, dtype=a.dtype)
    as_good_as_cpu(linalg.solve, lambda x, a, b: [residual(a, x, b)], a, b)


@pytest.mark.parametrize("n", [1, 4, 5, 16, 17, 32, 33, 64, 65, 130])
def test_solve_and_inverse_on_both_sides_of_each_size(n):
    a = hard_matrices(n, n)
    check_solve(a)
    as_good_as_cpu(linalg.inv, lambda x, a: [residual(a, x, torch.eye(n))], a)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128])
def test_dtypes(dtype):
    check_solve(hard_matrices(7, 7, dtype), columns=2)


@pytest.mark.parametrize("count", [0, 1, 65535, 65536])
def test_any_batch(count):
    check_solve(torch.randn(count, 4, 4))


@pytest.mark.parametrize("n", [12, 13, 32, 33])
def test_many_matrices_on_both_sides_of_each_size(n):
    """A real GPU has kernels of their own for these."""
    check_solve(torch.randn(257, n, n))
    same_as_cpu(linalg.inv, well_conditioned(257, n, n), **CLOSE)


def test_in_registers(as_on_a_gpu):
    a = hard_matrices(3, 3).repeat(51, 1, 1)
    check_solve(a)
    check_solve(a.mT, columns=2)
    check_solve(hard_matrices(4, 4).repeat(51, 1, 1))
    same_as_cpu(linalg.lu_factor_ex, well_conditioned(301, 3, 3).mT, **CLOSE)


def test_in_subgroups(by_rows):
    a = hard_matrices(7, 7).repeat(51, 1, 1)
    check_solve(a)
    as_good_as_cpu(linalg.inv, lambda x, a: [residual(a, x, torch.eye(7))], a)
    a = torch.randn(301, 5, 8)
    a[300, :, 1] = 0
    same_as_cpu(linalg.lu_factor_ex, a, **CLOSE)


@pytest.mark.parametrize("shape", [(2, 3, 7, 4), (4, 9), (2, 70, 70), (600, 5), (3, 200), (2, 0, 3)])
def test_factors_and_pivots_are_lapacks(shape):
    same_as_cpu(linalg.lu_factor_ex, torch.randn(shape), strides=True, **CLOSE)


@pytest.mark.parametrize("shape", [(2, 100, 70), (600, 21)])
def test_panels_in_registers(as_on_a_gpu, shape):
    a = torch.randn(shape)
    a[..., 5] = 0
    same_as_cpu(linalg.lu_factor_ex, a, **CLOSE)
    a = a + 30 * torch.eye(*shape[-2:])
    _, lower, upper = (x.cpu() for x in linalg.lu(a.to("keel"), pivot=False))
    assert distance(lower @ upper, a).max() < 1e-5


@pytest.mark.parametrize("backwards", [False, True])
def test_rows_are_swapped_all_at_once(as_on_a_gpu, backwards):
    """A row may be named many times, and before or after its own turn."""
    eye, pivots, b = torch.eye(300), torch.randint(1, 301, (2, 300), dtype=torch.int32), torch.randn(2, 300, 3)
    same_as_cpu(linalg.lu_solve, eye.expand(2, -1, -1), pivots, b, adjoint=backwards, rtol=0, atol=0)
    pivots[1, 280] = 301
    with pytest.raises(RuntimeError, match="between 1 and 300"):
        linalg.lu_solve(eye.expand(2, -1, -1).to("keel"), pivots.to("keel"), b.to("keel")).cpu()


def test_a_column_too_long_for_a_workgroup():
    same_as_cpu(linalg.lu_factor, torch.randn(250_000, 2), **CLOSE)


def test_without_pivoting():
    a = torch.randn(3, 9, 9) + 9 * torch.eye(9).roll(1, 0) + 5 * torch.eye(9)
    p, lower, upper = (x.cpu() for x in linalg.lu(a.to("keel"), pivot=False))
    assert not p.numel()
    assert distance(lower @ upper, a).max() < 1e-4


@pytest.mark.parametrize("grad", [False, True])
def test_broadcasting_sides_and_gradients(grad):
    a = well_conditioned(2, 1, 5, 5).requires_grad_(grad)
    for shape in [(2, 1, 5, 3), (4, 5, 40), (5,), (2, 1, 5)]:
        same_as_cpu(linalg.solve, a, torch.randn(shape, requires_grad=grad), strides=True, **CLOSE)
    same_as_cpu(lambda a, b: linalg.solve(a.mT, b, left=False), a, torch.randn(2, 1, 3, 5), strides=True, **CLOSE)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("adjoint", [False, True])
def test_lu_solve(left, adjoint):
    factors = linalg.lu_factor(well_conditioned(3, 6, 6, dtype=torch.complex64))
    b = torch.randn(2, 1, 6, 6, dtype=torch.complex64)
    same_as_cpu(linalg.lu_solve, *factors, b, left=left, adjoint=adjoint, strides=True, **CLOSE)


def test_determinants_and_parts():
    a = well_conditioned(3, 6, 6).requires_grad_()
    same_as_cpu(lambda a: (linalg.det(a), linalg.det(a.mT), linalg.slogdet(a)[1], linalg.lu(a)[1:]), a, **CLOSE)
    same_as_cpu(lambda a: (linalg.slogdet(a), linalg.det(a[:, :0, :0]), linalg.lu(a[:, :4])), a.detach(), **CLOSE)
    same_as_cpu(linalg.slogdet, torch.zeros(2, 2))


def test_forward_mode_sees_through_solve():
    a, b = well_conditioned(5, 5), torch.randn(5, 2)
    same_as_cpu(lambda a, b: torch.func.jvp(linalg.solve, (a, b), (a.mT.clone(), b * 2)), a, b, **CLOSE)


@pytest.mark.parametrize("n", [5, 70])
def test_a_bad_matrix_affects_no_other(n):
    a, b = well_conditioned(6, n, n), torch.randn(6, n, 1)
    a[1, 2, 3], a[2, 0, 0] = torch.nan, torch.inf
    a[4, :, 2] = 0
    x, info = linalg.solve_ex(a.to("keel"), b.to("keel"))
    assert info.tolist() == [0, 0, 0, 0, 3, 0]
    assert x[1].isnan().any()
    torch.testing.assert_close(x.cpu()[[0, 3, 5]], linalg.solve(a[[0, 3, 5]], b[[0, 3, 5]]), **CLOSE)
    with pytest.raises(linalg.LinAlgError, match="Batch element 4"):
        linalg.solve(a.to("keel"), b.to("keel"))
    with pytest.raises(linalg.LinAlgError, match="Batch element 4"):
        linalg.inv_ex(a.to("keel"), check_errors=True)


def test_equal_rows_are_seen_to_be_singular():
    a = torch.randn(500, 1, 2).repeat(1, 2, 1)
    assert linalg.inv_ex(a.to("keel")).info.tolist() == [2] * 500


def test_pivots_that_have_no_reciprocal():
    a = torch.tensor([[2e38, 1e38], [1e38, -1e38]])
    same_as_cpu(linalg.solve, a, a[:, :1] / 2)


def test_bad_arguments():
    a, pivots = torch.eye(3).to("keel"), torch.tensor([1, 4, 3], dtype=torch.int32).to("keel")
    with pytest.raises(RuntimeError, match="between 1 and 3"):
        linalg.lu_solve(a, pivots, a).cpu()
    with pytest.raises(RuntimeError, match="square matrices, but they are 2 by 3"):
        linalg.inv(a[:2])
    with pytest.raises(RuntimeError, match="Incompatible shapes"):
        linalg.solve(a, a[:2])
    with pytest.raises(RuntimeError, match="Low precision"):
        linalg.det(a.half())


@pytest.mark.parametrize("n", [12, 100])
def test_solve_takes_no_more_memory_again_than_its_operands(n):
    a, b = torch.randn(64, n, n).to("keel"), torch.randn(64, n, 1).to("keel")
    before = torch.keel.memory_allocated()
    torch.keel.reset_peak_memory_stats()
    x = linalg.solve(a, b)
    assert torch.keel.max_memory_allocated() - before - x.nbytes <= a.nbytes + b.nbytes + x.nbytes
