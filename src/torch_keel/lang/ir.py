"""The typed IR: structured blocks of single-assignment nodes. It knows nothing of SPIR-V.

As traced, a kernel knows neither where its arguments lie nor what a buffer is. These nodes stand for them:

    op           args                   detail         gives
    record       none, or table, row    its fields     the launch's arguments, or one row of a table
    argument     record                                a number
    size         record                                a number that is the same whenever the launch is replayed
    table        record                                rows of records
    buffer       record                 a Binding      a buffer
    first_group                                        the number of the first workgroup in this slice of the launch
    load         buffer, index          an Access      a word, or a vector of words
    store        buffer, index, *words  an Access
    atomic       buffer, index, value   the operation  the old value
    locate       buffer, index                         nothing: it asks for the element's place to be worked out here
    fault        code, *numbers                        nothing: it reports bad data

`addressing` rewrites all of them, and leaves `pushed`, `load_at`, `store_at` and `atomic_at`, which take addresses.
`narrow` adds `exchange_at`: given an address, an old word and a new one, it stores the new if it finds the old there.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_keel.lang.types import Element, Type

Name = tuple[int, ...]  # of a buffer: its number among the launch's arguments, or a table's and then its own in a row


class Block:
    """Nodes that run in order: a kernel's body, an arm of a branch, or a loop's body."""

    __slots__ = ("nodes", "open")

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.open = True  # its values can be used only while it is being traced

    def dismantle(self) -> None:
        """A block and its nodes refer to each other. Taken apart, they are freed without the garbage collector."""
        nodes, self.nodes = self.nodes, []
        for node in nodes:
            for inner in node.detail if node.op in ("if", "loop") else ():
                if isinstance(inner, Block):
                    inner.dismantle()


class Node:
    """One operation. `detail` holds what is not a value: a constant, an offset, nested blocks."""

    __slots__ = ("args", "block", "detail", "is_pure", "op", "type")

    def __init__(self, op: str, type_: Any, args: tuple[Any, ...], detail: Any, block: Block | None) -> None:
        self.op, self.args, self.detail, self.block = op, args, detail, block
        self.type: Type = type_  # None if it gives no number; only nodes that give one are asked
        self.is_pure = False  # whether it depends on its arguments alone, so that an equal node can take its place


class Binding(NamedTuple):
    """Which of a launch's buffers a node stands for."""

    name: Name
    element: Element


class Access(NamedTuple):
    """The bytes that a load or a store moves: `size` of them, from `skip` past the start of the indexed element."""

    skip: int
    size: int


@dataclass(eq=False)
class Array:
    """Memory that a kernel declares: `length` items of a scalar or vector type."""

    space: str  # shared or private
    type: Type
    length: int  # 0 for a lone variable


class Operand(NamedTuple):
    """A buffer that a kernel uses, by the byte of its record at which its address lies."""

    offset: int
    is_written: bool


class Layout(NamedTuple):
    """What a driver with no addresses must know of a launch's record, to bind what it names."""

    size: int
    is_indirect: bool
    is_checked: bool
    is_switched: bool  # see `bindings`
    page_bits: int  # 0 unless it is paged
    operands: list[Operand]
    tables: list[tuple[int, int, list[Operand]]]  # where each one's address lies, a row's size, and a row's buffers


@dataclass
class Function:
    """A traced kernel: all that an emitter needs."""

    name: str
    group_size: int
    body: Block = field(default_factory=Block)
    arrays: list[Array] = field(default_factory=list)
    pushed: dict[int, Type] = field(default_factory=dict)  # by byte offset
    uses_subgroups: bool = False
    uses_matrices: bool = False
    layout: Layout | None = None  # under the bound lowering
    faults: list[tuple[type[Exception], str]] = field(default_factory=list)
