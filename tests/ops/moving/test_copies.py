import pytest
import torch

from harness import same_as_cpu
from torch_keel.runtime.stream import transfers

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]


@pytest.mark.parametrize("dtype", DTYPES)
def test_conversions(dtype):
    x = torch.rand(4099) * 100
    same_as_cpu(
        lambda x: (x.to(dtype), x.to(dtype).to(torch.complex64), x[3:].to(dtype)[1:].clone()), x, rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_round_to_even_at_every_edge(dtype):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = halves.float()
    values = values[(values == 0) | ~(values.abs() < 2.0**-120)]  # float32 arithmetic may flush its own denormals
    middles = (values[1:].double() / 2 + values[:-1].double() / 2).float()
    same_as_cpu(lambda x: x.to(dtype), torch.cat([values, middles, middles.nextafter(values[1:])]), rtol=0, atol=0)
    same_as_cpu(lambda x: x.float(), values.to(dtype), rtol=0, atol=0)


def test_copies_keep_every_bit():
    bits = torch.randint(-(2**31), 2**31, (50, 60), dtype=torch.int32)
    assert bits.view(torch.float32).to("keel").t().contiguous().cpu().view(torch.int32).equal(bits.t())


def test_a_large_transfer_is_shared_among_threads(monkeypatch):
    monkeypatch.setattr(transfers, "_COPIERS", 3)
    monkeypatch.setattr(transfers, "_WORTH_SHARING", 1000)
    x = torch.randint(256, (5_000_011,), dtype=torch.uint8)
    assert x.to("keel").cpu().equal(x)


def test_layouts():
    x = torch.randn(4, 6, 10, 12)
    same_as_cpu(
        lambda x: (x.permute(2, 0, 3, 1).clone(), x[:, ::2, 1:].mT.clone(), x[0, 0, 0, 0].clone()), x, strides=True
    )
    same_as_cpu(lambda x: x.contiguous(memory_format=torch.channels_last), x, strides=True)
    same_as_cpu(lambda x, y: x[1:, :, ::3].copy_(y), x, torch.arange(12))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_large_transposes(dtype):
    x = torch.randn(3, 24, 16, 20).to(dtype)
    same_as_cpu(lambda x: (x.contiguous(memory_format=torch.channels_last), x.view(72, 320).t().contiguous()), x)


def test_lazy_conjugates():
    z = torch.randn(5, 3, dtype=torch.complex64)
    same_as_cpu(lambda z: (z.conj(), z.mH.contiguous(), z.conj().imag, z.clone().conj().copy_(z)), z)


def test_overlap_is_refused_or_made_safe():
    x = torch.arange(16.0).to("keel")
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].copy_(x[:-1])
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:1].expand(4).copy_(x[4:8])
    same_as_cpu(lambda x: x[::2].copy_(x[1::2]), torch.arange(16.0))


def test_resize_keeps_data_and_aliases():
    x = torch.arange(4.0).to("keel")
    view = x[1:]
    x.resize_(5000)[:4].add_(1)
    del x
    assert view.tolist() == [2, 3, 4]


def test_fill_refuses_what_the_dtype_cannot_hold():
    with pytest.raises(RuntimeError, match="overflow"):
        torch.full((3,), 300, dtype=torch.int8, device="keel")
    assert torch.full((2,), 2**62 + 1, device="keel").tolist() == [2**62 + 1] * 2
