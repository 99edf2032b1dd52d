"""What cannot fit is refused before its launches are planned, and what is empty plans next to none."""

import pytest
import torch
from torch import linalg

N = 2**22


def huge(*shape, dtype=torch.float32):
    return torch.ones((), dtype=dtype, device="keel").expand(shape)


TOO_LARGE = {
    "inv": lambda: linalg.inv(huge(N, N)),
    "cholesky": lambda: linalg.cholesky(huge(N, N)),
    "eigh": lambda: linalg.eigh(huge(N, N)),
    "solve_triangular": lambda: linalg.solve_triangular(huge(N, N), huge(N, 1), upper=True),
    "cholesky_solve": lambda: torch.cholesky_solve(huge(N, 1), huge(N, N)),
    "lu_solve": lambda: linalg.lu_solve(huge(N, N), huge(N, dtype=torch.int32), huge(N, 1)),
    "ormqr": lambda: torch.ormqr(huge(N, N), huge(N), huge(N, 1)),
    "qr": lambda: linalg.qr(huge(N, 8), mode="complete"),
    "lu": lambda: linalg.lu(huge(N, 8)),
    "svd": lambda: linalg.svd(huge(N, 8)),
    "matrix_exp": lambda: linalg.matrix_exp(huge(N, N)),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_what_cannot_fit_is_refused_at_once(launches, name):
    with pytest.raises(torch.OutOfMemoryError):
        TOO_LARGE[name]()
    assert len(launches) < 8


def test_an_empty_batch_of_huge_matrices(launches):
    factors, pivots = huge(0, N, N), huge(0, N, dtype=torch.int32)
    assert linalg.lu_solve(factors, pivots, huge(0, N, 1)).shape == (0, N, 1)
    assert torch.lu_unpack(factors, pivots)[0].shape == (0, N, N)
    assert len(launches) < 8


def test_a_matrix_that_is_expanded_is_still_solved():
    a, b = (torch.rand(1, 40) + 1).expand(40, 40), torch.randn(40, 2)
    got = linalg.solve_triangular(a[:1].to("keel").expand(40, 40), b.to("keel"), upper=True)
    torch.testing.assert_close(got.cpu(), linalg.solve_triangular(a, b, upper=True))
