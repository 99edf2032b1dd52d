"""Asks PyTorch, while a plan is built, what an op's results look like and whether its arguments are valid."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from torch_keel import lang as k
from torch_keel.bridge.dtypes import DTYPES
from torch_keel.lang.symbols import Symbol, through
from torch_keel.plans.view import View


@contextmanager
def _plainly() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


def _replaced(tree: Any, make: Callable[[View], torch.Tensor]) -> Any:
    if isinstance(tree, View):
        return make(tree)
    if type(tree) is Symbol:
        return tree.pin()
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


def shape_on_blanks(op: Callable[..., Any], *args: Any) -> tuple[int, ...]:
    """The shape of the op's first result on CPU tensors of the views' own shapes, or its error. Pass empty views.

    A plan for a range of sizes asks again for each, so the sizes stay free.
    """
    dtypes = [DTYPES[arg.element] if isinstance(arg, View) else None for arg in args]
    leaves, structure = tree_flatten([arg.shape if isinstance(arg, View) else arg for arg in args])

    def ask(*values: Any) -> tuple[int, ...]:
        given = zip(tree_unflatten(values, structure), dtypes)
        with _plainly():
            result = op(*[torch.empty(x, dtype=dtype, device="cpu") if dtype else x for x, dtype in given])
        return tuple((result[0] if isinstance(result, tuple) else result).shape)

    shape = through(ask, *leaves)
    return tuple(through(itemgetter(axis), shape) for axis in range(through(len, shape)))


def pivots_of(op: torch._ops.OpOverload) -> list[str]:
    """The arguments whose stand-ins must hold ones. Some of the CPU's kernels corrupt the heap on a pivot of zero."""
    return [each.name for each in op._schema.arguments if "pivots" in each.name and str(each.type) == "Tensor"]


def rehearse(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As `on_stand_ins`, for an op that takes indices. The stand-ins hold zeros, which are valid ones."""

    def on_zeros(*given: Any, **named: Any) -> Any:
        return op(*[torch.zeros_like(x) if isinstance(x, torch.Tensor) else x for x in given], **named)

    return on_stand_ins(on_zeros, *args, **kwargs)
