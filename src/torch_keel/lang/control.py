"""Variables, branches, loops, and an invocation's place in its launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar, overload

from torch_keel.lang.ir import Array, Block
from torch_keel.lang.scalars import cast
from torch_keel.lang.target import KernelError
from torch_keel.lang.trace import current
from torch_keel.lang.types import Type, boolean, i32, i64, u32
from torch_keel.lang.values import (
    Complex,
    Condition,
    Number,
    Numbers,
    Size,
    Value,
    Values,
    as_type,
    const,
    emit,
    pure,
    type_of,
)

FAULT_BYTES = 64  # a code and three numbers, then room for the checked lowering's stray accesses
FAULT_NUMBERS = 3

Held = TypeVar("Held", covariant=True)


class Var(Generic[Held]):
    """A mutable value, or nested tuples of values: read and assign `.value`."""

    @overload
    def __init__(self: Var[Value], initial: Number, type_: Type | None = None) -> None: ...
    @overload
    def __init__(self: Var[tuple[Value, ...]], initial: Numbers, type_: Type | None = None) -> None: ...
    @overload
    def __init__(self: Var[Sequence[Values]], initial: Sequence[Numbers], type_: Type | None = None) -> None: ...
    @overload
    def __init__(self: Var[Sequence[Sequence[Values]]], initial: Sequence[Sequence[Numbers]]) -> None: ...
    def __init__(self, initial: Any, type_: Type | None = None) -> None:
        self._parts: list[Var[Value]] = []
        self._is_tuple = isinstance(initial, tuple | list)
        if self._is_tuple:
            self._parts = [Var(each, type_) for each in initial]
            return
        self._type = type_ or type_of(initial)
        if self._type.is_complex:
            initial = cast(initial, self._type)
            self._parts = [Var(initial.real), Var(initial.imag)]
            return
        self._array = Array("private", self._type, 0)
        current().function.arrays.append(self._array)
        self.value = initial

    @property
    def value(self) -> Held:
        return self._read()

    @value.setter
    def value(self, new: Any) -> None:
        if not self._is_tuple and not self._parts:
            emit("write", None, as_type(new, self._type), detail=self._array)
            return
        if not self._is_tuple:
            new = cast(new, self._type)
            new = new.real, new.imag
        for part, each in zip(self._parts, new, strict=True):
            part.value = each

    def _read(self) -> Any:
        if self._is_tuple:
            return tuple(part.value for part in self._parts)
        if self._parts:
            return Complex(*(part.value for part in self._parts))
        return emit("read", self._type, detail=self._array)


var = Var


@contextmanager
def when(condition: Condition) -> Iterator[None]:
    """The kernel's `if`. Python runs the body once, whatever the condition, to trace it."""
    block = Block()
    emit("if", None, as_type(condition, boolean), detail=[block])
    with current().nested(block):
        yield


@contextmanager
def otherwise() -> Iterator[None]:
    nodes = current().block.nodes
    if not nodes or nodes[-1].op != "if" or len(nodes[-1].detail) > 1:
        raise KernelError("`otherwise` must come straight after a `when` block")
    nodes[-1].detail.append(block := Block())
    with current().nested(block):
        yield


@contextmanager
def forever(rolled: bool | None = None) -> Iterator[None]:
    """Repeats until `break_if`. Keep all of an invocation's iterations under MOST_TRIPS."""
    trace, block = current(), Block()
    emit("loop", None, detail=(block, rolled))
    trace.loop_depth += 1
    with trace.nested(block):
        yield
        if trace.trips is not None:
            trace.trips.value += 1
    trace.loop_depth -= 1


def break_if(condition: Condition) -> None:
    if not current().loop_depth:
        raise KernelError("`break_if` is outside any loop")
    with when(condition):
        emit("break", None)


@contextmanager
def loop(start: Size, stop: Size | None = None, step: Size = 1, rolled: bool | None = None) -> Iterator[Value]:
    """Like `range`, with a positive step. `rolled` asks the driver to keep it a loop, or if False to unroll it.

    Python's own `for` unrolls too, and gives numbers that are known while tracing, but its body is traced each time.
    """
    if stop is None:
        start, stop = 0, start
    bounds = (start, stop, step)
    counter = Var(start, type_of(*bounds) if any(isinstance(x, Value) for x in bounds) else i32)
    with forever(rolled):
        i = counter.value
        break_if(i >= stop)
        yield i
        counter.value = i + step


def barrier() -> None:
    """The workgroup meets here, and sees its writes to shared memory. Every invocation must reach it."""
    emit("barrier", None, detail="shared")


def buffer_barrier() -> None:
    """A barrier after which the workgroup sees its own writes to buffers too."""
    emit("barrier", None, detail="buffers")


def group_size() -> int:
    return current().function.group_size


def group_id() -> Value:
    """The workgroup's number in its launch, however large, as an index."""
    return current().group


def local_id() -> Value:
    """The invocation's number in its workgroup, as an i32."""
    return cast(pure("local_id", u32), i32)


def global_id() -> Value:
    return group_id() * group_size() + local_id()


def fault(kind: type[Exception], message: str, *numbers: Size) -> None:
    """Reports bad data, such as an index out of range. The launch's outputs then raise `kind` when read.

    The message may have a `{}` for each of up to three integers. The kernel goes on, and must skip the access.
    """
    trace = current()
    faults = trace.function.faults
    if len(numbers) > FAULT_NUMBERS:
        raise KernelError(f"a fault carries at most {FAULT_NUMBERS} numbers")
    if (kind, message) not in faults:
        faults.append((kind, message))
    numbers = (faults.index((kind, message)) + 1, *numbers)
    emit("fault", None, *(x if isinstance(x, Value) else const(x, i64) for x in numbers))
