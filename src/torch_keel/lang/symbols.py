"""Sizes that note what a planner does with them, so that one plan can serve a range of sizes.

A planner is ordinary Python, and a `Symbol` behaves as the number that it has in this call. Arithmetic on it becomes a
line of a generated function. A comparison becomes a guard: the plan holds only where the answer is the same. Any other
use, such as an index or a hash, pins the symbol to its value. So a planner cannot learn anything of a size unnoticed.
"""

from __future__ import annotations

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Sized(NamedTuple):
    """Takes the place of a value that depends on the sizes: its index in what a trace's function gives."""

    place: int


_sized = functools.lru_cache(maxsize=1024)(Sized)  # plans share them, which spares the garbage collector


def resolved(value: T | Sized, sizes: Sequence[Any]) -> T:
    return sizes[value.place] if type(value) is Sized else value  # type: ignore[return-value]


class _Thread(threading.local):
    """How many `preference` blocks this thread is inside."""

    prefers = 0


_thread = _Thread()


@contextmanager
def preference() -> Iterator[None]:
    """What is decided inside affects speed alone: the plan would be right, if slower, had it gone the other way.

    Such a plan serves other sizes while the kernels that suit them better are compiling.
    """
    _thread.prefers += 1
    try:
        yield
    finally:
        _thread.prefers -= 1


def _known(x: Any) -> Any:
    while type(x) is Symbol and x.same is not None:
        x = x.same
    return x


_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1, "<<": 0, ">>": 0, "|": 0}


