"""Lets a user's kernel write in place in a graph.

AOTAutograd makes a launch functional: it is to copy each tensor that it writes, and give the copies. That is needless
where nothing else reads the original.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves


def launch(copied: tuple[int, ...], **arguments: Any) -> Any:
    return auto_functionalized_v2_dense(torch.ops.keel.launch.default, copied, **arguments)


def kernel_name(node: Node) -> str | None:
    """The author's name for the kernel that the node runs, if it runs one."""
    if node.target is launch or getattr(node.target, "namespace", None) == "keel":
        return str(node.kwargs.get("key") or node.args[0]).partition("#")[0]
    return None


def write_in_place(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target is auto_functionalized_v2 and getattr(node.args[0], "namespace", None) == "keel":
            bases: Any = node.kwargs["_all_bases"]
            copied = tuple(place for place, base in enumerate(bases) if not _is_spent(base, node))
            node.target, node.args = launch, (copied,)


def _is_spent(base: Node, user: Node) -> bool:
    """Whether the launch is the only reader of this memory. An input must also be overwritten by the graph's end."""
    if tree_leaves(user.kwargs).count(base) > 1:
        return False
    others = [each for each in base.users if each is not user]
    if base.op == "placeholder":
        return (
            len(others) == 1 and others[0].target is torch.ops.aten.copy_.default and _only_overwrites(others[0], base)
        )
    source = base.args[0].target if base.target is operator.getitem else base.target  # type: ignore[union-attr]
    is_new = isinstance(source, OpOverload) and not any(each.alias_info for each in source._schema.returns)
    return not others and (source is launch or (is_new and source is not torch.ops.aten._unsafe_view.default))


def _only_overwrites(copy: Node, target: Node) -> bool:
    return copy.args[0] is target and copy.args[1] is not target
