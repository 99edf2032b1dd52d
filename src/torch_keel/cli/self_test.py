"""A short test of each family of kernels against the CPU. ``keel doctor`` runs them in a child process."""

import json
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_keel.frontend import NAME, api


def _draws_are_uniform(x: torch.Tensor) -> torch.Tensor:
    draws = torch.rand(20_000, device=x.device).cpu()
    return ((draws.mean() - 1 / 2).abs() < 0.02) & ((draws.var() - 1 / 12).abs() < 0.01)


# Each takes a float32 tensor of shape (3, 4, 18, 18). Where the result has a gradient, that is compared too.
TESTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "copies": lambda x: torch.cat([x.transpose(1, 3).contiguous(), x.permute(0, 3, 2, 1)]),
    "elementwise": lambda x: (x * 30).sin() + x.tanh() * x.exp(),
    "integers": lambda x: (x.detach() > 0).long() * (2**40 + 1) // 7,
    "halves": lambda x: (x.detach().half() * 2).bfloat16(),
    "reductions": lambda x: x.sum((0, 2)) + x.amax((0, 3)),
    "matmul": lambda x: x.view(54, 72) @ x.view(72, 54),
    "convolution": lambda x: F.conv2d(x, x[:, :, :3, :3], padding=1),
    "pooling": lambda x: F.max_pool2d(x, 2),
    "normalization": lambda x: F.batch_norm(x, None, None, training=True) * F.layer_norm(x, [18]),
    "softmax": lambda x: x.log_softmax(-1) * x,
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "indexing": lambda x: x[:, torch.tensor([3, 0, 3]).to(x.device)],
    "sort and scan": lambda x: x.detach().flatten(1).sort().values.cumsum(1),
    "linear algebra": lambda x: torch.linalg.solve(x.detach() + 20 * torch.eye(18).to(x.device), x.detach()),
    "random numbers": _draws_are_uniform,
}


def _outcome(name: str, device: str) -> list[Any]:
    torch.manual_seed(0)
    x = torch.randn(3, 4, 18, 18).to(device).requires_grad_()
    result = TESTS[name](x)
    gradients = torch.autograd.grad(result, x, result.detach()) if result.requires_grad else ()
    return [tensor.detach().cpu() for tensor in (result, *gradients)]


def check(name: str, device: str) -> None:
    with api.configure(fallback="error"):
        outcome = _outcome(name, device)
    for got, expected in zip(outcome, _outcome(name, "cpu")):
        slack = 1e-4 * expected.abs().max().item() if expected.is_floating_point() else 0
        torch.testing.assert_close(got, expected, rtol=0, atol=slack)


def main() -> None:
    index, *names = sys.argv[1:]
    for name in names:
        try:
            check(name, f"{NAME}:{index}")
            result = {}
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {' '.join(str(error).split())}"}
        print(json.dumps(result), flush=True)
