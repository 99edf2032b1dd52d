import copy
import io

import pytest
import torch

pytestmark = [
    pytest.mark.skipif(not hasattr(torch, "quantize_per_tensor"), reason="this PyTorch has no quantized tensors"),
    pytest.mark.filterwarnings("ignore:.*(quantize_per_tensor|TypedStorage)"),
]


def examples():
    x = torch.randn(2, 3, 4)
    yield from (torch.quantize_per_tensor(x, 0.05, 3, dtype) for dtype in (torch.qint8, torch.quint8, torch.qint32))
    yield torch.quantize_per_channel(x, torch.rand(3) / 9 + 0.01, torch.tensor([1, 0, -4]), 1, torch.qint8)
    yield torch.quantize_per_channel(x, torch.rand(2) / 9 + 0.01, torch.tensor([9.5, 80.0]), 0, torch.quint8)


def test_holding_moving_and_dequantizing():
    for want in examples():
        module = torch.nn.Module()
        module.register_buffer("x", want)
        x = module.to("keel").x
        assert (x.device.type, x.is_quantized, x.dtype, x.qscheme()) == ("keel", True, want.dtype, want.qscheme())
        assert "zero_point" in repr(x) and x.int_repr().cpu().equal(want.int_repr())
        torch.save(module.state_dict(), file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location="keel")
        module.load_state_dict(loaded)
        for twin in (x, copy.deepcopy(x), loaded["x"]):
            assert twin.device == twin.dequantize().device == x.device and twin.cpu().equal(want)
            torch.testing.assert_close(twin.dequantize().cpu(), want.dequantize())


def test_other_ops_fall_back():
    with pytest.raises(NotImplementedError, match="no kernel for it on quantized tensors"):
        next(examples()).to("keel").relu()
