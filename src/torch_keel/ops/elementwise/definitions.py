"""An elementwise op is one expression, which serves its functional, in-place and foreach forms, and fusion.

An expression takes the op's arguments in the schema's order, with its numbers as values of one type, in which a bool
is an integer. If it has a keyword `element`, that is given the operands' common element.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

from torch_keel import lang as k
from torch_keel.bridge import overlap, registry
from torch_keel.bridge.layouts import broadcast, elementwise_strides
from torch_keel.bridge.planning import operation
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.ops.elementwise import operands
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


@dataclass(frozen=True, eq=False)
class Definition:
    """An elementwise op's expression, and the ways in which the op differs from the usual."""

    expression: Callable[..., Any]
    cost: float = 16  # of one element, in multiplications
    rounds: bool = False  # beside float16 or bfloat16 tensors, a number is rounded to their dtype first
    suspect: Callable[[Any], bool] | None = None  # picks out numbers to try on the CPU, which may refuse them
    bounds: bool = False  # its numbers are a least and a greatest value
    special: Collection[float] = ()  # values of the second argument that get a kernel of their own
    varies: bool = False  # it loops, for as long as the data says, so one launch's time tells little of the next's
    contiguous: bool = False  # the result is contiguous, where most ops follow their operands' strides


@dataclass(frozen=True)
class Function:
    """An expression with its conversions, which takes loaded elements and late numbers."""

    expression: Callable[..., Any]
    element: k.Element
    arguments: tuple[operands.Argument, ...]

    def __call__(self, *inputs: Any) -> Any:
        given = iter(inputs)
        values = [each.traced(given) for each in self.arguments]
        wants_element = "element" in inspect.signature(self.expression).parameters
        return self.expression(*values, **{"element": self.element} if wants_element else {})


@dataclass(frozen=True)
class Call:
    """An op bound to its arguments. `function(*inputs)` gives its result or results, to be stored as `elements`."""

    function: Function
    inputs: list[Any]  # views and Scalars
    elements: list[k.Element]
    cost: float


DEFINITIONS: dict[OpOverload, Definition] = {}  # in-place overloads too
_functional: dict[OpOverload, OpOverload] = {}


def bind(op: OpOverload, *args: Any, **kwargs: Any) -> Call:
    """Takes an op's arguments as a planner does, and raises what the CPU would. Only dtypes and ranks count."""
    definition = DEFINITIONS[op]
    schema = op._schema.arguments
    values = [*args, *(kwargs.get(each.name, each.default_value) for each in schema[len(args) :])]
    common, results = operands.promote(op, _functional.get(op, op), values)
    arguments, inputs = [], []
    for place, (value, parameter) in enumerate(zip(values, schema)):
        if not operands.is_numeric(parameter) or value is None:
            arguments.append(operands.Argument(constant=value))
            continue
        type_ = k.i32 if common is k.bool8 else common.type
        type_ = k.boolean if parameter.name in ("condition", "mask") else type_
        type_ = type_.real if "float" in str(parameter.type) else type_
        rounds = definition.rounds or common.type.kind in ("int", "bool") or getattr(value, "ndim", 0) > 0
        element = (
            common if rounds and type_ is not k.boolean and getattr(value, "element", None) is not common else None
        )
        is_real = isinstance(value, int | float) and not isinstance(value, bool)
        if is_real and (value == parameter.default_value or value in definition.special):
            arguments.append(operands.Argument(type_, element, k.pinned(value)))
            continue
        arguments.append(operands.Argument(type_, element))
        if not isinstance(value, View):
            is_bound = definition.bounds and "Tensor" not in str(parameter.type)
            value = k.Scalar(operands.checked(op, values, place, common, definition.suspect, is_bound), type_)
        inputs.append(value)
    cost = definition.cost * (4 if common.type.bits == 64 else 16 if common.type.bits == 128 else 1)
    return Call(Function(definition.expression, common, tuple(arguments)), inputs, results, cost)


def outputs_for(plan: Plan, op: OpOverload, call: Call) -> list[View]:
    views = [x for x in call.inputs if isinstance(x, View)]
    shape = broadcast(*(view.shape for view in views))
    if not op._schema.is_mutable:
        strides = None if DEFINITIONS[op].contiguous else elementwise_strides(shape, views)
        return [plan.empty(shape, element, strides) for element in call.elements]
    overlap.refuse_self_overlap(views[0])
    if views[0].shape != shape:
        raise RuntimeError(f"output with shape {list(views[0].shape)} doesn't match the broadcast shape {list(shape)}")
    return views[:1]


def apply(op: OpOverload, plan: Plan, /, *args: Any, **kwargs: Any) -> Any:
    """The planner of every elementwise op."""
    call = bind(op, *args, **kwargs)
    outputs = outputs_for(plan, op, call)
    first = len(plan.steps)
    elementwise(plan, call.function, outputs, call.inputs, call.cost)
    for step in plan.steps[first:]:
        step.varies = DEFINITIONS[op].varies
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def overloads(packet: str) -> Iterator[tuple[str, OpOverload]]:
    """The overloads of an op that need a kernel, leaving out those with `out`.

    PyTorch builds some from other ops, and autograd differentiates those others. A kernel for such an overload would
    leave it with no gradient, so it is left out too, unless the CPU has a kernel for it and so a gradient exists.
    """
    for overload in getattr(getattr(torch.ops.aten, packet, None), "overloads", list)():
        name = packet if overload == "default" else f"{packet}.{overload}"
        op = registry.find(name)
        if op and torch._C._dispatch_has_kernel(op.name()) and not any(each.is_out for each in op._schema.arguments):
            has, keys = op.has_kernel_for_dispatch_key, torch._C.DispatchKey
            if has(keys.CPU) or not has(keys.CompositeImplicitAutograd):
                yield name, op


def late_arguments(op: OpOverload) -> list[Any]:
    late = [
        (i, each.name) for i, each in enumerate(op._schema.arguments) if operands.is_numeric(each) and not each.is_write
    ]
    return [key for keys in late for key in keys]


def _signature(op: OpOverload) -> list[str]:
    return [str(each.type) for each in op._schema.arguments]


def _kernel(name: str, op: OpOverload, special: Collection[float]) -> Callable[..., Any]:
    planner = functools.partial(apply, op)
    general = operation(planner, name, late_arguments(op), in_step=True)
    if not special or _signature(op)[1] != "number":
        return general
    particular = operation(planner, name, in_step=True)
    return functools.wraps(general)(lambda x, y: (particular if y in special else general)(x, y))


def define(names: str, expression: Callable[..., Any], **options: Any) -> None:
    """Registers every overload of the named ops, and of their in-place forms. The options are `Definition`'s."""
    definition = Definition(expression, **options)
    for packet in names.split():
        pure = dict(overloads(packet))
        in_place = dict(overloads(f"__i{packet[2:]}" if packet.startswith("__") else f"{packet}_"))
        for name, op in (pure | in_place).items():
            if twins := [each for each in pure.values() if _signature(each) == _signature(op)]:
                DEFINITIONS[op], _functional[op] = definition, twins[0]
                registry.register(name, _kernel(name, op, definition.special))
