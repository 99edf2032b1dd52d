"""A launch's arguments: what is part of the kernel's identity, and what travels as bits.

Arguments nest in tuples, lists and named tuples, and arrive in the kernel in the same shape:

    Region (a view)     a Buffer              int                 an index
    float               an f32                Scalar(value, type) a value of that type
    Divisor(n)          quick // and %        Rows([...])         a table: `rows[i]` gives one row
    Const(n), and anything else, unchanged: it is part of the kernel's identity, so it must be hashable.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

from torch_keel.lang.scalars import cast, highest_bit, multiply_high
from torch_keel.lang.symbols import peek, pinned, through
from torch_keel.lang.target import KernelError, Lowering
from torch_keel.lang.trace import current
from torch_keel.lang.types import Element, Type, boolean, f32, f64, i32, i64, u32, u64
from torch_keel.lang.values import Condition, Number, Size, Value, fit

_CODES = {i32: "i", u32: "I", i64: "q", u64: "Q", f32: "f", f64: "d", boolean: "I"}
_PLAIN_INDEX = 2**30  # leaves room for a kernel to round a size up, or to add two
_PLAIN_BYTES = 2**31


class Region:
    """What the language needs to know of a view."""

    __slots__ = ()
    element: Element
    slot: int  # negative for a view of positions, which has no memory
    offset: int

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        raise NotImplementedError


class Const(int):
    """An integer that is known while tracing."""


class Static(tuple):  # type: ignore[type-arg]
    """A tuple that is known while tracing, whatever it holds."""


class Late:
    """A number that is known only at each launch: number `source` of those passed to the plan."""

    __slots__ = ("change", "kind", "source")

    def __init__(self, source: int, kind: type, change: Callable[[Any], Any] | None = None) -> None:
        self.source, self.kind, self.change = source, kind, change

    def map(self, then: Callable[[Any], Any]) -> Late:
        """This number passed through a function, on the host. The function may raise."""
        first = self.change
        return Late(self.source, self.kind, (lambda x: then(first(x))) if first else then)

    def __bool__(self) -> bool:
        raise KernelError("a late number is not known while planning")


class Scalar:
    """A number, or a late one, that the kernel gets as a value of the given type."""

    __slots__ = ("type", "value")

    def __init__(self, value: Any, type_: Type) -> None:
        self.value, self.type = value, type_


class Divisor:
    """A size that the kernel will divide indices by. It arrives as a QuickDivisor."""

    __slots__ = ("value",)

    def __init__(self, value: int) -> None:
        self.value = through(max, 1, value)


class Rows:
    """Rows of arguments with one structure, for ops on many tensors."""

    __slots__ = ("rows",)

    def __init__(self, rows: Sequence[Any]) -> None:
        self.rows = rows


def _magic(divisor: int) -> int:
    """Granlund and Montgomery's multiplier (1994), less its 33rd bit, which `QuickDivisor` adds back."""
    shift = (divisor - 1).bit_length()
    return (1 << (32 + shift)) // divisor + 1 - (1 << 32)


class QuickDivisor:
    """Divides indices by a multiplication and a shift. `value` is the divisor itself."""

    def __init__(self, value: Value, magic: Value | None) -> None:
        self.value, self._magic = value, magic

    def __rfloordiv__(self, x: Size) -> Value:
        if self._magic is None:
            return x // self.value
        x, shift = cast(x, u32), highest_bit(self.value - 1) + 1
        return cast((multiply_high(x, self._magic) + x) >> shift, i32)  # an index has 31 bits, so the sum fits

    def __rdivmod__(self, x: Size) -> tuple[Value, Value]:
        quotient = self.__rfloordiv__(x)
        return quotient, x - quotient * self.value

    def __rmod__(self, x: Size) -> Value:
        return self.__rdivmod__(x)[1]


Divider = QuickDivisor | Size  # whatever an index can be divided by


@overload
def size_of(divisor: QuickDivisor | Value) -> Value: ...
@overload
def size_of(divisor: Divisor | int) -> int: ...
def size_of(divisor: Any) -> Any:
    """The number in a traced Divisor, or a number itself."""
    return getattr(divisor, "value", divisor)


class Positions(NamedTuple):
    """What a kernel gets for a view of positions. It reads like a buffer whose every element is its own index."""

    first: Size
    end: Size  # unused, but it makes the kernel wide when positions are

    def load(self, index: Size, count: int, mask: Condition = True) -> list[Size]:
        first = self.first + index
        current().multiples[id(first)] = count
        return [first + i for i in range(count)]

    def get(self, index: Size, mask: Condition = True, other: Number | None = None) -> Size:
        return self.first + index


