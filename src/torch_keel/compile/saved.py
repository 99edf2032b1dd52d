"""What the forward pass saves for the backward pass. Each such tensor costs the host more than a small kernel runs."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch._functorch.partitioners import default_partition
from torch.fx import Graph, GraphModule, Node

from torch_keel.compile.passes import BY_ADDRESS, on_keel

aten = torch.ops.aten
_SMALL = 4096  # elements
_WORTH_BUNDLING = 8  # tensors


def _drop_needless(joint: GraphModule) -> None:
    """Second names for a tensor, and arguments that their op does not read."""
    for node in list(joint.graph.nodes):
        if node.target is aten.detach.default and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
            joint.graph.erase_node(node)
        elif node.target is aten.native_batch_norm_backward.default and node.args[7] is True and on_keel(node):
            node.args = (*node.args[:3], None, None, *node.args[5:])
    joint.recompile()


def _is_small(node: Node) -> bool:
    x = node.meta.get("val")
    if node.op != "call_function" or not isinstance(x, Tensor) or node.meta.get("saved_tensor_with_no_vc_check"):
        return False
    is_static = all(type(n) is int for n in (*x.shape, *x.stride()))
    return is_static and x.dim() == 1 and 0 < x.numel() <= _SMALL and x._base is None and on_keel(node)


def _escapes(node: Node) -> bool:
    """Whether it becomes a gradient as it is. Later gradients would then be added into the bundle."""
    views = [user for user in node.users if user.target is operator.getitem or getattr(user.target, "is_view", False)]
    return any(user.op == "output" for user in node.users) or any(map(_escapes, views))


def _bundle(forward: Graph, backward: Graph, nodes: list[Node], given: dict[str, Node]) -> None:
    nodes.sort(key=lambda node: -((n := node.meta["val"].numel()) & -n))  # so that each stays aligned
    sizes = [node.meta["val"].numel() for node in nodes]
    output = forward.output_node()
    with forward.inserting_before(output):
        made = forward.call_function(aten.cat.default, (nodes,))
    results: Any = output.args[0]
    output.args = (tuple(made if each is nodes[0] else each for each in results if each not in nodes[1:]),)
    with backward.inserting_before(given[nodes[0].name]):
        taken = backward.placeholder(f"{nodes[0].name}_and_more")
    made.meta["val"] = taken.meta["val"] = nodes[0].meta["val"].new_empty(sum(sizes))
    start = 0
    for node, size in zip(nodes, sizes):
        old = given[node.name]
        with backward.inserting_before(next(each for each in backward.nodes if each.op != "placeholder")):
            piece = backward.call_function(aten.slice.Tensor, (taken, 0, start, start + size))
        old.replace_all_uses_with(piece, propagate_meta=True)
        backward.erase_node(old)
        start += size


def partition(joint: GraphModule, *args: Any, num_fwd_outputs: int, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
    """Short vectors, such as batch norm's statistics, are saved as one tensor."""
    _drop_needless(joint)
    forward, backward = default_partition(joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs)
    if any(node.target in BY_ADDRESS for node in backward.graph.nodes):
        return forward, backward
    results: Any = forward.graph.output_node().args[0]
    alike, given = defaultdict(list), {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for node in results[num_fwd_outputs:]:
        if _is_small(node) and results.count(node) == 1 and node.name in given and not _escapes(given[node.name]):
            alike[node.meta["val"].dtype, node.meta["val"].device].append(node)
    for nodes in alike.values():
        if len(nodes) >= _WORTH_BUNDLING:
            _bundle(forward.graph, backward.graph, nodes, given)
    forward.recompile()
    backward.recompile()
    return forward, backward
