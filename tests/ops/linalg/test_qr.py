import pytest
import torch
from torch import linalg

from harness import same_as_cpu
from matrices import as_good_as_cpu, distance, from_orthogonal, hard_matrices

CLOSE = {"rtol": 1e-3, "atol": 1e-3}


def check_qr(a):
    as_good_as_cpu(linalg.qr, lambda qr, a: [distance(qr[0] @ qr[1].triu(), a), from_orthogonal(qr[0])], a)


@pytest.mark.parametrize("shape", [(1, 1), (7, 5), (5, 7), (70, 50), (600, 3)])
def test_qr(shape):
    a = hard_matrices(*shape)
    a[4:] *= torch.tensor([1e15, 1e-15]).view(2, 1, 1)  # their squares are out of range
    check_qr(a)


def test_qr_in_registers(as_on_a_gpu):
    check_qr(hard_matrices(3, 2).repeat(51, 1, 1))


def test_a_column_too_long_for_a_workgroup():
    check_qr(torch.randn(100_000, 2))


@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
def test_modes_have_lapacks_signs(mode):
    for a in torch.randn(2, 3, 7, 5), torch.zeros(7, 5), torch.randn(5, 0):
        same_as_cpu(linalg.qr, a, mode, **CLOSE)


def test_products_with_reflections():
    a, other = torch.randn(2, 7, 5, dtype=torch.complex64), torch.randn(2, 7, 7, dtype=torch.complex64)
    same_as_cpu(torch.geqrf, a, strides=True, **CLOSE)
    vectors, taus = torch.geqrf(a)
    same_as_cpu(linalg.householder_product, vectors, taus[:, :3], strides=True, **CLOSE)
    for left in (False, True):
        for transpose in (False, True):
            same_as_cpu(torch.ormqr, vectors, taus, other, left, transpose, strides=True, **CLOSE)


def test_gradient():
    same_as_cpu(linalg.qr, torch.randn(2, 7, 5, requires_grad=True), **CLOSE)
