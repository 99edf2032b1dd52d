"""The CPU's rules for the tensors that an in-place or `out=` op writes, for ops that first make a new result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_keel.bridge import tangles
from torch_keel.bridge.ask_cpu import pivots_of
from torch_keel.warn import warn

_LARGEST_STAND_IN = 4096
_verdicts: dict[tuple[Any, ...], tuple[type[Exception], str] | None] = {}


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def deliver(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str], results: Any) -> Any:
    """Copies the functional form's results to where the op writes, and gives what the op returns."""
    targets = [kwargs[name] for name in names] or [args[0]]
    pairs = list(zip(_tensors(targets), _tensors(results)))
    if any(target.dtype != result.dtype for target, result in pairs):
        _check_dtypes(op, args, kwargs, pairs)
    broadcasts = torch.Tag.pointwise in op.tags or op._opname == "addr"
    for target, result in pairs:
        if target.device != result.device:
            raise RuntimeError(
                f"{op._opname}: Expected out tensor to have device {result.device}, but got {target.device} instead"
            )
        if target.shape != result.shape and (not names or (broadcasts and any(target is x for x in args))):
            raise RuntimeError(
                f"{op._opname}: output with shape {list(target.shape)} doesn't match the broadcast shape "
                f"{list(result.shape)}"
            )
    for target, result in pairs:
        if target.shape != result.shape:
            _resize(target, result)
            tangles.needs_cpu(op, args, kwargs)  # for its refusal, since the tensor may have grown into an input
        target.copy_(result)
    return None if not op._schema.returns else targets[0] if len(targets) == 1 else tuple(targets)


def _resize(target: Tensor, result: Tensor) -> None:
    if target.numel():
        warn(
            f"An output with one or more elements was resized since it had shape {list(target.shape)}, which "
            f"does not match the required output shape {list(result.shape)}. This behavior is deprecated."
        )
    target.resize_(result.shape)
    if not result.is_contiguous():
        target.as_strided_(result.shape, torch.empty_like(result, device="meta").stride())


def _check_dtypes(op: OpOverload, args: Any, kwargs: Any, pairs: list[tuple[Tensor, Tensor]]) -> None:
    key = (op, kwargs.get("dtype"), *(x.dtype for x in _tensors((args, kwargs, pairs))))
    if key not in _verdicts:
        _verdicts[key] = _verdict(op, args, kwargs, pairs)
    if verdict := _verdicts[key]:
        raise verdict[0](f"{op._opname}: {verdict[1]}")


def _verdict(
    op: OpOverload, args: Any, kwargs: Any, pairs: list[tuple[Tensor, Tensor]]
) -> tuple[type[Exception], str] | None:
    """Some ops convert their result and some refuse to, by no general rule: so ask the CPU, with small stand-ins."""
    small = all(x.numel() <= _LARGEST_STAND_IN for x in _tensors((args, kwargs)))
    wants_ones = torch.Tag.pointwise in op.tags or bool(pivots_of(op))  # zero is a valid index, and one a valid divisor
    kwargs = {word: None if word == "generator" else value for word, value in kwargs.items()}

    def error_with(dtypes: dict[int, torch.dtype]) -> tuple[type[Exception], str] | None:
        def stand_in(x: Tensor) -> Tensor:
            shape = x.shape if small else [min(size, 1) for size in x.shape]
            return torch.full(
                shape, x.is_floating_point() or wants_ones, dtype=dtypes.get(id(x), x.dtype), device="cpu"
            )

        try:
            op(*tree_map_only(Tensor, stand_in, args), **tree_map_only(Tensor, stand_in, kwargs))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            return type(error), str(error)
        return None

    with torch.random.fork_rng(devices=[]):
        refusal = error_with({})
        if refusal is None or not error_with({id(target): result.dtype for target, result in pairs}):
            return refusal
    for target, result in pairs:
        if not torch.can_cast(result.dtype, target.dtype):
            return RuntimeError, f"result type {result.dtype} can't be cast to the desired output type {target.dtype}"
    return None
