import pytest
import torch
import torch.nn.functional as F

from compiled import launches, same_as_eager


def rotated(x, cos, sin, middle=4):
    return x * cos + torch.cat([-x[..., middle:], x[..., :middle]], -1) * sin


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rotary_embedding_is_one_launch_that_rounds_alike(dtype):
    args = torch.randn(2, 3, 4, 8).to(dtype).transpose(1, 2), *torch.randn(2, 3, 8).to(dtype)
    assert launches(same_as_eager(rotated, *args, calls=1, rtol=0, atol=0), *args) == ["rotary"]


def test_what_only_resembles_it_is_left_alone():
    x, (cos, sin) = torch.randn(3, 8), torch.randn(2, 2, 3, 8)
    same_as_eager(lambda x, cos, sin: (rotated(x, cos[0], sin[0], 3), rotated(x, cos, sin)), x, cos, sin, calls=1)


def normed(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def test_rms_norm_is_one_launch_and_keeps_its_gradient():
    x, weight = torch.randn(2, 96).bfloat16(), torch.randn(96).bfloat16()
    assert len(launches(same_as_eager(normed, x, weight, calls=1), x, weight)) == 1
    same_as_eager(normed, x.float().requires_grad_(), weight.float(), calls=1)


def test_repeated_heads_are_not_copied():
    def attend(query, key, value, mask):
        key, value = (x[:, :, None].expand(1, 2, 3, 5, 8).reshape(1, 6, 5, 8) for x in (key, value))
        return F.scaled_dot_product_attention(query, key, value, mask)

    args = torch.randn(1, 6, 1, 8), *torch.randn(2, 1, 2, 5, 8), torch.randn(1, 6, 1, 5)
    assert len(launches(same_as_eager(attend, *args, calls=1), *args)) == 1
    same_as_eager(attend, *(x.clone().requires_grad_() for x in args[:3]), args[3], calls=1)
