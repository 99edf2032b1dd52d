"""Asks PyTorch, while a plan is built, what an op's results look like and whether its arguments are valid."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.bridge.dtypes import DTYPES
from torch_keel.plans.view import View


@contextmanager
def _plainly() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


def _replaced(tree: Any, make: Callable[[View], torch.Tensor]) -> Any:
    if isinstance(tree, View):
        return make(tree)
    if isinstance(tree, k.Late):
        # A number, or a 0-dim CPU tensor, whose dtype then counts in promotion.
        return torch.ones((), dtype=tree.kind, device="cpu") if isinstance(tree.kind, torch.dtype) else tree.kind(1)
    if isinstance(tree, list | tuple):
        return [_replaced(each, make) for each in tree]
    return {name: _replaced(each, make) for name, each in tree.items()} if isinstance(tree, dict) else tree


def on_stand_ins(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The op's results on CPU tensors of ones, with every size above 1 cut to 1: the CPU's own dtypes and errors."""

    def make(view: View) -> torch.Tensor:
        return torch.ones([min(size, 1) for size in view.shape], dtype=DTYPES[view.element], device="cpu")

    with _plainly():
        return op(*_replaced(args, make), **_replaced(kwargs, make))


def on_blanks(op: Callable[..., Any], *args: Any) -> Any:
    """The op's results on CPU tensors of the views' own shapes, for its shapes and errors. Pass empty views."""
    with _plainly():
        return op(*_replaced(args, lambda view: torch.empty(view.shape, dtype=DTYPES[view.element], device="cpu")))


def rehearse(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As `on_stand_ins`, for an op that takes indices. The stand-ins hold zeros, which are valid ones."""

    def on_zeros(*given: Any, **named: Any) -> Any:
        return op(*[torch.zeros_like(x) if isinstance(x, torch.Tensor) else x for x in given], **named)

    return on_stand_ins(on_zeros, *args, **kwargs)