def _arithmetic(sign: str, compute: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    commutes, identity = sign in "+*&|", _IDENTITIES.get(sign)

    def method(self: Symbol, other: Any) -> Any:
        if type(other) is not Symbol and not isinstance(other, int | float):
            return NotImplemented
        a, b = (_known(other), _known(self)) if swapped else (_known(self), _known(other))
        if type(a) is not Symbol:
            if type(b) is not Symbol:
                return compute(a, b)
            if commutes:
                a, b = b, a
        elif commutes and type(b) is Symbol and b.number < a.number:
            a, b = b, a
        if type(b) is not Symbol and isinstance(b, int) and type(a.value) is int:
            if b == identity:
                return a
            if (sign, b) in (("*", 0), ("&", 0), ("%", 1)):
                return 0
            if sign in "+-":
                return _offset(a, b if sign == "+" else -b)
        made = self.trace.define(f"{{}} {sign} {{}}", compute(peek(a), peek(b)), a, b)
        if sign in "+*" and made.low == -math.inf and min(low := _low(a), other_low := _low(b)) >= 0:
            made.low = made.implied_low = compute(low, other_low)
        return made

    return method


def _offset(symbol: Symbol, amount: int) -> Any:
    """An integer plus a constant. Planners often add what they have just subtracted, and that needs no line."""
    if symbol.form == "{} + {}" and type(symbol.args[1]) is int:
        return symbol.args[0] + (symbol.args[1] + amount)
    made = symbol.trace.define("{} + {}", symbol.value + amount, symbol, int(amount))
    if made.low == -math.inf:
        made.low = made.implied_low = symbol.low + amount
    return made


def _low(x: Any) -> float:
    return x.low if type(x) is Symbol else x  # type: ignore[no-any-return]


_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", ">": "<", "<=": ">=", ">=": "<="}


def _comparison(sign: str, compare: Callable[[Any, Any], bool]) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        if type(other) is not Symbol and not isinstance(other, int | float):
            return NotImplemented
        a, b, answer = _known(self), _known(other), compare(self.value, peek(other))
        holds = sign if answer else _OPPOSITES[sign]
        if type(a) is Symbol and not (type(b) is Symbol and b.number >= a.number):
            a.guard(holds, b)
        elif type(b) is Symbol and b is not a:
            b.guard(_MIRRORED[holds], a)
        return answer

    return method


class Symbol:
    """It is no subclass of `int`, or C code would read its value with no guard."""

    __slots__ = ("args", "form", "guards", "high", "implied_low", "low", "number", "same", "trace", "value")

    def __init__(self, trace: Trace, value: Any, form: str, args: tuple[Any, ...]) -> None:
        self.trace, self.value, self.form, self.args, self.number = trace, value, form, args, len(trace.symbols)
        self.same: Any = None  # the number, or the earlier symbol, that it has been found equal to
        self.low = self.implied_low = -math.inf
        self.high = math.inf
        self.guards: dict[tuple[str, object], tuple[Any, bool]] = {}  # each with its operand, and if it is preferred
        trace.symbols.append(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, so that a planner takes the same branch as it does for a number."""
        return type(self.value)

    def guard(self, sign: str, other: Any) -> None:
        """Notes that the comparison holds. `other` is a number or an earlier symbol."""
        self.trace.require_open(other)
        is_symbol, prefers = type(other) is Symbol, bool(_thread.prefers)
        if not is_symbol and sign == "!=" and not self.low <= other <= self.high:
            return
        if not prefers and sign == "==" and isinstance(other, type(self.value)):
            self.same = other if is_symbol else self.value
        elif not prefers and not is_symbol and sign[0] in "<>" and type(self.value) is type(other) is int:
            if sign[0] == ">":
                self.low = max(self.low, other + (sign == ">"))
            else:
                self.high = min(self.high, other - (sign == "<"))
        elif not prefers and sign == "!=" and type(self.value) is type(other) is int and other == self.low:
            self.low += 1
        elif not prefers or (sign, _key(other)) not in self.guards:
            self.guards[sign, _key(other)] = other, prefers

    def pin(self) -> Any:
        if type(found := _known(self)) is Symbol:
            found.trace.require_open()
            found.same = found.value
        return self.value

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __hash__(self) -> int:
        return hash(self.pin())

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __deepcopy__(self, memo: object) -> Symbol:
        """As `dataclasses.astuple` asks for. A real copy would take its guards to a copy of the trace."""
        return self

    def __repr__(self) -> str:
        """For messages. Text that serves as a key must be made from `pinned` values."""
        return repr(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)

    def __neg__(self) -> Any:
        return 0 - self if type(self.value) is int else -1.0 * self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __ceil__(self) -> int:
        return through(math.ceil, self)

    def __floor__(self) -> int:
        return through(math.floor, self)

    def bit_length(self) -> int:
        return through(int.bit_length, self)

    __sub__: Any
    __rsub__: Any
    __rmul__: Any
    __ge__: Any  # these and the other operators are added below
    real = property(lambda self: self)
    imag = 0


for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/", "pow": "**",
                     "lshift": "<<", "rshift": ">>", "and": "&", "or": "|"}.items():  # fmt: skip
    for _prefix in ("", "r"):
        setattr(Symbol, f"__{_prefix}{_name}__", _arithmetic(_sign, getattr(operator, f"__{_name}__"), bool(_prefix)))
for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(Symbol, f"__{_name}__", _comparison(_sign, getattr(operator, _name)))


def _key(x: Any) -> object:
    return x.number if type(x) is Symbol else (type(x), x, type(x) is float and repr(x))


def peek(x: T) -> T:
    """The value in this call, with no guard. Nothing in the plan may depend on it."""
    return x.value if type(x) is Symbol else x  # type: ignore[attr-defined]


def through(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, worked out again for each size with no guard. Its other inputs must never change."""
    for arg in args:
        if type(arg) is Symbol:
            break
    else:
        return function(*args)
    known = [_known(each) for each in args]
    value = function(*map(peek, known))
    if not any(type(each) is Symbol for each in known):
        return value
    return arg.trace.define(f"{{}}({', '.join(['{}'] * len(args))})", value, function, *known)  # type: ignore[return-value]


def pinned(tree: Any) -> Any:
    """Pins every symbol in some tuples, lists, closures and views. In tuples and lists it is replaced by its value."""
    kind = type(tree)
    if kind is Symbol:
        return tree.pin()
    if isinstance(tree, tuple | list):
        items = list(map(pinned, tree))
        return (
            tree if all(map(operator.is_, items, tree)) else kind(*items) if hasattr(tree, "_fields") else kind(items)
        )
    if kind is functools.partial:
        pinned([tree.func, *tree.args, *tree.keywords.values()])
    elif closure := getattr(tree, "__closure__", None):
        pinned([cell.cell_contents for cell in closure if cell.cell_contents is not tree] + [tree.__defaults__])
    else:
        pinned([getattr(tree, name, None) for name in getattr(kind, "__slots__", ())])
    return tree


def note(condition: object) -> None:
    """For a condition that is worked out only so that it becomes a guard."""
    if not condition:
        raise AssertionError


def widest(most: int, *sizes: int, least: int = 2) -> int:
    """The largest power of two, up to `most`, that divides all the sizes: how many elements one access can take.

    It is 1 if it would be less than `least`. Say so where a narrow access is of no use: then one plan serves them all.
    """
    width = math.gcd(most, *map(peek, sizes))
    width = width if width >= least else 1
    if Symbol in map(type, sizes):
        bits, wider = functools.reduce(operator.or_, sizes), max(2 * width, least)
        note(bits & (width - 1) == 0)
        with preference():
            note(wider > most or bits & (wider - 1))
    return width


def preferred(number: int) -> int:
    """The value of a number that affects speed alone, and that is part of a kernel's identity."""
    with preference():
        note(number == peek(number))
    return peek(number)


def divides(width: int, size: int) -> bool:
    """Whether a kernel may leave out its tests for a ragged end. The width is a power of two."""
    with nullcontext() if peek(size) % width == 0 else preference():
        return size % width == 0


class Trace:
    """The symbols of one run of a planner, in the order in which they were made."""

    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self._defined: dict[tuple[object, ...], Symbol] = {}
        self.kept: dict[int, tuple[Sized, Symbol]] = {}
        self.given: list[tuple[int, list[Symbol]]] = []  # by their places in the key
        self._is_open = True

    def inputs(self, place: int, values: Sequence[int]) -> list[int]:
        """Symbols for the tuple at a place in the key. Planners treat 0 and 1 apart, so those are pinned."""
        made = [Symbol(self, value, "", ()) for value in values]
        self.given.append((place, made))
        return [each if each > 1 else each.pin() for each in made]  # type: ignore[operator, misc]

    def require_open(self, *operands: object) -> None:
        if not self._is_open or any(type(each) is Symbol and each.trace is not self for each in operands):
            raise RuntimeError("a size was used after its planner had returned")

    def define(self, form: str, value: Any, *args: Any) -> Symbol:
        self.require_open(*args)
        key = (form, *map(_key, args))
        if (found := self._defined.get(key)) is None:
            found = self._defined[key] = Symbol(self, value, form, args)
        return found

    def keep(self, value: T) -> T | Sized:
        """What the runtime stores in place of a value that it needs."""
        value = _known(value)
        if type(value) is not Symbol:
            return value
        return self.kept.setdefault(value.number, (_sized(len(self.kept)), value))[0]

    def close(self) -> None:
        self._is_open = False
        for symbol in self.symbols:  # they form circles, which would be work for the garbage collector
            symbol.args, symbol.guards = (), {}
        self.symbols, self._defined, self.kept, self.given = [], {}, {}, []