class Table(NamedTuple):
    """The flattened form of Rows."""

    rows: list[list[Any]]


def flatten(tree: Any, leaves: list[Any]) -> Any:
    """Gives the tree's signature, and appends what travels as bits to `leaves`."""
    kind = type(peek(tree))
    if kind is int or kind is float or kind is Divisor:
        leaves.append(tree)
        return kind
    if isinstance(tree, Region):
        if tree.slot < 0:
            return flatten(Positions(tree.offset // 4, (tree.offset + tree.span) // 4), leaves)
        leaves.append(tree)
        return tree.element
    if kind is Scalar:
        leaves.append(tree)
        return tree.type
    if isinstance(tree, tuple | list) and kind is not Static:
        return (kind if hasattr(tree, "_fields") else tuple, *[flatten(each, leaves) for each in tree])
    if kind is Rows:
        rows: list[list[Any]] = [[] for _ in tree.rows]
        signatures = {flatten(row, held) for row, held in zip(tree.rows, rows, strict=True)}
        if len(signatures) != 1:
            raise KernelError("rows must have one structure, and there must be some")
        leaves.append(Table(rows))
        return (Rows, signatures.pop())
    if kind is Late:
        raise KernelError("a late number needs a type: pass Scalar(number, type)")
    return (None, kind, pinned(tree) if isinstance(tree, tuple) else tree)


def needs_wide(leaves: Sequence[Any]) -> bool:
    for leaf in leaves:
        kind = type(peek(leaf))
        if kind is int or kind is Divisor:
            if not -_PLAIN_INDEX <= (leaf if kind is int else leaf.value) <= _PLAIN_INDEX:
                return True
        elif kind is Table:
            if any(map(needs_wide, leaf.rows)):
                return True
        elif isinstance(leaf, Region) and leaf.span > min(_PLAIN_BYTES, _PLAIN_INDEX * leaf.element.size):
            return True
    return False


class Packing:
    """Leaves laid out as a C structure: the values known now, and the places of those known at launch."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering
        self.codes: list[str] = []
        self.values: list[Any] = []
        self.regions: list[tuple[int, Any, Any]] = []  # place, region, its name in the trace
        self.late: list[tuple[int, int, Callable[[Any], Any]]] = []  # place, source, conversion
        self.tables: list[tuple[int, Packing]] = []

    def put(self, code: str, value: Any) -> None:
        self.codes.append(code)
        self.values.append(value)

    def add(self, leaves: Sequence[Any], prefix: tuple[int, ...] = ()) -> None:
        lowering = self._lowering
        index = "q" if lowering.wide else "i"
        for number, leaf in enumerate(leaves):
            kind = type(peek(leaf))
            if kind is int:
                self.put(index, leaf)
            elif kind is float:
                self.put("f", through(_to_float32, leaf))
            elif kind is Divisor:
                self.put(index, leaf.value)
                if not lowering.wide:
                    self.put("I", through(_magic, leaf.value))
            elif kind is Scalar:
                self._add_scalar(leaf.value, leaf.type)
            elif kind is Table:
                table = Packing(lowering)
                for row in leaf.rows:
                    table.put("q", 0)  # starts every row on the same alignment
                    table.add(row, (*prefix, number))
                self.tables.append((len(self.values), table))
                self.put("Q", 0)
                if lowering.bound:
                    self.put("Q", len(leaf.rows))
            else:
                self.regions.append((len(self.values), leaf, (*prefix, number)))
                for _ in range(1 + lowering.paged):
                    self.put("Q", 0)
                if lowering.has_extents:
                    self.put("Q", leaf.span)

    def _add_scalar(self, value: Any, type_: Type) -> None:
        if type_.is_complex:
            for part in (lambda z: z.real, lambda z: z.imag):
                self._add_scalar(value.map(part) if isinstance(value, Late) else part(value), type_.real)
        elif isinstance(value, Late):
            convert = _to_float32 if type_ is f32 else lambda x: fit(x, type_)
            self.late.append((len(self.values), value.source, value.map(convert).change or convert))
            self.put(_CODES[type_], 0)
        else:
            self.put(_CODES[type_], through(fit, value, type_))


def _to_float32(x: float) -> float:
    return x if -3e38 < x < 3e38 else fit(x, f32)
