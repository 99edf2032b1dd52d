import pytest
import torch

from torch_keel.kernels.gemm import matmul

CLOSE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def int4(rows, columns, group, inner_tiles, dtype):
    """The arguments that follow the input, on Keel, and the weights that they stand for."""
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
    scales = (torch.randn(columns // group, rows, 2) / 32).to(dtype)
    scale, zero = scales.float().repeat_interleave(group, 0).permute(2, 1, 0)
    tiles = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).to("keel"), inner_tiles)
    return (tiles, group, scales.to("keel")), (codes - 8.0) * scale + zero


@pytest.mark.parametrize(
    ("tokens", "rows", "columns", "group", "inner_tiles", "dtype"),
    [(1, 24, 2304, 64, 8, torch.bfloat16), (7, 8, 96, 32, 4, torch.float32), (37, 72, 160, 32, 2, torch.float16),
     (20, 16, 256, 256, 8, torch.float32)],
)  # fmt: skip
def test_int4(tokens, rows, columns, group, inner_tiles, dtype):
    (given, weights), x = int4(rows, columns, group, inner_tiles, dtype), (torch.randn(tokens, columns) / 4).to(dtype)
    got = torch._weight_int4pack_mm(x.to("keel"), *given)
    torch.testing.assert_close(got.cpu(), (x.float() @ weights.T).to(dtype), rtol=CLOSE[dtype], atol=CLOSE[dtype])


def test_a_long_prompt_expands_some_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(matmul, "_WORTH_EXPANDING", 8)
    monkeypatch.setattr(matmul, "uses_tensor_cores", lambda *_: True)
    x, weights, scales = torch.randn(9, 32), torch.randint(-128, 128, (77, 32), dtype=torch.int8), torch.rand(77)
    got = torch._weight_int8pack_mm(*(each.to("keel") for each in (x, weights, scales)))
    torch.testing.assert_close(got.cpu(), x @ weights.float().T * scales, rtol=1e-4, atol=1e-3)
    given, weights = int4(72, 32, 32, 2, torch.float32)
    torch.testing.assert_close(torch._weight_int4pack_mm(x.to("keel"), *given).cpu(), x @ weights.T)


def test_int4_is_laid_out_as_on_cuda():
    """There, lane 4r + q of a tile has columns 2q and 2q + 1 of each 8 in row r: the even ones in a word's low half."""
    codes = torch.zeros(8, 64, dtype=torch.uint8)
    codes[3, 16 + 4 + 2] = 0x5A  # columns 44 and 45
    tiles = torch._convert_weight_to_int4pack(codes.to("keel"), 8).cpu()
    assert tiles.shape == (1, 1, 32, 4) and tiles.nonzero().tolist() == [[0, 0, 14, 1]]
    assert tiles[0, 0, 14, 1] == 0x00A00050


