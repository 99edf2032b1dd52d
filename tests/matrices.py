"""Hard matrices, and the measure that results are held to: a backward error within ten times the CPU's."""

import pytest
import torch
from torch.linalg import matrix_norm
from torch.utils._pytree import tree_map

from harness import has


def hard_matrices(m, n, dtype=torch.float32):
    """Random, ill-conditioned, badly scaled, with a zero diagonal, huge and tiny."""
    if dtype in (torch.float64, torch.complex128) and not has("float64"):
        pytest.skip("this device has no float64")
    a = torch.randn(6, m, n, dtype=dtype)
    u, values, vh = torch.linalg.svd(a[1], full_matrices=False)
    a[1] = u * torch.logspace(0, -6, len(values)) @ vh
    a[2] *= torch.logspace(-4, 4, m)[:, None] * torch.logspace(3, -3, n)
    if min(m, n) > 1:
        a[3].diagonal().zero_()
    a[4] *= 1e15
    a[5] *= 1e-15
    return a


def exactly(x):
    return x.cpu().to(torch.complex128)


def distance(a, b):
    return matrix_norm(a - b) / matrix_norm(b).clamp_min(1e-300)


def from_orthogonal(q):
    return distance(q.mH @ q, torch.eye(q.shape[-1], dtype=q.dtype))


def residual(a, x, b):
    return matrix_norm(a @ x - b) / (matrix_norm(a) * matrix_norm(x))


def as_good_as_cpu(function, errors, *args):
    """`errors(results, *args)` gives a list of errors, each with an element for each matrix."""
    ours, theirs = (
        torch.stack(errors(tree_map(exactly, function(*(x.to(device) for x in args))), *map(exactly, args)))
        for device in ("keel", "cpu")
    )
    assert (ours <= 10 * theirs.clamp_min(torch.finfo(args[0].dtype).eps / 2)).all(), (ours, theirs)
