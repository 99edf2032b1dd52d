"""Buffers, and the four lowerings of `x[i]`: plain, wide, paged and checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch_keel.lang.control import FAULT_BYTES, Var, when
from torch_keel.lang.encoding import decode, encode
from torch_keel.lang.scalars import cast, where
from torch_keel.lang.target import KernelError
from torch_keel.lang.trace import current
from torch_keel.lang.types import Element, Type, u32, u64, vector
from torch_keel.lang.values import Value, as_type, const, emit, pure

WIDEST = 16  # bytes in one access


def split(joined: Value) -> list[Any]:
    if joined.type.kind != "vector":
        return [joined]
    assert joined.type.part
    return [pure("extract", joined.type.part, joined, detail=i) for i in range(joined.type.shape[0])]


def join(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else pure("construct", vector(parts[0].type, len(parts)), *parts)


class Buffer:
    """A run of elements, indexed from its view's first one.

    An access of several elements must start at a multiple of its size, up to 16 bytes: see `View.width`.
    Loads give the element's compute type (f32 for halves, i32 for narrow integers); stores convert.
    """

    def __init__(self, element: Element, name: Any, base: Value, table: Any = None, extent: Any = None) -> None:
        self.element, self._name = element, name
        self._base, self._table, self._extent = base, table, extent

    @property
    def type(self) -> Type:
        return self.element.type

    @property
    def _word(self) -> Type:
        return u64 if (self.element.part or self.element).size == 8 else u32

    def _address(self, index: Any, skip: int, size: int) -> Any:
        trace = current()
        if isinstance(index, int):
            index = const(index, trace.index)
        if not index.type.is_integer:
            raise KernelError(f"a buffer's index must be an integer, not {index.type}")
        if trace.lowering.wide:
            offset = cast(index, u64) * self.element.size + skip
        else:
            offset = cast(cast(index, u32) * self.element.size, u64) + skip
        address = self._base + offset
        inside = None
        if self._extent is not None:
            inside = (offset < self._extent) & (offset + size <= self._extent) & ((address & (size - 1)) == 0)
            trace.stray.value |= ~inside
            address = where(inside, address, self._base)
        if self._table is not None:
            # An entry is what to add to an offset in its page. A storage in one piece has a table of one zero,
            # marked by its lowest bit, and an offset that is already an address.
            page = where((self._table & 1) == 0, address >> trace.target.page_bits, 0)
            address = address + emit("load", u64, (self._table & ~1) + page * 8, detail=8)
        return address if inside is None else where(inside, address, trace.fault_address() + FAULT_BYTES // 2)

    def load_words(self, index: Any, count: int = 1, mask: Any = True) -> list[Any]:
        """The bits of `count` elements, undecoded, or zeros where the mask is false."""
        current().reads.add(self._name)
        total, word = count * self.element.size, self._word
        if mask is not True:
            held = Var([const(0, word)] * max(1, total * 8 // word.bits))
            if current().target.emulated and self._extent is None and self._table is None:
                # Mesa 26 makes a load that all lanes share even if none is active. So give it a safe address, worked
                # out before the branch: inside, its compiler would take the mask for granted.
                index = where(mask, index, 0)
                self._address(index, 0, self.element.size)
            with when(mask):
                held.value = self.load_words(index, count)
            return list(held.value)
        size = min(total, WIDEST)
        if size & (size - 1) or total % size:
            raise KernelError(f"cannot load {count} {self.element} at once: use a power of two")
        type_ = vector(word, max(1, size * 8 // word.bits))
        loads = [emit("load", type_, self._address(index, skip, size), detail=size) for skip in range(0, total, size)]
        return [part for each in loads for part in split(each)]

    def store_words(self, index: Any, count: int, words: Sequence[Any]) -> None:
        current().writes.add(self._name)
        total = count * self.element.size
        size = min(total, WIDEST)
        if size & (size - 1) or total % size:
            raise KernelError(f"cannot store {count} {self.element} at once: use a power of two")
        each = max(1, size * 8 // self._word.bits)
        for i, skip in enumerate(range(0, total, size)):
            emit("store", None, self._address(index, skip, size), join(words[i * each : (i + 1) * each]), detail=size)

    def load(self, index: Any, count: int, mask: Any = True) -> list[Any]:
        """`count` neighbours in one access. Where the mask is false, nothing is read and they are zero."""
        return decode(self.load_words(index, count, mask), self.element, count)

    def store(self, index: Any, values: Sequence[Any]) -> None:
        self.store_words(index, len(values), encode(list(values), self.element))

    def get(self, index: Any, mask: Any = True, other: Any = None) -> Any:
        """`x[index]` where the mask is true; elsewhere nothing is read, and the result is `other` or zero."""
        value = self.load(index, 1, mask)[0]
        return value if other is None else where(mask, value, other)

    def __getitem__(self, index: Any) -> Any:
        return self.load(index, 1)[0]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.store(index, [value])

    def atomic(self, op: str, index: Any, value: Any) -> Any:
        """Atomic "add", "min" or "max"; gives the old value. A float sum's order varies from run to run."""
        trace = current()
        if not trace.target.has_atomic(op, self.element):
            raise KernelError(f"this device has no atomic {op} of {self.element}: ask `target.has_atomic` first")
        trace.reads.add(self._name)
        trace.writes.add(self._name)
        address = self._address(index, 0, self.element.size)
        return emit("atomic", self.type, address, as_type(value, self.type), detail=op)
