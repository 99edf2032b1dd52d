"""Rewrites of AOTAutograd's graphs, which are functional but for the copies into inputs at their end."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from torch_keel.bridge import generators, registry, tensors
from torch_keel.bridge.registry import Kernel
from torch_keel.compile import launches
from torch_keel.ops.foreach import ON_ONE_TENSOR

aten = torch.ops.aten
BY_ADDRESS = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


def devices_of(*nodes: Node) -> set[torch.device]:
    """Where the nodes' results are. Attention's seed is said to be on "meta"."""
    for node in nodes:
        if "keel_devices" not in node.meta:  # kept, since each user of a long list of results asks again
            values = tree_leaves(node.meta.get("val"))
            node.meta["keel_devices"] = {x.device for x in values if isinstance(x, Tensor) and not x.is_meta}
    return {device for node in nodes for device in node.meta["keel_devices"]}


def on_keel(*nodes: Node) -> bool:
    return any(device.type == tensors.NAME for device in devices_of(*nodes))


def stands_for_ops(function: Kernel) -> Kernel:
    """Marks a function that a rewrite puts in a graph. It is captured, and its launches are named, as an op's are."""
    function._opname = function.__name__  # type: ignore[attr-defined]
    return function


def _with_strides(x: Tensor, shape: Any, strides: Any) -> Tensor:
    if x.shape != shape or all(a == b or size < 2 for a, b, size in zip(x.stride(), strides, shape)):
        return x
    return x.new_empty_strided(shape, strides).copy_(x)


def tolerate_layouts(graph: Graph) -> None:
    """A real op may order its result's axes otherwise than the fake one did, with which the graph was traced."""
    for node in list(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target in BY_ADDRESS and node.args[0].op == "call_function":
            fake = node.args[0].meta.get("val")
            if fake is not None and fake._base is None and all(type(n) is int for n in (*fake.shape, *fake.stride())):
                with graph.inserting_before(node):
                    laid = graph.call_function(_with_strides, (node.args[0], tuple(fake.shape), fake.stride()))
                laid.meta["val"] = fake
                node.update_arg(0, laid)


def _run_and_save_state(index: int, op: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    return generators.default_generator(index).get_state(), op(*args, **kwargs)


def _run_with_state(index: int, state: Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
    generator = generators.default_generator(index)
    current = generator.get_state()
    generator.set_state(state)
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(current)


def repeat_random_numbers(graph: Graph) -> None:
    """Activation checkpointing draws the same numbers twice, with two ops that know only PyTorch's own devices."""
    ours = {run_and_save_rng_state: _run_and_save_state, run_with_rng_state: _run_with_state}
    for node in graph.nodes:
        if node.target in ours:
            found = [each for each in devices_of(node, *node.all_input_nodes, *node.users) if each.type == tensors.NAME]
            if found:
                node.target, node.args = ours[node.target], (found[0].index, *node.args)


def unroll_lists(graph: Graph) -> None:
    """A foreach op becomes an op for each tensor, so that an optimizer's step fuses into one pass over each."""
    for node in list(graph.nodes):
        op = node.target
        if not (isinstance(op, OpOverload) and op._opname.startswith("_foreach_") and not op._schema.is_mutable):
            continue
        single = ON_ONE_TENSOR.get(op.name().removeprefix("aten::"))
        if not (single and on_keel(node) and all(user.target is operator.getitem for user in node.users)):
            continue
        for user in list(node.users):
            mine = [x[user.args[1]] if isinstance(x, list) else x for x in node.args]
            given = list(zip(single._schema.arguments, mine))
            named = {parameter.name: x for parameter, x in given if parameter.kwarg_only}
            with graph.inserting_before(node):
                one = graph.call_function(single, tuple(mine[: len(mine) - len(named)]), named | dict(node.kwargs))
            one.meta["val"] = user.meta["val"]
            user.replace_all_uses_with(one)
            graph.erase_node(user)
        graph.erase_node(node)


def is_known(node: Node) -> bool:
    """Whether it may be run on stand-ins. Other libraries' ops may have effects that a capture would not see."""
    if isinstance(node.target, OpOverload):
        return node.target.namespace in ("aten", "prims", "keel") or node.target.name() in registry.LIBRARY_OPS
    is_ours = node.target in (_with_strides, launches.launch) or "_opname" in getattr(node.target, "__dict__", ())
    return is_ours or getattr(node.target, "__module__", "") in ("_operator", "math", "torch")


def ordered(graph: Graph) -> list[Node]:
    """The calls, with the host's own work first or last, so that it does not cut the GPU's in pieces."""
    early: dict[Node, None] = {}
    middle, late, mutated = [], [], False
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        inputs, op = node.all_input_nodes, node.target
        writes = isinstance(op, OpOverload) and op._schema.is_mutable
        mutated |= writes or not is_known(node)
        is_ready = all(each in early or each.op != "call_function" for each in inputs) and not on_keel(*inputs)
        is_upload = bool(devices_of(*inputs))
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        if is_ready and not (mutated or is_random) and (is_upload or not on_keel(node)):
            early[node] = None
        elif op is aten.copy_.default and not on_keel(*inputs) and all(user.op == "output" for user in node.users):
            late.append(node)
        else:
            middle.append(node)
    return [*early, *middle, *late]