def test_bad_int4_weights_raise_before_any_launch(launches):
    (tiles, group, scales), _ = int4(8, 128, 32, 8, torch.bfloat16)
    x, others = torch.empty(1, 128, dtype=torch.bfloat16, device="keel"), (tiles.long(), scales.float())
    launches.clear()
    for bad, message in [
        ((x, tiles.view(8, 16), group, scales), "expected weights from"),
        ((x, others[0], group, scales), "expected weights from"),
        ((x, tiles, 48, scales), "group size must be"),
        ((x, tiles, 64, scales), "scales and zeros of shape"),
        ((x, tiles, group, others[1]), "one float dtype"),
        ((x.expand(2, 2, 128), tiles, group, scales), "does not suit"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            torch._weight_int4pack_mm(*bad)
    assert not launches


@pytest.mark.parametrize(("tokens", "columns"), [(1, 64), (3, 37), (33, 48), (12, 37)])
def test_int8(tokens, columns):
    a, b = (torch.randint(-128, 128, (count, columns), dtype=torch.int8) for count in (tokens, 21))
    assert torch._int_mm(a.to("keel"), b.to("keel").t()).cpu().equal(a.int() @ b.int().t())
    x, scales = torch.randn(tokens, columns).half(), (torch.rand(21) / 99).half()
    got = torch._weight_int8pack_mm(*(each.to("keel") for each in (x, b, scales)))
    torch.testing.assert_close(got.cpu(), (x.float() @ b.float().t() * scales).half(), rtol=2e-3, atol=2e-3)


def test_a_token_takes_no_memory_for_the_weights():
    given, _ = int4(256, 256, 64, 8, torch.bfloat16)
    x = torch.ones(1, 256, dtype=torch.bfloat16).to("keel")
    torch.keel.reset_peak_memory_stats()
    before = torch.keel.memory_allocated()
    torch._weight_int4pack_mm(x, *given).cpu()
    assert torch.keel.max_memory_allocated() - before < 256 * 256 / 8


@pytest.mark.parametrize("tokens", [2, 16])
def test_float8(tokens):
    a, b = torch.randn(tokens, 32).to(torch.float8_e5m2), torch.randn(48, 32).to(torch.float8_e4m3fn)
    bias = torch.randn(48).bfloat16()
    for left, right in (torch.rand(()), torch.rand(())), (torch.rand(tokens, 1), torch.rand(1, 48)):
        got = torch._scaled_mm(*(x.to("keel") for x in (a, b.t(), left, right, bias)), out_dtype=torch.bfloat16)
        torch.testing.assert_close(got.cpu(), (a.float() @ b.float().t() * left * right + bias).bfloat16())


def test_float8_in_blocks():
    a, b = (torch.randn(count, 256).to(torch.float8_e4m3fn) for count in (3, 130))
    left, right = torch.rand(3, 2), torch.rand(2, 2)
    got = torch._scaled_mm(*(x.to("keel") for x in (a, b.t(), left, right)), out_dtype=torch.float32)
    want = a.float() * left.kron(torch.ones(1, 128)) @ (b.float().t() * right.kron(torch.ones(128, 128))[:, :130])
    torch.testing.assert_close(got.cpu(), want, rtol=1e-4, atol=1e-4)


def test_empty():
    for tokens, rows, columns in (0, 3, 4), (2, 0, 4), (2, 3, 0), (20, 3, 0):
        a, b = torch.ones(tokens, columns, dtype=torch.int8), torch.ones(columns, rows, dtype=torch.int8)
        assert torch._int_mm(a.to("keel"), b.to("keel")).cpu().equal(torch.zeros(tokens, rows))


def test_sizes_that_change_reuse_plans(caplog):
    caplog.set_level("DEBUG", "torch_keel.templates")
    for tokens, rows, columns in (3, 16, 128), (4, 24, 256), (3, 40, 384), (20, 16, 128), (21, 24, 256), (23, 8, 384):
        (given, weights), x = int4(rows, columns, 32, 4, torch.float32), torch.randn(tokens, columns)
        got = torch._weight_int4pack_mm(x.to("keel"), *given)
        torch.testing.assert_close(got.cpu(), x @ weights.T, rtol=1e-4, atol=1e-4)
    assert not [message for message in caplog.messages if "int4pack_mm" in message]


def test_a_few_tokens_through_a_large_layer_of_halves(monkeypatch):
    monkeypatch.setattr(matmul, "_LARGE_LAYER", 1)
    monkeypatch.setattr(matmul, "_LARGE_SIDE", 1)
    x, weight, bias = torch.randn(72, 5).half().t(), torch.randn(19, 72).half(), torch.randn(19).half()
    with torch.keel.profile() as profile:
        got = torch.nn.functional.linear(*(each.to("keel") for each in (x, weight, bias)))
    assert "product_for_few" in [row.name for row in profile.rows("kernel")]
    torch.testing.assert_close(got.cpu(), (x.float() @ weight.float().T + bias).half())
