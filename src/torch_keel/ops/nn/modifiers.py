"""Turns flex attention's `score_mod` and `mask_mod` into steps that a kernel runs for each score."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_keel import lang as k
from torch_keel.bridge.dtypes import element_of
from torch_keel.kernels.attention.flex import Modifier
from torch_keel.ops.elementwise.definitions import DEFINITIONS, bind
from torch_keel.plans.view import View

aten = torch.ops.aten

POSITION = (torch.int32,) * 4

# On a number, these change at most its dtype.
_CASTS = (
    "_to_copy alias clone detach detach_ expand lift_fresh lift_fresh_copy squeeze unsqueeze view _unsafe_view".split()
)
_ZEROS_AND_ONES = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLS = {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}  # the place of the value among the arguments


@dataclass(frozen=True)
class _Step:
    """A function whose result is rounded as a tensor of the element would hold it."""

    function: Callable[..., Any] | None
    element: k.Element

    def __call__(self, *args: k.Value) -> k.Value:
        return k.rounded(self.function(*args) if self.function else args[0], self.element)


@dataclass(frozen=True)
class _Constant:
    value: Any
    type: k.Type
    text: str  # it tells -0.0 from 0.0

    def __call__(self) -> k.Value:
        return k.const(self.value, self.type)


class _Indexed(NamedTuple):
    """A captured tensor, with the place of the index for each axis that has one so far."""

    number: int
    indices: tuple[int | None, ...]

    def at(self, given: Sequence[int | None]) -> _Indexed:
        rest = iter(given)
        return self._replace(indices=tuple(next(rest, None) if i is None else i for i in self.indices))


class _Translator:
    """Goes through a graph of ATen ops on numbers. It raises UnsupportedError at anything else."""

    def __init__(self, module: GraphModule, inputs: int, first_captured: int) -> None:
        self._module, self._inputs = module, inputs
        self._steps: list[tuple[Any, tuple[int, ...]]] = []
        self._known: dict[Node, int | _Indexed] = {}
        for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
            captured = _Indexed(first_captured + place - inputs, (None,) * node.meta["val"].dim())
            self._known[node] = place if place < inputs else captured

    def translate(self, element: k.Element) -> Modifier:
        (returned,) = self._module.graph.output_node().args
        result = self._add(_Step(None, element), self._number(returned))
        return Modifier(tuple(self._steps), result)

    def _add(self, step: Any, *args: int) -> int:
        self._steps.append((step, args))
        return self._inputs + len(self._steps) - 1

    def _constant(self, value: Any, type_: k.Type) -> int:
        return self._add(_Constant(value, type_, repr(value)))

    def _find(self, node: Node) -> int | _Indexed:
        if node not in self._known:
            self._known[node] = self._translate(node)
        return self._known[node]

    def _number(self, node: Any) -> int:
        if not isinstance(node, Node) or node.meta["val"].numel() != 1:
            raise k.UnsupportedError(f"{node} is not one number")
        found = self._find(node)
        if isinstance(found, _Indexed):  # any axis that is left has one element
            indices = [self._constant(0, k.i32) if i is None else i for i in found.indices]
            return self._add(found.number, *indices)
        return found

    def _translate(self, node: Node) -> int | _Indexed:
        op: Any = node.target
        args: Any = node.args
        if not isinstance(node.meta.get("val"), Tensor):
            raise k.UnsupportedError(f"{op} does not give a tensor")
        name, element = getattr(op, "_opname", None), element_of(node.meta["val"].dtype)
        if node.op == "get_attr" and getattr(self._module, op).numel() == 1:
            return self._constant(getattr(self._module, op).item(), element.type)
        if name in _ZEROS_AND_ONES or name in _FILLS:
            value = args[_FILLS[name]] if name in _FILLS else _ZEROS_AND_ONES[name]
            return self._add(_Step(None, element), self._constant(value, element.type))
        if name in _CASTS:
            return self._add(_Step(None, element), self._number(args[0]))
        if op in (aten.index.Tensor, aten.select.int) and isinstance(table := self._find(args[0]), _Indexed):
            if op is aten.select.int:
                return table.at([*[None] * (args[1] % args[0].meta["val"].dim()), self._constant(args[2], k.i32)])
            if all(x is None or (x.meta["val"].dtype in (torch.int32, torch.int64)) for x in args[1]):
                return table.at([None if x is None else self._number(x) for x in args[1]])
        if op not in DEFINITIONS or op._schema.is_mutable:
            raise k.UnsupportedError(f"{op} is not an elementwise op")

        def stand_in(x: Node) -> View:
            shape = x.meta["val"].shape
            return View(self._number(x), element_of(x.meta["val"].dtype), shape, shape)

        args, kwargs = torch.fx.node.map_arg((args, node.kwargs), stand_in)  # type: ignore[arg-type]
        call = bind(op, *args, **kwargs)
        inputs = [x.slot if isinstance(x, View) else self._constant(x.value, x.type) for x in call.inputs]
        return self._add(_Step(call.function, element), *inputs)


@functools.cache
def _decompositions() -> dict[Any, Any]:
    from torch._decomp import core_aten_decompositions

    return {op: rule for op, rule in core_aten_decompositions().items() if op not in DEFINITIONS}


def _traced(
    function: Callable[..., Any], inputs: Sequence[torch.dtype], captured: Sequence[Tensor], device: Any
) -> Any:
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    def first_result(*args: Tensor) -> Any:
        with TransformGetItemToIndex():
            result = function(*args)
        return result if isinstance(result, Tensor) else result[0]

    with FakeTensorMode(allow_non_fake_inputs=True):
        layouts = [*(((), dtype) for dtype in inputs), *((x.shape, x.dtype) for x in captured)]
        examples = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts]
    try:
        return make_fx(first_result, _decompositions(), "fake")(*examples)
    except Exception as error:  # if the function itself is at fault, it raises again when it is run on real tensors
        raise k.UnsupportedError(f"it cannot be traced: {error}") from None


# Graphs come from Dynamo, and never change. Each has its modifiers, or else why not, by what they were made for.
_made: weakref.WeakKeyDictionary[GraphModule, dict[Any, Modifier | str]] = weakref.WeakKeyDictionary()


def modifier(
    function: Callable[..., Any],
    inputs: Sequence[torch.dtype],
    captured: Sequence[Tensor],
    first_captured: int,
    result: k.Element,
    device: torch.device,
) -> Modifier:
    """Of `function(*inputs, *captured)`, or of its first result. It raises UnsupportedError if there is none."""
    made = _made.setdefault(function, {}) if isinstance(function, GraphModule) else {}
    key = first_captured, *((x.dtype, x.shape) for x in captured)
    if key not in made:
        try:
            made[key] = _Translator(_traced(function, inputs, captured, device), len(inputs), first_captured).translate(
                result
            )
        except k.UnsupportedError as error:
            made[key] = str(error)
    if isinstance(found := made[key], str):
        raise k.UnsupportedError(found)
    return found
