import pytest
import torch

from harness import same_as_cpu


@pytest.mark.parametrize("shape", [(2, 3, 5), (3, 20, 64), (2, 0, 3)])
def test_flip_roll_and_triangles(shape):
    x = torch.randn(shape)
    same_as_cpu(lambda x: (x.flip(0, 2), x.mT.flip(1), x.roll(-7), x.roll((1, 9, 4), (0, 2, 2))), x, strides=True)
    same_as_cpu(lambda x: (x.tril(), x.mT.triu(2), x.tril(-(2**40)), x.triu_(-1)), x)


def test_other_dtypes():
    z = torch.randn(4, 5, dtype=torch.complex128)
    same_as_cpu(lambda z, m: (z.flip(1), z.tril(), m.roll(1, 0), m.triu(), m[0, 0].flip(0)), z, z.real > 0)
