import pytest
import torch
import torch.nn.functional as F

from harness import same_as_cpu
from torch_keel.ops import matmul

LOOSE = {"rtol": 1e-4, "atol": 1e-3}


@pytest.mark.parametrize(
    ("m", "n", "depth"), [(128, 192, 64), (67, 131, 35), (1, 300, 200), (300, 2, 77), (5, 7, 3), (20, 20, 0), (0, 9, 4)]
)
def test_shapes_with_gradients(m, n, depth):
    a, b, bias = (torch.randn(shape, requires_grad=True) for shape in ((m, depth), (depth, n), (n,)))
    same_as_cpu(torch.addmm, bias, a, b, **LOOSE)


@pytest.mark.parametrize("depth", [9000, 150_001])
def test_deep_products_are_split(depth):
    a, b = (torch.randint(-2, 3, shape).float() for shape in ((12, depth), (depth, 9)))
    same_as_cpu(lambda c, a, b: torch.addmm(c, a, b, alpha=2, beta=-1), torch.ones(12, 1), a, b, rtol=0, atol=0)


def test_batches_strides_and_broadcasting():
    a, b = torch.randn(3, 2, 40, 50), torch.randn(2, 61, 24)
    same_as_cpu(lambda a, b: a[..., 1:, ::2] @ b[:, 3:28], a, b, **LOOSE)
    same_as_cpu(torch.bmm, torch.randn(5000, 3, 4), torch.randn(5000, 4, 3), **LOOSE)
    same_as_cpu(torch.addbmm, torch.randn(24), torch.randn(2, 9, 61), b, **LOOSE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.complex64])
@pytest.mark.parametrize(("m", "n", "depth"), [(72, 136, 96), (37, 21, 19)])
def test_dtypes(dtype, m, n, depth):
    a, b = (torch.randint(-1, 2, shape).to(dtype) for shape in ((m, depth), (depth, n)))
    if dtype.is_complex:
        a = a + 1j * a.roll(1)
    same_as_cpu(lambda a, b: (a @ b, a.mH @ a, torch.vdot(a[0], a[1])), a, b, rtol=0, atol=0)


def test_high_precision_keeps_sixteen_bits_and_highest_keeps_all(monkeypatch):
    monkeypatch.setattr(matmul, "may_split", lambda *_: True)
    a, b = torch.randn(40, 72), torch.randn(72, 24)
    want, errors = a.double() @ b.double(), {}
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors[precision] = ((a.to("keel") @ b.to("keel")).cpu() - want).norm() / want.norm()
    assert errors["highest"] < 5e-7 < errors["high"] < 2e-5


def test_linear_in_every_mode_of_autograd():
    def everything(x, weight, bias):
        y = F.linear(x.transpose(0, 1), weight, bias)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        with torch.no_grad():
            plain = F.linear(x[0, 0], weight)
        with torch.inference_mode():
            inferred = F.linear(x, weight, bias)
        tangent = torch.func.jvp(lambda x: F.linear(x, weight.detach()), (x.detach(),), (x.detach(),))[1]
        return y, slope, plain, inferred.clone(), tangent

    same_as_cpu(everything, *(torch.randn(shape, requires_grad=True) for shape in ((3, 5, 12), (9, 12), (9,))), **LOOSE)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        F.linear(torch.ones(2, 3, device="keel"), torch.ones(2, 4, device="keel"))


def test_beta_zero_ignores_nan():
    a = torch.randn(20, 20)
    same_as_cpu(torch.addmm, torch.full((20, 20), torch.nan), a, a, beta=0, **LOOSE)


def test_bad_operands_raise_before_any_launch():
    a = torch.ones(3, 4, device="keel")
    with pytest.raises(RuntimeError, match=r"cannot be multiplied \(3x4 and 3x4\)"):
        a @ a
    with pytest.raises(RuntimeError, match="dtype"):
        a @ a.t().half()
    with pytest.raises(RuntimeError, match="same device"):
        a @ torch.ones(4, 3)
