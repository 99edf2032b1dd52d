"""The typed IR: structured blocks of single-assignment nodes. It knows nothing of SPIR-V."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch_keel.lang.types import Type


class Block:
    __slots__ = ("nodes", "open")

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.open = True  # its values can be used only while it is being traced


class Node:
    """One operation. `detail` holds what is not a value: a constant, an offset, nested blocks."""

    __slots__ = ("args", "block", "detail", "op", "type")

    def __init__(self, op: str, type_: Any, args: tuple[Node, ...], detail: Any, block: Block | None) -> None:
        self.op, self.args, self.detail, self.block = op, args, detail, block
        self.type: Type = type_


@dataclass(eq=False)
class Array:
    """Memory that a kernel declares: `length` items of a scalar or vector type."""

    space: str  # shared or private
    type: Type
    length: int  # 0 for a lone variable


@dataclass
class Function:
    name: str
    group_size: int
    body: Block = field(default_factory=Block)
    arrays: list[Array] = field(default_factory=list)
    pushed: dict[int, Type] = field(default_factory=dict)  # by byte offset
    uses_subgroups: bool = False
    uses_matrices: bool = False
    faults: list[tuple[type[Exception], str]] = field(default_factory=list)
