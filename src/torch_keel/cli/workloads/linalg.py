"""The table that ``keel bench --only linalg`` prints: five operations at five sizes, in float32."""

from collections.abc import Callable
from functools import partial

import torch

from .catalogue import Setup, Step

_BATCHES = {3: 2**20, 12: 2**20, 32: 2**16, 128: 2**10, 2048: 1}
_ITERATIVE = "eigh", "svd"  # these get a thirty-second of the batch: CUDA's eigh fails at 65,536 matrices


def _workload(op: str, n: int, setup: Setup) -> Step:
    count, n = setup.pick((_BATCHES[n], n), (_BATCHES[n] // 256, min(n, 64 + n // 64)))
    a = torch.randn(max(1, count // 32 if op in _ITERATIVE else count), n, n, device=setup.device)
    if op == "solve":
        return partial(torch.linalg.solve, a, torch.randn_like(a[..., :1]))
    if op in ("cholesky", "eigh"):
        a = a @ a.mT + torch.eye(n, device=setup.device)
    function = getattr(torch.linalg, op)
    return (lambda: function(a)[0]) if op in _ITERATIVE else partial(function, a)


LINALG: dict[str, Callable[[Setup], Step]] = {
    f"{op}_{n}": partial(_workload, op, n) for op in ("solve", "inv", "cholesky", *_ITERATIVE) for n in _BATCHES
}
