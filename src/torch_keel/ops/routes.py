"""Ways to run an op that has no kernel of its own: through its functional form, or through a decomposition."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_keel.ops import registry


def _signature(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]


def _functional_form(op: OpOverload) -> OpOverload | None:
    name = op._opname
    packet = getattr(getattr(torch.ops, op.namespace), name[:-1] if name.endswith("_") else name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return next(
        (each for each in overloads if not each._schema.is_mutable and _signature(each) == _signature(op)), None
    )


def _has_kernel(op: OpOverload) -> bool:
    return op.name().removeprefix("aten::") in registry.KERNELS or route(op) is not None


def _deliver(target: Tensor, result: Tensor, may_resize: bool) -> Tensor:
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    if target.device != result.device:
        raise RuntimeError(f"Expected out tensor to have device {result.device}, but got {target.device} instead")
    if target.shape != result.shape:
        if not may_resize:
            raise RuntimeError(f"output with shape {list(target.shape)} doesn't match the shape {list(result.shape)}")
        if target.numel():
            warnings.warn(
                f"An output with one or more elements was resized since it had shape {list(target.shape)}, which "
                f"does not match the required output shape {list(result.shape)}. This behavior is deprecated.",
                stacklevel=2,
            )
        target.resize_(result.shape)
    return target.copy_(result)


def _through(functional: OpOverload, op: OpOverload) -> Callable[..., Any]:
    outs = [argument.name for argument in op._schema.arguments if argument.is_out]
    kernel = registry.KERNELS.get(functional.name().removeprefix("aten::")) or route(functional) or functional

    def run(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(name) for name in outs] or [args[0]]
        results = kernel(*args, **kwargs)
        results = results if isinstance(results, tuple) else (results,)
        delivered = tuple(_deliver(target, result, bool(outs)) for target, result in zip(targets, results))
        return delivered if len(delivered) > 1 else delivered[0]

    return run


@functools.cache
def route(op: OpOverload) -> Callable[..., Any] | None:
    if op._schema.is_mutable and (functional := _functional_form(op)) and _has_kernel(functional):
        return _through(functional, op)
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)
