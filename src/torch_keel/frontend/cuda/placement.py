"""Tensors that are made on ``"cuda"``, or moved there, end up on Keel.

This is done in the dispatcher, so it holds on every thread and costs the ops on those tensors nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_keel.frontend import NAME, current_index, dispatcher, names
from torch_keel.frontend.api.selection import DeviceLike, index_of
from torch_keel.frontend.wrapping import around, replace


def cuda(tensor: torch.Tensor, device: DeviceLike = None, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    return tensor.to(NAME if device is None else torch.device(NAME, index_of(device)), **options)


def _placed_by_argument() -> list[str]:
    """The ops that are sent to the device that an argument names: the factories, ``to`` and ``_to_copy``."""
    ops = torch._C._dispatch_get_registrations_for_dispatch_key("BackendSelect")
    ours = [op.removeprefix("aten::") for op in ops if op.startswith("aten::")]
    return [op for op in ours if any(each.name == "pin_memory" for each in dispatcher.overload(op)._schema.arguments)]


def _redirected(name: str) -> Callable[..., torch.Tensor]:
    op = dispatcher.overload(name)
    return lambda *args, **kwargs: op(*args, **names.resolve_all(kwargs))


def _fake(original: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """``torch.compile`` traces with fake tensors, which are made before the dispatcher sees the device."""
    return original(mode, op, types, args, names.resolve_all(kwargs or {}))


def install() -> None:
    current_index.install()
    dispatcher.implement({name: _redirected(name) for name in _placed_by_argument()}, "CUDA")
    around(FakeTensorMode, "dispatch")(_fake)
    replace(torch.Tensor, "cuda", cuda)
