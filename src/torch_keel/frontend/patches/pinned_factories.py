"""A factory called with ``pin_memory=True`` asks for the C++ allocator that `pinned_memory` does without.

The only way in is the CPU's ``empty``, at some microseconds for every CPU factory call. So this waits for a program
that is likely to need it: one written for CUDA, or one that uses ``DistributedDataParallel``.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_keel.frontend import dispatcher
from torch_keel.frontend.patches import pinned_memory


def _labelling(name: str) -> Callable[..., torch.Tensor]:
    original = torch.library.get_kernel(f"aten::{name}", "CPU")

    def factory(keys: torch._C.DispatchKeySet, *args: Any, pin_memory: bool | None = None, **kwargs: Any) -> Any:
        tensor = original.call_boxed(keys, *args, **kwargs)
        return pinned_memory.label(tensor) if pin_memory else tensor

    return factory


@functools.cache
def install() -> None:
    kernels = {name: _labelling(name) for name in ("empty.memory_format", "empty_strided")}
    dispatcher.implement(kernels, "CPU", with_keyset=True)
