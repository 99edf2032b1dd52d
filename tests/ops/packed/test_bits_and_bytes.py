import copy

import pytest
import torch

from compiled import launches

bnb = pytest.importorskip("bitsandbytes")
F = bnb.functional


def on_cpu(state):
    state = copy.deepcopy(state)
    state.to("cpu")
    return state


@pytest.mark.parametrize(
    ("shape", "kind", "nested", "storage", "dtype"),
    [((40, 576), "nf4", True, torch.uint8, torch.float16), ((13, 37), "fp4", False, torch.uint8, torch.float32),
     ((9, 100), "fp4", True, torch.bfloat16, torch.float32)],
)  # fmt: skip
def test_four_bits(shape, kind, nested, storage, dtype):
    weight, options = torch.randn(shape, dtype=dtype) / 8, {"quant_type": kind, "quant_storage": storage}
    codes, state = F.quantize_4bit(weight.to("keel"), compress_statistics=nested, **options)
    assert codes.cpu().view(torch.uint8).equal(F.quantize_4bit(weight, **options)[0].view(torch.uint8))
    with torch.compiler.set_stance("force_eager"):
        decoded = F.dequantize_4bit(codes.cpu(), on_cpu(state))
    torch.testing.assert_close(F.dequantize_4bit(codes, state).cpu(), decoded)
    bias, close = torch.randn(shape[0], dtype=dtype), 1e-5 if dtype == torch.float32 else 1e-2
    for tokens in 1, 19:
        x = torch.randn(1, tokens, shape[1], dtype=dtype)
        got = bnb.matmul_4bit(x.to("keel"), codes, state, bias=bias.to("keel"))
        torch.testing.assert_close(got.cpu(), torch.nn.functional.linear(x, decoded, bias), rtol=close, atol=close)
    got = F.gemv_4bit(x[:, :1].to("keel"), codes.t(), state=state)
    torch.testing.assert_close(got.cpu(), x[:, :1] @ decoded.T, rtol=close, atol=close)


def test_bad_weights_raise():
    codes, state = F.quantize_4bit(torch.randn(8, 64, device="keel"), quant_type="nf4")
    x, product = torch.ones(1, 64, device="keel"), torch.ops.bitsandbytes.gemm_4bit
    for bad, message in [
        ((codes[1:], [8, 64], state.absmax, 64, "nf4"), "cannot be packed"),
        ((codes, [8, 64], state.absmax, 32, "nf4"), "expected absmax to be 16"),
        ((codes, [8, 64], state.absmax, 48, "nf4"), "block size must be"),
        ((codes, [16, 32], state.absmax, 64, "nf4"), "does not suit"),
        ((codes, [8, 64], state.absmax, 64, "af4"), "quant_type must be"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            product(x, *bad)


def test_a_compiled_layer_is_one_launch():
    layer = bnb.nn.Linear4bit(64, 32, compute_dtype=torch.float32, quant_type="nf4").to("keel")
    function, x = lambda x: layer(x).relu(), torch.randn(1, 64, device="keel")
    with torch.no_grad():
        want, compiled = function(x), torch.compile(function, fullgraph=True)
        torch.testing.assert_close(compiled(x), want)
        assert launches(compiled, x.cpu()) == ["gemm_4bit+relu"]


def test_int8():
    layer = bnb.nn.Linear8bitLt(64, 24, has_fp16_weights=False, threshold=2.5).half().eval()
    ours, x = copy.deepcopy(layer).to("keel"), torch.randn(5, 64).half()
    with torch.no_grad():
        torch.testing.assert_close(ours(x.to("keel")).cpu(), layer.to("cpu")(x), rtol=1e-2, atol=1e-2)
    learning = bnb.nn.Linear8bitLt(64, 24).half().to("keel")
    learning(x.to("keel")).sum().backward()
    torch.testing.assert_close(learning.weight.grad.cpu(), x.sum(0).expand(24, 64), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdamW8bit", "Lion8bit", "AdEMAMix8bit", "AdamW32bit"])
@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_optimizers(name):
    start, grads, moves = torch.randn(50, 90), torch.randn(3, 50, 90), []
    for device in "keel", "cpu":
        weight = torch.nn.Parameter(start.to(device, copy=True))
        optimizer = getattr(bnb.optim, name)([weight], lr=0.01)
        for grad in grads:
            weight.grad = grad.to(device, copy=True)
            optimizer.step()
        moves.append(weight.detach().cpu() - start)
    assert (moves[0] - moves[1]).norm() < 0.01 * moves[1].norm()
