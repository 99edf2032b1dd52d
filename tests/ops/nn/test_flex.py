import logging
import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention, noop_mask

from torch_keel.ops.nn import flex


@pytest.fixture
def unfused(caplog):
    """Gives the reasons why calls were not fused."""
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "torch_keel.flex")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "torch_keel.flex"]


def written_out(q, k, v, score_mod, mask_mod):
    """The CPU has no backward pass for flex attention. Its modifiers broadcast, so this is the same by plain ops."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[3])
    position = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *position).masked_fill(~mask_mod(*position), -math.inf)
    is_blind = scores.isneginf().all(-1, keepdim=True)
    seen = scores.masked_fill(is_blind, 0)
    log_sums = seen.logsumexp(-1).masked_fill(is_blind[..., 0], -math.inf)
    return seen.softmax(-1).masked_fill(is_blind, 0) @ v, log_sums, scores.amax(-1)


def check(mods, shapes, captured=(), block=32, attend=flex_attention, dtype=torch.float32, tolerance=1e-4):
    """`mods(*captured)` gives score_mod and mask_mod."""
    sides = [torch.randn(shape).to(dtype).float().requires_grad_() for shape in (shapes[0], shapes[1], shapes[-1])]
    moved = [x.detach().to("keel", dtype).requires_grad_() for x in sides]
    moved += [x.detach().to("keel").requires_grad_(x.requires_grad) for x in captured]
    score_mod, mask_mod = mods(*moved[3:])
    mask = block and create_block_mask(mask_mod, *shapes[0][:3], shapes[1][2], "keel", block)
    out, aux = attend(*moved[:3], score_mod, mask, enable_gqa=True, return_aux=AuxRequest(True, True))
    results, seed = [], torch.randn(out.shape)
    for found, given in (((out, *aux), moved), (written_out(*sides, *mods(*captured)), [*sides, *captured])):
        loss = (found[0] * seed.to(found[0].device)).sum() + found[1].clamp(min=-99).sin().sum()
        results.append(
            [x.float().cpu() for x in (*found, *torch.autograd.grad(loss, [x for x in given if x.requires_grad]))]
        )
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def capped_window():
    return lambda s, b, h, i, j: 3 * torch.tanh(s / 3), lambda b, h, i, j: (i >= j) & (i - j < 70)


def biased_documents(slopes, documents):
    def mask(b, h, i, j):
        return (documents[-1][i] == documents[b, j]) & (i % 7 != h)  # some queries see nothing

    return lambda s, b, h, i, j: torch.where(j > 2, s + slopes[h] * (j - i).abs() / 9, s * 0.5), mask


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2)])
def test_a_sliding_window(dtype, tolerance, unfused):
    check(capped_window, [(1, 2, 200, 16), (1, 2, 170, 16)], dtype=dtype, tolerance=tolerance)
    assert not unfused()


@pytest.mark.parametrize("attend", [flex_attention, torch.compile(flex_attention, fullgraph=True)])
def test_captured_tensors_groups_of_heads_and_odd_blocks(attend, unfused):
    captured = torch.randn(4), torch.randint(3, (2, 90)).sort().values
    check(biased_documents, [(2, 4, 90, 8), (1, 2, 90, 8), (1, 2, 90, 12)], captured, (24, 10), attend)
    assert not unfused()


def test_decoding_with_split_keys_and_an_offset(unfused):
    def mods(offset):
        return lambda s, b, h, i, j: s, lambda b, h, i, j: (j <= i + offset) & (j // 300 != 1)

    check(mods, [(1, 2, 1, 16), (1, 1, 2100, 16)], [torch.tensor(1900)], 128)
    assert not unfused()


def test_with_no_block_mask(unfused):
    check(lambda: (lambda s, b, h, i, j: s + h - j / 8, noop_mask), [(2, 2, 40, 8), (2, 2, 33, 8)], block=None)
    assert not unfused()


def test_what_is_not_fused_goes_a_few_queries_at_a_time(monkeypatch, unfused):
    monkeypatch.setattr(flex, "_MOST_SCORES", 4000)
    captured = torch.randn(2, requires_grad=True), torch.randint(3, (1, 70)).sort().values
    check(biased_documents, [(1, 2, 70, 8)] * 2, captured)
    check(
        lambda x: (lambda s, b, h, i, j: s + x.cumsum(0)[i], capped_window()[1]), [(1, 2, 70, 8)] * 2, [torch.randn(70)]
    )
    assert len(unfused()) == 3


def test_skipped_blocks_are_never_read():
    q, k = torch.randn(2, 1, 1, 256, 16, device="keel")
    k[:, :, :128] = math.nan
    counts, indices = torch.ones(1, 1, 2, dtype=torch.int32), torch.ones(1, 1, 2, 2, dtype=torch.int32)
    got = flex_attention(q, k, k, block_mask=BlockMask.from_kv_blocks(counts, indices).to("keel"))
    want = torch.nn.functional.scaled_dot_product_attention(q.cpu(), *[k[:, :, 128:].cpu()] * 2)
    torch.testing.assert_close(got.cpu(), want)


def test_autocast_and_a_bad_index():
    q, bias = torch.randn(1, 1, 20, 16, device="keel"), torch.zeros(19, device="keel")
    with torch.autocast("keel", torch.float16):
        assert flex_attention(q, q, q).dtype == torch.float16
    with pytest.raises(IndexError, match="captured tensor"):
        flex_attention(q, q, q, lambda s, b, h, i, j: s + bias[j]).cpu()
