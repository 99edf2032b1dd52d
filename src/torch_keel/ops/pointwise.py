"""An elementwise op is one expression, which serves its functional, in-place and `out=` forms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.kernels.elementwise import elementwise
from torch_keel.ops import inference, overlap, registry
from torch_keel.ops.dtypes import DTYPES, element_of
from torch_keel.ops.layouts import broadcast, elementwise_strides
from torch_keel.ops.planning import operation
from torch_keel.runtime.plan import Plan
from torch_keel.runtime.view import View

_NUMERIC = {"Tensor", "Optional[Tensor]", "number", "Optional[number]", "float", "Optional[float]"}


@dataclass(frozen=True)
class Converted:
    """An expression whose numbers are first converted to one type."""

    expression: Callable[..., Any]
    type: k.Type

    def __call__(self, *args: Any) -> Any:
        return self.expression(*(k.cast(x, self.type) if isinstance(x, k.Value | k.Complex) else x for x in args))


def pointwise(name: str, expression: Callable[..., Any]) -> None:
    """The expression takes the op's arguments in the schema's order, with its numbers as values of one type."""
    for packet in (name, f"{name}_"):
        for overload in getattr(getattr(torch.ops.aten, packet, None), "overloads", list)():
            full = packet if overload == "default" else f"{packet}.{overload}"
            op = registry.find(full)
            if op is None or not torch._C._dispatch_has_kernel(op.name()) or op._schema.arguments[-1].is_out:
                continue
            if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                continue
            arguments = op._schema.arguments
            late = [key for i, each in enumerate(arguments) if str(each.type) in _NUMERIC for key in (i, each.name)]
            planner = functools.partial(_plan, op, expression)
            registry.register(full, operation(planner, full, late, in_step=True))


def _plan(op: Any, expression: Callable[..., Any], plan: Plan, *args: Any, **kwargs: Any) -> View:
    views = [x for x in (*args, *kwargs.values()) if isinstance(x, View)]
    shape = broadcast(*(view.shape for view in views))
    result = element_of(inference.on_stand_ins(op, *args, **kwargs).dtype)
    if op._schema.is_mutable:
        output = args[0]
        overlap.refuse_self_overlap(output)
        if output.shape != shape:
            raise RuntimeError(
                f"output with shape {list(output.shape)} doesn't match the broadcast shape {list(shape)}"
            )
    else:
        output = plan.empty(shape, result, elementwise_strides(shape, views))
    rest = [kwargs.get(each.name, each.default_value) for each in op._schema.arguments[len(args) :]]
    common = inference.on_stand_ins(torch.result_type, args[0], args[min(1, len(args) - 1)])
    type_ = element_of(torch.promote_types(common, DTYPES[result])).type
    inputs = [
        k.Scalar(x, type_) if str(each.type) in _NUMERIC and x is not None and not isinstance(x, View) else x
        for x, each in zip((*args, *rest), op._schema.arguments)
    ]
    elementwise(plan, Converted(expression, type_), [output], inputs)
    return output  # type: ignore[no-any-return]
