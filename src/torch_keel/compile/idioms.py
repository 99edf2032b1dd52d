"""Stretches of ops that transformer models write out, and that fusion alone would leave as several dependent launches.

When a model decodes a token at a time, each such launch costs as much as reading megabytes of weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_keel import lang as k
from torch_keel.bridge.planning import operation
from torch_keel.compile.passes import on_keel, stands_for_ops
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.ops.nn import flex
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, dense_strides

aten = torch.ops.aten
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_ATTENTION = aten._scaled_dot_product_fused_attention_overrideable.default
# PyTorch dispatches these two in Python, which can take longer than their kernels do.
_FLEX: dict[str, Callable[..., Any]] = {"flex_attention": flex.forward, "flex_attention_backward": flex.backward}


def _turned(a: k.Value, b: k.Value, *rest: Any) -> tuple[k.Value, k.Value]:
    """It rounds each product, as the separate ops do."""
    cos_a, cos_b, sin_a, sin_b, element = rest
    with k.exact():
        products = [k.rounded(x, element) for x in (a * cos_a, -b * sin_a, b * cos_b, a * sin_b)]
        return products[0] + products[1], products[2] + products[3]


def _plan_rotary(plan: Plan, x: View, cos: View, sin: View) -> View:
    out, half = plan.empty(x.shape, x.element, dense_strides(x.shape, x.order)), x.shape[-1] // 2
    halves = [view.narrow(-1, start, half) for view in (out, x, cos, sin) for start in (0, half)]
    elementwise(plan, _turned, halves[:2], [*halves[2:], x.element], cost=24)
    return out


_rotary = operation(_plan_rotary, "rotary")


@stands_for_ops
def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x * cos + cat([-second half of x, first half]) * sin"""
    result: Tensor = _rotary(x, cos, sin)
    return result


@stands_for_ops
def rms_norm(x: Tensor, epsilon: float) -> Tensor:
    result: Tensor = aten._fused_rms_norm(x, x.shape[-1:], None, epsilon)[0]
    return result


def _args(node: Any, *targets: object) -> tuple[Any, ...]:
    """A call's arguments, if it is one of these ops and has no others."""
    is_call = isinstance(node, Node) and node.target in targets and not node.kwargs.keys() - {"memory_format"}
    return node.args if is_call else ()


def _fake(node: Node) -> Tensor:
    value: Tensor = node.meta["val"]
    return value


def _are_rows_alike(*nodes: Any) -> bool:
    """Whether they are floats on Keel, of one dtype, and with a last axis of one fixed size."""
    values = [node.meta.get("val") if isinstance(node, Node) else None for node in nodes]
    rows = [(x.dtype, x.shape[-1]) for x in values if isinstance(x, Tensor) and x.dim() and type(x.shape[-1]) is int]
    return len(rows) == len(nodes) and len(set(rows)) == 1 and rows[0][0] in _FLOATS and all(map(on_keel, nodes))


def _is_last(axis: int, node: Node) -> bool:
    return axis in (-1, _fake(node).dim() - 1)


def _rotary_arguments(node: Node) -> tuple[Any, ...] | None:
    match [_args(term, aten.mul.Tensor) for term in _args(node, aten.add.Tensor)]:
        case [(x, cos), (joined, sin)] if _are_rows_alike(node, x, cos, sin):
            length = _fake(x).shape[-1]
        case _:
            return None
    match _args(joined, aten.cat.default):
        case ([negated, first], axis) if _is_last(axis, x) and _args(negated, aten.neg.default):
            halves = [_args(each, aten.slice.Tensor) for each in (first, negated.args[0])]
        case _:
            return None
    match halves:
        case [(a, axis_a, 0, int(middle)), (b, axis_b, int(start), int(end))] if a is b is x:
            is_halved = _is_last(axis_a, x) and _is_last(axis_b, x) and 2 * middle == 2 * start == length <= end
            return (
                (x, cos, sin)
                if is_halved and statically_known_true(sym_eq(_fake(node).shape, _fake(x).shape))
                else None
            )
    return None


def _norm_arguments(node: Node) -> tuple[Any, ...] | None:
    """x * rsqrt(mean(x^2) + epsilon) in float32, unless a gradient needs the root."""
    match _args(node, aten.mul.Tensor):
        case (x, root) if _are_rows_alike(x) and _args(root, aten.rsqrt.default) and len(root.users) == 1:
            shifted = _args(root.args[0], aten.add.Tensor)
        case _:
            return None
    match shifted and (_args(shifted[0], aten.mean.dim), shifted[1]):
        case ((squares, [axis], True), float(epsilon)) if _is_last(axis, x) and _fake(x).dtype is torch.float32:
            return (x, epsilon) if _args(squares, aten.pow.Tensor_Scalar) == (x, 2) else None
    return None


def _unrepeated(node: Any) -> Node | None:
    """The tensor of which this one has each head several times over."""
    steps = [node]
    for targets in [aten._unsafe_view.default, aten.view.default], [aten.clone.default], [aten.expand.default]:
        steps += _args(steps[-1], *targets)[:1]
    match _args(steps[-1], aten.unsqueeze.default):
        case (source, 2) if len(steps) == 4 and _fake(source).dim() == 4:
            (batch, heads, *rest), times = _fake(source).shape, _fake(steps[2]).shape[2]
            shapes = (
                (_fake(steps[2]).shape, _fake(node).shape),
                ((batch, heads, times, *rest), (batch, heads * times, *rest)),
            )
            return source if all(statically_known_true(sym_eq(tuple(a), b)) for a, b in zip(*shapes)) else None
    return None


def _drop_if_unused(graph: Graph, nodes: list[Node]) -> None:
    for node in nodes:
        if not (node.users or node._erased or node.is_impure()):
            inputs = node.all_input_nodes
            graph.erase_node(node)
            _drop_if_unused(graph, inputs)


def _change(graph: Graph, node: Node, target: Callable[..., Any], args: tuple[Any, ...]) -> None:
    inputs, node.target, node.args = node.all_input_nodes, target, args
    _drop_if_unused(graph, inputs)


def shorten(graph: Graph) -> None:
    """Attention takes keys and values with fewer heads than the queries, so they need not be repeated for it."""
    for node in list(graph.nodes):
        if found := _rotary_arguments(node):
            _change(graph, node, rotary, found)
        elif found := _norm_arguments(node):
            _change(graph, node, rms_norm, found)
        elif isinstance(node.target, HigherOrderOperator) and node.target.name() in _FLEX and on_keel(node):
            node.target = _FLEX[node.target.name()]
        elif node.target is _ATTENTION and on_keel(node):
            key, value = map(_unrepeated, node.args[1:3])
            if key and value and statically_known_true(_fake(key).shape[1] == _fake(value).shape[1]):
                _change(graph, node, _ATTENTION, (node.args[0], key, value, *node.args[3:]))
