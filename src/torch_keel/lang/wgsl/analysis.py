"""What the emitter must know of a whole function before it writes any of it."""

from __future__ import annotations

from collections.abc import Iterator

from torch_keel.lang.ir import Block, Node

_MAY_GO = ("read", "load_at")  # beside the pure ops, if nothing uses their results
_VARYING = ("local_id", "load_at", "atomic_at", "exchange_at", "shared_atomic")


def blocks_of(node: Node) -> list[Block]:
    return node.detail if node.op == "if" else [node.detail[0]] if node.op == "loop" else []


def nodes_of(block: Block) -> Iterator[Node]:
    for node in block.nodes:
        yield node
        for inner in blocks_of(node):
            yield from nodes_of(inner)


def prune(body: Block) -> None:
    """Removes the nodes whose results are not used. Pairs of words leave many, and arguments are dear."""
    used: set[int] = set()

    def visit(block: Block) -> None:
        kept = []
        for node in reversed(block.nodes):
            if id(node) in used or not (node.is_pure or node.op in _MAY_GO):
                for inner in blocks_of(node):
                    visit(inner)
                used.update(map(id, node.args))
                kept.append(node)
        block.nodes = kept[::-1]

    visit(body)


def _has_barrier(node: Node) -> bool:
    return any(each.op == "barrier" for block in blocks_of(node) for each in nodes_of(block))


def _breaks(node: Node) -> bool:
    """Whether it may leave the loop that it is in."""
    return node.op == "break" or (node.op == "if" and any(_breaks(n) for block in node.detail for n in block.nodes))


def _deciders(block: Block, loop_has_barrier: bool) -> Iterator[int]:
    """The branches that decide whether a barrier is reached."""
    for node in block.nodes:
        if inner := blocks_of(node):
            has_barrier = _has_barrier(node)
            if node.op == "if" and (has_barrier or (loop_has_barrier and _breaks(node))):
                yield id(node)
            for each in inner:
                yield from _deciders(each, has_barrier if node.op == "loop" else loop_has_barrier)


def unproven_branches(body: Block) -> set[int]:
    """The ids of the branches that decide whether a barrier is reached, on a condition that may seem to vary.

    A whole workgroup goes the same way at such a branch, but WGSL wants proof, and trusts nothing that was loaded.
    """
    deciders, unproven = set(_deciders(body, False)), set[int]()
    varying: set[int] = set()  # values, arrays, and loops that invocations leave at different times

    def visit(block: Block, has_diverged: bool, loop: Node | None) -> None:
        for node in block.nodes:
            op, varies = node.op, not varying.isdisjoint(map(id, node.args))
            if op == "if":
                if varies and id(node) in deciders:
                    unproven.add(id(node))
                for inner in node.detail:
                    visit(inner, has_diverged or (varies and id(node) not in deciders), loop)
            elif op == "loop":
                visit(node.detail[0], has_diverged or id(node) in varying, node)
            elif op in ("break", "write"):
                if varies or has_diverged:
                    varying.add(id(loop if op == "break" else node.detail))
            elif op == "read":
                if varies or node.detail.space == "shared" or id(node.detail) in varying:
                    varying.add(id(node))
            elif varies or op in _VARYING:
                varying.add(id(node))

    count = -1
    while deciders and count < len(varying):
        count = len(varying)
        visit(body, False, None)
    return unproven
