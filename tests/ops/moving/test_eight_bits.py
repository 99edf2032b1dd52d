import pytest
import torch

from harness import same_as_cpu
from torch_keel.ops.moving.eight_bits import FLOAT8


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_float8_is_read(dtype):
    same_as_cpu(lambda codes: codes.view(dtype).float(), torch.arange(256).byte(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_float16_and_its_neighbours_round_as_on_the_cpu(dtype):
    x = torch.arange(2**16).short().view(torch.float16).float()
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x / 2), x * 1e3])
    got, want = x.to("keel").to(dtype).cpu(), x.to(dtype)
    assert (got.float().isnan() & want.float().isnan() | (got.view(torch.uint8) == want.view(torch.uint8))).all()


def test_float8_is_joined_indexed_and_looked_up():
    def moved(x, rows):
        found = [torch.cat([x, x], 1), torch.stack([x, x]), x[rows], x.index_select(1, rows), torch.embedding(x, rows)]
        x[rows[:2]] = x[2:4].clone()
        return [each.view(torch.uint8) for each in (*found, x)]

    x, rows = torch.randn(5, 6).to(torch.float8_e4m3fn), torch.tensor([3, 0, 3])
    for got, want in zip(moved(x.to("keel"), rows.to("keel")), moved(x, rows), strict=True):
        assert got.cpu().equal(want)
