"""A launch's arguments as the kernel gets them: the tree that `flatten` took apart, with traced values as leaves."""

from __future__ import annotations

from typing import Any, overload

from torch_keel.lang.arguments import Divisor, QuickDivisor, Region, Rows, Scalar
from torch_keel.lang.buffers import Buffer
from torch_keel.lang.ir import Binding, Name
from torch_keel.lang.target import KernelError
from torch_keel.lang.trace import current
from torch_keel.lang.types import Element, Type, boolean, f32, u32
from torch_keel.lang.values import Complex, Size, Value, as_index, emit


@overload
def passed(argument: Region) -> Buffer: ...
@overload
def passed(argument: Divisor) -> QuickDivisor: ...
@overload
def passed(argument: Scalar | float) -> Value: ...
def passed(argument: object) -> object:
    """The argument itself, with the type that the kernel will see.

    A named tuple among a launch's arguments is annotated for the kernel. This lets a planner fill it in.
    """
    return argument


def as_int(size: Size) -> int:
    """A size that must be a Python integer here: because a planner reads it back, or because it is a `Const`."""
    if isinstance(size, Value):
        raise KernelError("this size must be known while tracing: pass it as a Const")
    return size


class Unpacker:
    """Declares the fields of one record, in the order in which `Packing` writes them.

    The record is the launch's own arguments, or, given a table and an index, that row.
    """

    def __init__(self, prefix: Name = (), *row: Value) -> None:
        self._record = emit("record", None, *row, detail=[])
        self._prefix, self._leaves = prefix, 0

    def _field(self, op: str, type_: Type | None, detail: Binding | None = None) -> Value:
        self._record.detail.append(field := emit(op, type_, self._record, detail=detail))
        return field

    def _number(self, type_: Type) -> Value:
        if type_.is_complex:
            return Complex(self._number(type_.real), self._number(type_.real))
        return self._number(u32) != 0 if type_ is boolean else self._field("argument", type_)

    def build(self, signature: Any) -> Any:
        if isinstance(signature, tuple) and signature[0] is not Rows:
            if signature[0] is None:
                return signature[2]
            items = [self.build(each) for each in signature[1:]]
            return tuple(items) if signature[0] is tuple else signature[0](*items)
        trace, name = current(), (*self._prefix, self._leaves)
        self._leaves += 1
        if isinstance(signature, tuple):
            return TracedRows(self._field("table", None), signature[1], name)
        if isinstance(signature, Element):
            return Buffer(self._field("buffer", None, Binding(name, signature)))
        if signature is Divisor:
            size = self._field("size", trace.index)
            return QuickDivisor(size, None if trace.lowering.wide else self._field("size", u32))
        if signature is int:
            return self._field("size", trace.index)
        return self._number(f32 if signature is float else signature)


class TracedRows:
    """What a kernel gets for `Rows`."""

    def __init__(self, table: Value, signature: Any, name: Name) -> None:
        self._table, self._signature, self._name = table, signature, name

    def __getitem__(self, row: Size) -> Any:
        """One row. Those of its fields that are not used cost nothing."""
        return Unpacker(self._name, self._table, as_index(row)).build(self._signature)
