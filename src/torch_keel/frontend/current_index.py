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


def _as_tensor(number: complex) -> torch.Tensor:
    """A tensor that C++ made from a Python number reaches a kernel as that number, but must leave it as a tensor."""
    dtype = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}[type(number)]
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


def _with_index(name: str) -> Callable[..., torch.Tensor]:
    op = dispatcher.overload(name)

    def to(source: torch.Tensor | complex, *args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = source if isinstance(source, torch.Tensor) else _as_tensor(source)
        return op.decompose(tensor, *map(names.resolve, args), **names.resolve_all(kwargs))

    return to


@functools.cache
def install() -> None:
    kernels = {name: _with_index(name) for name in ("to.dtype_layout", "to.device")}
    dispatcher.implement(kernels, *_KEYS)
