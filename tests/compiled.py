"""What the tests of torch.compile share."""

import torch
from torch.utils._pytree import tree_leaves

from harness import to_keel


def outcome(function, args, seed=0):
    """The results, the arguments afterwards, and the gradients, from fresh copies of CPU tensors."""
    args = [to_keel(x) for x in args]
    torch.manual_seed(seed)
    results = tree_leaves(function(*args))
    roots = [x for x in results if x.requires_grad]
    leaves = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    seeds = [torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x) for x in roots]
    grads = torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots else []
    return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in (*results, *args, *grads)]


def same_as_eager(function, *args, calls=3, compiled=None, **tolerances):
    """The first call is launched step by step, and later ones are replayed."""
    compiled = compiled or torch.compile(function, fullgraph=True)
    for seed in range(calls):
        got, want = outcome(compiled, args, seed), outcome(function, args, seed)
        torch.testing.assert_close(got, want, equal_nan=True, **tolerances)
    return compiled


def launches(function, *args):
    """The name of each launch, once for each time that it runs."""
    args = [to_keel(x) for x in args]
    function(*args)
    with torch.keel.profile() as profile:
        function(*args)
    return sorted(row.name for row in profile.rows() for _ in range(row.launches))


def peak_memory(function):
    function()
    torch.keel.reset_peak_memory_stats()
    before = torch.keel.memory_allocated()
    function()
    return torch.keel.max_memory_allocated() - before
