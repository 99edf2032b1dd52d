import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from harness import same_as_cpu
from torch_keel.kernels import attention

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def operands(heads=2, queries=12, keys=20):
    shapes = (2, queries, heads, 8), (2, keys, 2, 8), (2, keys, 2, 12)
    return [torch.randn(shape).transpose(1, 2).requires_grad_() for shape in shapes]


def test_masks():
    allowed = torch.rand(2, 1, 12, 20) > 0.3
    allowed[0, 0, 3] = False  # a query that sees no key gives zeros
    same_as_cpu(attend, *operands(), allowed, **LOOSE)
    same_as_cpu(attend, *operands(), torch.randn(12, 20), scale=0.5, **LOOSE)


@pytest.mark.parametrize("causal", [False, True])
def test_grouped_heads_in_many_tiles(monkeypatch, causal):
    monkeypatch.setattr(attention, "_MOST_SCORES", 400)
    same_as_cpu(attend, *operands(heads=4, queries=19), is_causal=causal, enable_gqa=True, **LOOSE)


def test_decoding_one_token():
    same_as_cpu(attend, *(x.detach() for x in operands(queries=1)), **LOOSE)


def test_dropout_uses_one_mask_forward_and_backward():
    query, key, _ = operands(keys=12)
    value = torch.eye(12).expand(2, 2, 12, 12).clone().requires_grad_()  # so that the output is the weights
    moved = [x.detach().to("keel").requires_grad_() for x in (query, key, value)]
    got = attend(*moved, dropout_p=0.25)
    kept = got.detach().cpu() != 0
    assert 0.65 < kept.float().mean() < 0.85
    want = ((query @ key.mT / 8**0.5).softmax(-1) * kept / 0.75) @ value
    seed = torch.randn_like(want)
    ours = [got.detach(), *torch.autograd.grad(got, moved, seed.to("keel"))]
    theirs = [want.detach(), *torch.autograd.grad(want, (query, key, value), seed)]
    torch.testing.assert_close([x.cpu() for x in ours], theirs, **LOOSE)
