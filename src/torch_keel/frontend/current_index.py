"""``to("keel")``, and ``torch.tensor`` through it, ask the C++ guard for the current device, and it always says 0.

Stepping in costs each ``to`` some microseconds, on CPU tensors too. So this waits until another device is made
current, or until ``"cuda"`` is to mean Keel.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_keel.frontend import dispatcher, names

# Each place where PyTorch would run its own ``to``: with and without autograd, under vmap, and for jagged tensors.
_KEYS = ("AutogradCPU", "AutogradPrivateUse1", "CPU", "PrivateUse1", "FuncTorchBatched", "AutogradNestedTensor")


def _with_index(name: str) -> Callable[..., torch.Tensor]:
    op = dispatcher.overload(name)

    def to(*args: Any, **kwargs: Any) -> torch.Tensor:
        return op.decompose(*map(names.resolve, args), **names.resolve_all(kwargs))

    return to


@functools.cache
def install() -> None:
    kernels = {name: _with_index(name) for name in ("to.dtype_layout", "to.device")}
    dispatcher.implement(kernels, *_KEYS)
