"""Buffers: `x[i]` becomes a load or a store of words, which names the buffer and the index."""

from __future__ import annotations

from torch_keel.lang.control import Var, when
from torch_keel.lang.encoding import decode, encode
from torch_keel.lang.ir import Access
from torch_keel.lang.scalars import where
from torch_keel.lang.target import KernelError
from torch_keel.lang.trace import current
from torch_keel.lang.types import Element, Type, float32, u32, u64, vector
from torch_keel.lang.values import Condition, Number, Numbers, Size, Value, Values, as_index, as_type, const, emit, pure

WIDEST = 16  # bytes in one access


def split(joined: Value) -> list[Value]:
    if joined.type.kind != "vector":
        return [joined]
    assert joined.type.part
    return [pure("extract", joined.type.part, joined, detail=i) for i in range(joined.type.shape[0])]


def join(parts: Values) -> Value:
    return parts[0] if len(parts) == 1 else pure("construct", vector(parts[0].type, len(parts)), *parts)


class Buffer:
    """A run of elements, indexed from its view's first one.

    An access of several elements must start at a multiple of its size, up to 16 bytes: see `View.width`.
    Loads give the element's compute type (f32 for halves, i32 for narrow integers); stores convert.
    """

    def __init__(self, node: Value) -> None:
        self._node, self._name = node, node.detail.name
        self.element: Element = node.detail.element

    @property
    def type(self) -> Type:
        return self.element.type

    @property
    def _word(self) -> Type:
        return u64 if (self.element.part or self.element).size == 8 else u32

    def _accesses(self, count: int) -> list[Access]:
        total = count * self.element.size
        size = min(total, WIDEST)
        if size & (size - 1) or total % size:
            raise KernelError(f"cannot move {count} {self.element} at once: use a power of two")
        return [Access(skip, size) for skip in range(0, total, size)]

    def load_words(self, index: Size, count: int = 1, mask: Condition = True) -> list[Value]:
        """The bits of `count` elements, undecoded, or zeros where the mask is false."""
        trace, word = current(), self._word
        trace.reads.add(self._name)
        if mask is not True:
            held = Var([const(0, word)] * max(1, count * self.element.size * 8 // word.bits))
            if trace.target.mesa_bugs and not (trace.lowering.checked or trace.lowering.paged):
                # Mesa 26 makes a load that all lanes share even if none is active. So give it a safe place, worked
                # out before the branch: inside, its compiler would take the mask for granted.
                index = where(mask, index, 0)
                emit("locate", None, self._node, as_index(index))
            with when(mask):
                held.value = self.load_words(index, count)
            return list(held.value)
        accesses, index = self._accesses(count), as_index(index)
        type_ = vector(word, max(1, accesses[0].size * 8 // word.bits))
        loads = [emit("load", type_, self._node, index, detail=access) for access in accesses]
        return [part for each in loads for part in split(each)]

    def store_words(self, index: Size, count: int, words: Values) -> None:
        current().writes.add(self._name)
        accesses, index = self._accesses(count), as_index(index)
        each = len(words) // len(accesses)
        for i, access in enumerate(accesses):
            emit("store", None, self._node, index, *words[i * each : (i + 1) * each], detail=access)

    def load(self, index: Size, count: int, mask: Condition = True) -> list[Value]:
        """`count` neighbours in one access. Where the mask is false, nothing is read and they are zero."""
        return decode(self.load_words(index, count, mask), self.element, count)

    def store(self, index: Size, values: Numbers) -> None:
        self.store_words(index, len(values), encode(values, self.element))

    def get(self, index: Size, mask: Condition = True, other: Number | None = None) -> Value:
        """`x[index]` where the mask is true; elsewhere nothing is read, and the result is `other` or zero."""
        value = self.load(index, 1, mask)[0]
        return value if other is None else where(mask, value, other)

    def __getitem__(self, index: Size) -> Value:
        return self.load(index, 1)[0]

    def __setitem__(self, index: Size, value: Number) -> None:
        self.store(index, [value])

    def atomic(self, op: str, index: Size, value: Number) -> Value:
        """Atomic "add", "min" or "max"; gives the old value. A float sum's order varies from run to run.

        Any device can add float32, but slowly unless `target.has_atomic` says that it has the instruction.
        """
        trace = current()
        if not (trace.target.has_atomic(op, self.element) or (op == "add" and self.element is float32)):
            raise KernelError(f"this device has no atomic {op} of {self.element}: ask `target.has_atomic` first")
        trace.reads.add(self._name)
        trace.writes.add(self._name)
        return emit("atomic", self.type, self._node, as_index(index), as_type(value, self.type), detail=op)
