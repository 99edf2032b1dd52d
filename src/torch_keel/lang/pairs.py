"""The rewrite for devices without 64-bit integers: each becomes a pair of words, addresses included.

Afterwards no value has such a type. An address is a vector of two words, the low one first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_keel.lang import ir
from torch_keel.lang.addressing import pushed
from torch_keel.lang.buffers import join, split
from torch_keel.lang.pair_arithmetic import Pair, divide, from_float, to_float
from torch_keel.lang.rewriting import rewrite
from torch_keel.lang.scalars import cast
from torch_keel.lang.trace import current
from torch_keel.lang.types import Type, f64, i32, u32, vector
from torch_keel.lang.values import Value, emit, pure

Pairs = list[Pair]  # what a vector of 64-bit integers becomes


def use_pairs() -> None:
    """Rewrites the kernel that has just been given addresses, if the device needs it."""
    trace = current()
    if "int64" in trace.target.features:
        return
    function, rules = trace.function, _Rules()
    function.pushed = {offset: type_ for offset, type_ in function.pushed.items() if not _is_long(type_)}
    function.arrays = [half for array in function.arrays for half in rules.halve(array)]
    table = _ARITHMETIC | {op: getattr(rules, op) for op in _OTHERS}
    rewrite({op: _on_pairs(rule) for op, rule in table.items()}, _touches_long)


def _is_long(type_: Type | None) -> bool:
    scalar = type_.part if type_ and type_.kind == "vector" else type_
    return scalar is not None and scalar.is_integer and scalar.bits == 64


def _length(type_: Type) -> int:
    return type_.shape[0] if type_.shape else 1


def _touches_long(node: ir.Node) -> bool:
    return _is_long(node.type) or any(not isinstance(arg, Value) or _is_long(arg.type) for arg in node.args)


def _on_pairs(rule: Callable[..., object]) -> Callable[..., object]:
    """Constants belong to no block, so no rule has replaced them."""

    def lifted(x: Any) -> object:
        return Pair.of(x.detail, x.type.kind == "int") if isinstance(x, Value) and _is_long(x.type) else x

    return lambda node, *args: rule(node, *map(lifted, args))


def _count(x: Pair | Value) -> Value:
    return x.low if isinstance(x, Pair) else cast(x, u32)


def _shift_right(node: ir.Node, x: Pair | Value, count: Pair | Value) -> Pair | Value:
    return x >> _count(count)


def _shift_left(node: ir.Node, x: Pair | Value, count: Pair | Value) -> Pair | Value:
    return x << _count(count)


_ARITHMETIC: dict[str, Callable[..., object]] = {
    "add": lambda _, a, b: a + b,
    "sub": lambda _, a, b: a - b,
    "mul": lambda _, a, b: a * b,
    "neg": lambda _, a: -a,
    "and": lambda _, a, b: a.with_words(a.low & b.low, a.high & b.high),
    "or": lambda _, a, b: a.with_words(a.low | b.low, a.high | b.high),
    "xor": lambda _, a, b: a.with_words(a.low ^ b.low, a.high ^ b.high),
    "not": lambda _, a: a.with_words(~a.low, ~a.high),
    "lt": lambda _, a, b: a < b,
    "le": lambda _, a, b: ~(b < a),
    "eq": lambda _, a, b: a.equals(b),
    "ne": lambda _, a, b: ~a.equals(b),
    "select": lambda _, condition, a, b: b.unless(condition, a),
    "min": lambda _, a, b: a.unless(b < a, b),
    "max": lambda _, a, b: a.unless(a < b, b),
    "abs": lambda _, a: abs(a),
    "shl": _shift_left,
    "shr": _shift_right,
    "construct": lambda _, *parts: list(parts),
    "extract": lambda node, parts: parts[node.detail],
}
_OTHERS = "udiv umod convert bitcast pushed load_at store_at atomic_at exchange_at read write".split()


def _typed(node: ir.Node, lows: list[Value], highs: list[Value]) -> Pair | Pairs:
    pairs = [Pair(low, high, (node.type.part or node.type).kind == "int") for low, high in zip(lows, highs)]
    return pairs if node.type.shape else pairs[0]


def _listed(x: Pair | Pairs) -> Pairs:
    return x if isinstance(x, list) else [x]


class _Rules:
    """A method for each op that is more than arithmetic on pairs."""

    def __init__(self) -> None:
        self._halves: dict[ir.Array, list[ir.Array]] = {}
        self._quotients: dict[tuple[int, ...], Pair] = {}

    def halve(self, array: ir.Array) -> list[ir.Array]:
        """The arrays that take its place: one of low words and one of high words, if it holds 64-bit integers."""
        if not _is_long(array.type):
            return [array]
        self._halves[array] = [ir.Array(array.space, vector(u32, _length(array.type)), array.length) for _ in range(2)]
        return self._halves[array]

    def read(self, node: ir.Node, *place: Value) -> Pair | Pairs:
        words = vector(u32, _length(node.type))
        return _typed(node, *(split(emit("read", words, *place, detail=half)) for half in self._halves[node.detail]))

    def write(self, node: ir.Node, value: Pair | Pairs, *place: Value) -> None:
        lows, highs = self._halves[node.detail]
        emit("write", None, join([pair.low for pair in _listed(value)]), *place, detail=lows)
        emit("write", None, join([pair.high for pair in _listed(value)]), *place, detail=highs)

    def udiv(self, node: ir.Node, a: Pair, b: Pair) -> Pair:
        """A division is long, so a quotient and a remainder of the same numbers share one."""
        key = tuple(map(id, (a.low, a.high, b.low, b.high)))
        found = self._quotients.get(key)
        if found is None or any(word.block and not word.block.open for word in (found.low, found.high)):
            found = self._quotients[key] = divide(a, b)
        return a.with_words(found.low, found.high)

    def umod(self, node: ir.Node, a: Pair, b: Pair) -> Pair:
        return a - self.udiv(node, a, b) * b

    def convert(self, node: ir.Node, x: Pair | Value) -> Pair | Value:
        to, is_signed = node.type, node.type.kind == "int"
        if isinstance(x, Pair):
            if to.is_float:
                return to_float(x, to)
            return Pair(x.low, x.high, is_signed) if to.bits == 64 else cast(x.low, to)
        if x.type.is_float:
            return from_float(x, is_signed)
        return Pair(cast(x, u32), cast(x >> 31 if x.type is i32 else 0, u32), is_signed)

    def bitcast(self, node: ir.Node, x: Pair | Value) -> Pair | Value:
        if node.type is f64 and isinstance(x, Pair):
            return pure("bitcast", f64, x.joined())
        low, high = (x.low, x.high) if isinstance(x, Pair) else split(pure("bitcast", vector(u32, 2), x))
        return Pair(low, high, node.type.kind == "int")

    def pushed(self, node: ir.Node) -> Pair | Pairs:
        return _typed(node, [pushed(node.detail, u32)], [pushed(node.detail + 4, u32)])

    def load_at(self, node: ir.Node, address: Pair) -> Value | Pair | Pairs:
        if not _is_long(node.type):
            return emit("load_at", node.type, address.joined(), detail=node.detail)
        words = split(emit("load_at", vector(u32, node.detail // 4), address.joined(), detail=node.detail))
        return _typed(node, words[::2], words[1::2])

    def store_at(self, node: ir.Node, address: Pair, value: Value | Pair | Pairs) -> None:
        if not isinstance(value, Value):
            value = join([word for pair in _listed(value) for word in (pair.low, pair.high)])
        emit("store_at", None, address.joined(), value, detail=node.detail)

    def atomic_at(self, node: ir.Node, address: Pair, *values: Value) -> Value:
        return emit(node.op, node.type, address.joined(), *values, detail=node.detail)

    exchange_at = atomic_at
