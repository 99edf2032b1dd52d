"""The pass for drivers whose kernels have no addresses, and reach memory only through bindings.

The host still packs addresses. The driver finds them by the `Layout`, binds the allocations that they lie in, and
leaves each one's low word as an offset in its binding. In the kernel, the high word says which binding that is:

    NOTES       what the host wrote for the launch: its tables and page tables
    REPORTS     where a fault is reported
    a constant  from FIRST_OPERAND up, one for each of the layout's operands
    a variable  if the kernel is switched. Each access then picks among all the launch's bindings, which is slower

A kernel is switched if it has tables, pages, or more buffers than the device has bindings. Its record is always read as
if it were pushed: the driver fetches one that is in memory.
"""

from __future__ import annotations

from torch_keel.lang.addressing import Addressing, BufferFields, Record, pushed
from torch_keel.lang.buffers import join
from torch_keel.lang.control import Var, when
from torch_keel.lang.ir import Layout, Node, Operand
from torch_keel.lang.scalars import cast
from torch_keel.lang.trace import Trace, current
from torch_keel.lang.types import Type, u32, u64
from torch_keel.lang.values import Value, const, emit

NOTES, REPORTS, FIRST_OPERAND = range(3)


def use_bindings() -> bool:
    """Rewrites the kernel that has just been traced. True if the host puts its arguments in memory."""
    trace = current()
    rules = _Binding(trace)
    rules.apply()
    trace.function.layout = rules.layout()
    return trace.lowering.indirect


def _within(binding: int, offset: Value) -> Value:
    return cast(cast(offset, u32), u64) | binding << 32


class _Binding(Addressing):
    """The rules that differ from those for addresses."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._used = trace.reads | trace.writes
        self._is_switched = trace.lowering.paged
        self._operands: list[Operand] = []
        self._tables: dict[int, tuple[int, int, list[Operand]]] = {}

    def layout(self) -> Layout:
        lowering, tables = self._lowering, list(self._tables.values())
        page_bits = self._trace.target.page_bits * lowering.paged
        size = self.launch.size + 8
        return Layout(size, lowering.indirect, lowering.checked, self._is_switched, page_bits, self._operands, tables)

    def record(self, node: Node, table: Value | None = None, row: Value | None = None) -> Record:
        record = super().record(node, table, row)
        operands = [
            Operand(record.offsets[id(field)], field.detail.name in self._trace.writes)
            for field in node.detail
            if field.op == "buffer" and field.detail.name in self._used
        ]
        if table is not None:
            self._tables[table.detail] = table.detail, record.size, operands  # a pushed value's detail is its offset
        else:
            self._operands = operands
            self._is_switched |= len(operands) > self._trace.target.bindings
            self._is_switched |= any(field.op == "table" for field in node.detail)
        return record

    def size(self, node: Node, record: Record) -> Value:
        return self.argument(node, record)

    def store(self, node: Node, buffer: BufferFields, index: Value, *words: Value) -> None:
        address, inside = self._place(buffer, index, *node.detail)
        if inside is None:
            emit("store_at", None, address, join(words), detail=node.detail.size)
            return
        with when(inside):  # a binding has no harmless place
            emit("store_at", None, address, join(words), detail=node.detail.size)

    def atomic(self, node: Node, buffer: BufferFields, index: Value, value: Value) -> Value:
        address, inside = self._place(buffer, index, 0, buffer.element_size)
        if inside is None:
            return self._atomic_at(node, address, value)
        old = Var(const(0, node.type))
        with when(inside):
            old.value = self._atomic_at(node, address, value)
        return old.value

    def _is_pushed(self, record: Record) -> bool:
        return True

    def _look_up(self, address: Value, type_: Type) -> Value:
        return super()._look_up(_within(NOTES, address), type_)

    def _report(self, skip: int) -> Value:
        return _within(REPORTS, pushed(self.launch.size, u32) + skip)

    def _address(self, buffer: BufferFields, index: Value, skip: int, size: int) -> Value:
        return self._place(buffer, index, skip, size)[0]

    def _place(self, buffer: BufferFields, index: Value, skip: int, size: int) -> tuple[Value, Value | None]:
        if self._is_switched:
            return super()._place(buffer, index, skip, size)
        if self._lowering.checked:
            offset, inside = super()._place(buffer, index, skip, size)
        else:  # no binding has over 2^32 bytes, so even a wide kernel's offset fits in a word
            offset, inside = cast(buffer.base, u32) + cast(index, u32) * buffer.element_size + skip, None
        number = [operand.offset for operand in self._operands].index(buffer.base.detail)
        return _within(FIRST_OPERAND + number, offset), inside
