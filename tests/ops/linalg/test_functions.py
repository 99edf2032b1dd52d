import pytest
import torch
from torch import linalg

from harness import same_as_cpu

CLOSE = {"rtol": 1e-3, "atol": 1e-3}


@pytest.mark.parametrize("driver", [None, "gels", "gelsd"])
@pytest.mark.parametrize("shape", [(9, 5), (5, 9)])
def test_lstsq(driver, shape):
    a = torch.randn(2, *shape)
    for b in torch.randn(2, shape[0], 3), torch.randn(2, shape[0]):
        same_as_cpu(linalg.lstsq, a, b, driver=driver, **CLOSE)


def test_deficient_rank():
    a, b = torch.randn(2, 9, 2) @ torch.randn(2, 2, 5), torch.randn(2, 9, 3)
    same_as_cpu(linalg.lstsq, a, b, 1e-4, driver="gelsd", **CLOSE)
    same_as_cpu(lambda a: (linalg.pinv(a, rtol=1e-4), linalg.matrix_rank(a)), a, **CLOSE)
    a[1, :, 0] = 0
    with pytest.raises(linalg.LinAlgError, match=r"Batch element 1.*full rank"):
        linalg.lstsq(a.to("keel"), b.to("keel"), driver="gels")


def test_matrix_exp_at_every_scale():
    a = torch.randn(6, 5, 5) * torch.tensor([0, 1e-4, 0.1, 1, 3, 1]).view(6, 1, 1)
    a[5] = 50 * (a[5] - a[5].T)
    same_as_cpu(linalg.matrix_exp, a.requires_grad_(), **CLOSE)


def test_matrix_exp_of_halves_is_computed_in_float32():
    a = torch.randn(3, 5, 5).half()
    torch.testing.assert_close(linalg.matrix_exp(a.to("keel")).cpu(), linalg.matrix_exp(a.float()).half())


def test_matrix_exp_of_a_matrix_that_is_not_finite():
    a = torch.randn(3, 5, 5)
    a[0, 1, 1], a[2, 0, 3] = torch.nan, torch.inf
    result = linalg.matrix_exp(a.to("keel")).cpu()
    assert result[::2].isnan().all()
    torch.testing.assert_close(result[1], linalg.matrix_exp(a[1]), **CLOSE)


def test_cross():
    same_as_cpu(linalg.cross, torch.randn(4, 3, 1, requires_grad=True), torch.randn(1, 3, 5), dim=1)
    same_as_cpu(linalg.cross, torch.randint(-9, 9, (5, 3)), torch.randint(-9, 9, (5, 3)))
    with pytest.raises(RuntimeError, match="must have length 3"):
        linalg.cross(*torch.ones(2, 4).to("keel"))
