import pytest
import torch

from harness import same_as_cpu

CLOSE = {"rtol": 1e-5, "atol": 1e-5}


@pytest.mark.parametrize("length", [1, 8, 60, 97, 1000, 4096, 5003, 49_152])
def test_any_length(length):
    x = torch.randn(3, length, dtype=torch.cfloat)
    same_as_cpu(torch.fft.fft, x, norm="ortho", **CLOSE)
    same_as_cpu(torch.fft.ifft, x, norm="ortho", **CLOSE)


@pytest.mark.parametrize("length", [8, 17])
def test_real_signals_and_their_gradients(length):
    same_as_cpu(torch.fft.rfft2, torch.randn(4, length, requires_grad=True), **CLOSE)
    same_as_cpu(torch.fft.irfft, torch.randn(3, 9, dtype=torch.cfloat, requires_grad=True), length, **CLOSE)


def test_along_an_outer_axis():
    same_as_cpu(torch.fft.fft, torch.randn(60, 3, 5, dtype=torch.cfloat), dim=0, strides=True, **CLOSE)


def test_float64_is_not_narrowed():
    same_as_cpu(torch.fft.fft, torch.randn(2, 19, dtype=torch.cdouble), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("function", [torch.fft.rfft, torch.fft.fftn, torch.fft.hfft])
def test_half_precision(function):
    x = torch.randn(4, 8).half()
    got, want = function(x.to("keel"), norm="ortho").cpu(), function(x.float(), norm="ortho")
    assert got.dtype == (torch.complex32 if want.is_complex() else torch.float16)
    torch.testing.assert_close(got.to(want.dtype), want, rtol=2e-3, atol=2e-3)


def test_half_precision_there_and_back():
    x = torch.randn(4, 8, device="keel").half().requires_grad_()
    back = torch.fft.irfft(torch.fft.rfft(x))
    back.sum().backward()
    torch.testing.assert_close((back, x.grad), (x, torch.ones_like(x)), rtol=5e-3, atol=5e-3)
