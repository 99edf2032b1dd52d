"""What ops on batches of images share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_keel.bridge import ask_cpu
from torch_keel.plans.view import Shape, View


def batched(view: View, spatial: int) -> View:
    """With a batch axis, which many ops let their caller leave out."""
    return view.unsqueeze(0) if view.ndim == spatial + 1 else view


def result_shape(op: Callable[..., Any], x: View, spatial: int | None, *args: Any) -> Shape:
    """Runs the op on the CPU with a batch of none, for its checks. With `spatial`, the batch axis is optional."""
    whole = x if spatial is None else batched(x, spatial)
    if not x.numel or whole.ndim < 2:
        return ask_cpu.shape_on_blanks(op, x, *args)
    shape = ask_cpu.shape_on_blanks(op, whole.narrow(0, 0, 0), *args)[1:]
    return (x.shape[0], *shape) if whole is x else shape
