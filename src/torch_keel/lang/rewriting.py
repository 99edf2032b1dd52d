"""Rewrites of the IR, which spare kernels from knowing what a device lacks."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from torch_keel.lang.ir import Block, Node
from torch_keel.lang.trace import current


def rewrite(rules: Mapping[str, Callable[..., object]], applies: Callable[[Node], bool] | None = None) -> None:
    """Replaces each node of the current trace whose op has a rule with whatever `rule(node, *args)` traces.

    A rule is written in the kernel language. Its result takes the node's place among the arguments of later nodes, and
    may be any object if those have rules too. The outcome is as if the rules had run while the kernel was traced: a
    pure node that they repeat is computed once. If `applies` is given, it picks which of those nodes are replaced.
    """
    trace = current()
    known, replaced = trace.known, dict[int, object]()
    known.clear()
    trace.multiples.clear()
    originals = []  # kept alive, so that no new node gets the id of one that was replaced

    def visit(block: Block) -> None:
        originals.append(nodes := block.nodes)
        block.nodes, block.open = [], True
        with trace.nested(block):
            for node in nodes:
                ids = tuple(map(id, node.args))
                if not replaced.keys().isdisjoint(ids):
                    node.args = tuple(map(replaced.get, ids, node.args))
                    ids = tuple(map(id, node.args))
                op = node.op
                if op in rules and (applies is None or applies(node)):
                    replaced[id(node)] = rules[op](node, *node.args)
                    continue
                if node.is_pure:
                    found = known.get(key := (op, node.type, node.detail, *ids))
                    if found is not None and found.block.open:
                        replaced[id(node)] = found
                        continue
                    known[key] = node
                block.nodes.append(node)
                if op == "if" or op == "loop":
                    for inner in node.detail if op == "if" else node.detail[:1]:
                        visit(inner)

    visit(trace.function.body)
    visit = None  # type: ignore[assignment]  # it refers to itself, and would keep the old nodes alive
