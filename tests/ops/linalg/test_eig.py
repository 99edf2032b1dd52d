import pytest
import torch
from torch import linalg

from harness import same_as_cpu
from matrices import as_good_as_cpu, hard_matrices


def in_order(values):
    return values.gather(-1, (values.real + 0.37 * values.imag).argsort(-1))


def with_awkward(a):
    """Adds matrices on which plain shifts stall, and ones with repeated eigenvalues and too few vectors."""
    eye = torch.eye(a.shape[-1], dtype=a.dtype)
    shift = eye.roll(1, 0)
    return torch.cat([a, torch.stack([eye * 0, eye, eye * 0 + 1, shift, shift.tril() + eye, a[0] + a[0].mH])])


@pytest.mark.parametrize(
    ("n", "dtype"),
    [(1, torch.float32), (2, torch.float32), (7, torch.float32), (33, torch.float32), (5, torch.complex64),
     (14, torch.complex64), (6, torch.float64)],
)  # fmt: skip
def test_residuals(n, dtype):
    def errors(results, a):
        values, vectors = results
        residual = linalg.matrix_norm(a @ vectors - vectors * values[:, None, :])
        lengths = linalg.vector_norm(vectors, dim=1)
        return [residual / linalg.matrix_norm(a).clamp_min(1e-300), (lengths - 1).abs().amax(1)]

    as_good_as_cpu(linalg.eig, errors, with_awkward(hard_matrices(n, n, dtype)))


def test_a_real_matrix_has_real_values_and_conjugate_pairs():
    values, vectors = (x.cpu() for x in linalg.eig(torch.randn(7, 7, device="keel")))
    (first,) = (values.imag > 0).nonzero().T
    assert len(first) and (values.imag < 0).sum() == len(first) and not vectors[:, values.imag == 0].imag.any()
    assert values[first + 1].equal(values[first].conj()) and vectors[:, first + 1].equal(vectors[:, first].conj())


def test_two_rows_get_lapacks_order_and_signs():
    same_as_cpu(linalg.eig, torch.tensor([[[1.0, 2], [3, 4]], [[2, 1], [1, 2]], [[1, 5], [0, 3]]]), strides=True)


def test_scaling_and_permuting_lose_nothing():
    scales, order = torch.logspace(-6, 6, 7), torch.randperm(7)
    a = torch.stack([torch.randn(7, 7) * scales / scales[:, None], torch.ones(7, 7).tril()[order][:, order]])
    same_as_cpu(lambda a: in_order(linalg.eigvals(a)), a, rtol=1e-4, atol=1e-4)


def test_gradients():
    def unique(a):
        values, vectors = linalg.eig(a)
        return in_order(values), vectors.abs().pow(4).sum(-1)

    same_as_cpu(unique, torch.randn(2, 7, 7, requires_grad=True), rtol=1e-3, atol=1e-3)


def test_empty_and_bad_input():
    same_as_cpu(linalg.eig, torch.ones(0, 3, 3))
    same_as_cpu(linalg.eigvals, torch.ones(2, 0, 0))
    with pytest.raises(RuntimeError, match="infs or NaNs"):
        linalg.eig(torch.full((2, 2), torch.nan, device="keel"))
