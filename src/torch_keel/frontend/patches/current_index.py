"""``to("keel")``, and ``torch.tensor`` through it, ask the C++ guard for the current device, and it always says 0.

Stepping in costs each ``to`` some microseconds, on CPU tensors too. So this waits until another device is made current.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_keel.frontend import NAME, dispatcher
from torch_keel.runtime import devices


def _with_index(name: str) -> Callable[..., torch.Tensor]:
    op, bare = dispatcher.overload(name), torch.device(NAME)

    def resolve(value: Any) -> Any:
        return torch.device(NAME, devices.current()) if isinstance(value, torch.device) and value == bare else value

    def to(*args: Any, **kwargs: Any) -> torch.Tensor:
        return op.decompose(*map(resolve, args), **{key: resolve(value) for key, value in kwargs.items()})

    return to


@functools.cache
def install() -> None:
    kernels = {name: _with_index(name) for name in ("to.dtype_layout", "to.device")}
    dispatcher.implement(kernels, "AutogradCPU", "AutogradPrivateUse1", "CPU", "PrivateUse1")
