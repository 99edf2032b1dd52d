"""The pass that makes a buffer an address. Only it and `bindings`, which builds on it, know that it is one.

It reads the layout that `Packing` writes. A record starts with eight bytes that are not an argument: in the launch's
own, they hold the first workgroup's number. Its fields follow, as in a C structure, and the launch's record ends with
the address at which to report a fault. That record is pushed if it fits; otherwise its address is.

The lowerings:

    plain       an address, plus an offset that is worked out in 32 bits
    wide        the offset is worked out in 64 bits
    paged       a buffer also has a page table, through which every address goes
    checked     a buffer also has an extent, and an access outside it is noted and sent to a harmless place
    indirect    the record is always in memory, so that a recorded launch can be given new addresses and numbers
    bound       a buffer also has an extent, and a table its number of rows: see `bindings`
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch_keel.lang.buffers import join
from torch_keel.lang.control import FAULT_BYTES
from torch_keel.lang.ir import Node
from torch_keel.lang.narrow import replace_word
from torch_keel.lang.rewriting import rewrite
from torch_keel.lang.scalars import bitcast, cast, where
from torch_keel.lang.target import Lowering
from torch_keel.lang.trace import Trace, current
from torch_keel.lang.types import Type, f32, float32, i64, u32, u64
from torch_keel.lang.values import Value, emit, pure


def use_addresses() -> bool:
    """Rewrites the kernel that has just been traced. True if its arguments are in memory, and not pushed."""
    rules = Addressing(current())
    rules.apply()
    return rules.launch.address is not None


def pushed(offset: int, type_: Type) -> Value:
    current().function.pushed[offset] = type_
    return pure("pushed", type_, detail=offset)


class Record:
    """Where each field of a launch's arguments, or of a table's row, lies."""

    def __init__(self, fields: list[Node], lowering: Lowering, load: Callable[[Value, Type], Value]) -> None:
        self._load = load
        self.address: Value | None = None  # None if it is pushed
        self.offsets: dict[int, int] = {}  # by the field's id
        end, words = 8, {"buffer": 1 + lowering.paged + lowering.has_extents, "table": 1 + lowering.bound}
        for field in fields:
            size = field.type.bits // 8 if field.type else 8
            start = self.offsets[id(field)] = end + -end % size
            end = start + size * words.get(field.op, 1)
        self.size = end + -end % 8

    def read(self, offset: int, type_: Type) -> Value:
        return pushed(offset, type_) if self.address is None else self._load(self.address + offset, type_)


class BufferFields(NamedTuple):
    """What a kernel is told of a buffer."""

    element_size: int
    base: Value  # the first element's address; if it is paged, its offset in the storage
    page_table: Value | None
    extent: Value | None  # bytes


class Addressing:
    """A method for each op that is rewritten. `ir` lists them, with their arguments."""

    launch: Record

    def __init__(self, trace: Trace) -> None:
        self._trace, self._lowering = trace, trace.lowering

    def apply(self) -> None:
        ops = "record argument size table buffer first_group load store atomic locate fault"
        rewrite({op: getattr(self, op) for op in ops.split()})

    def record(self, node: Node, table: Value | None = None, row: Value | None = None) -> Record:
        record = Record(node.detail, self._lowering, self._look_up)
        if table is not None and row is not None:
            record.address = table + cast(row, u64) * record.size
            return record
        if not self._is_pushed(record):
            record.address = pushed(8, u64)
        self.launch = record
        return record

    def argument(self, node: Node, record: Record) -> Value:
        return record.read(record.offsets[id(node)], node.type)

    def size(self, node: Node, record: Record) -> Value:
        """An indirect launch also pushes a copy of its record's start, after the address. That is quicker to read."""
        copy = record.offsets[id(node)] + 8
        fits = copy + node.type.bits // 8 <= self._trace.target.push_bytes
        is_copied = self._lowering.indirect and record is self.launch and fits
        return pushed(copy, node.type) if is_copied else self.argument(node, record)

    def table(self, node: Node, record: Record) -> Value:
        return record.read(record.offsets[id(node)], u64)

    def buffer(self, node: Node, record: Record) -> BufferFields:
        start, paged = record.offsets[id(node)], self._lowering.paged
        base = record.read(start, u64)
        page_table = record.read(start + 8, u64) if paged else None
        extent = record.read(start + 8 + 8 * paged, u64) if self._lowering.checked else None
        return BufferFields(node.detail.element.size, base, page_table, extent)

    def first_group(self, node: Node) -> Value:
        return pushed(0, node.type)

    def load(self, node: Node, buffer: BufferFields, index: Value) -> Value:
        return emit("load_at", node.type, self._address(buffer, index, *node.detail), detail=node.detail.size)

    def store(self, node: Node, buffer: BufferFields, index: Value, *words: Value) -> None:
        emit("store_at", None, self._address(buffer, index, *node.detail), join(words), detail=node.detail.size)

    def atomic(self, node: Node, buffer: BufferFields, index: Value, value: Value) -> Value:
        return self._atomic_at(node, self.locate(node, buffer, index), value)

    def locate(self, node: Node, buffer: BufferFields, index: Value) -> Value:
        return self._address(buffer, index, 0, buffer.element_size)

    def fault(self, node: Node, *numbers: Value) -> None:
        for i, number in enumerate(numbers):
            emit("store_at", None, self._report(8 * i), cast(number, i64), detail=8)

    def _atomic_at(self, node: Node, address: Value, value: Value) -> Value:
        if node.type is f32 and not self._trace.target.has_atomic("add", float32):
            old = replace_word(address, lambda word: bitcast(bitcast(word, f32) + value, u32))
            return bitcast(old, f32)
        return emit("atomic_at", node.type, address, value, detail=node.detail)

    def _is_pushed(self, record: Record) -> bool:
        return not self._lowering.indirect and record.size + 8 <= self._trace.target.push_bytes

    def _look_up(self, address: Value, type_: Type) -> Value:
        """Loads what the host wrote for this launch: an argument, a field of a row or an entry of a page table."""
        return emit("load_at", type_, address, detail=type_.bits // 8)

    def _report(self, skip: int) -> Value:
        return self.launch.read(self.launch.size, u64) + skip

    def _address(self, buffer: BufferFields, index: Value, skip: int, size: int) -> Value:
        address, inside = self._place(buffer, index, skip, size)
        return address if inside is None else where(inside, address, self._report(FAULT_BYTES // 2))

    def _place(self, buffer: BufferFields, index: Value, skip: int, size: int) -> tuple[Value, Value | None]:
        """The address; and, under checking, whether the access is inside. One that is not gets the buffer's start."""
        if self._lowering.wide:
            offset = cast(index, u64) * buffer.element_size + skip
        else:
            offset = cast(cast(index, u32) * buffer.element_size, u64) + skip
        address = buffer.base + offset
        inside = None
        if buffer.extent is not None:
            inside = (offset < buffer.extent) & (offset + size <= buffer.extent) & ((address & (size - 1)) == 0)
            self._trace.stray.value |= ~inside
            address = where(inside, address, buffer.base)  # so that the page table is not overrun
        if buffer.page_table is not None:
            # An entry is what to add to an offset in its page. A storage in one piece has a table of one zero,
            # marked by its lowest bit, and an offset that is already an address.
            page = where((buffer.page_table & 1) == 0, address >> self._trace.target.page_bits, 0)
            address = address + self._look_up((buffer.page_table & ~1) + page * 8, u64)
        return address, inside
