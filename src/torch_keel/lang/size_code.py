"""Writes a trace of symbols out as a function, which tests a call's sizes and works out a plan's numbers.

A program whose shapes change waits for Python to compile each of these, so they are kept short.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from torch_keel.lang.symbols import Symbol, Trace

GUARDS = 1 << 12  # a failed guard gives its number, plus this times the value that a pinned symbol had instead
_FAR = 2**30  # most sizes have a bound this large, for the sake of 32-bit indices, and few calls fail it
_LONGEST = 200  # characters in an expression with no name. Python limits how deeply they nest

# Takes a key, and whether preferences count. Gives the kept values, or the code of the first guard that fails.
SizesOf = Callable[[tuple[Any, ...], bool], tuple[Any, ...] | int]


def write(trace: Trace) -> SizesOf:
    source, uses = _Source(), _uses(trace)
    for place, symbols in trace.given:
        if symbols:
            source.add(f"{'{}, ' * len(symbols)}= key[{place}]", *symbols)
    # Pinned inputs come first, since their values tell best which other plan to try.
    for symbol in sorted((each for each in trace.symbols if not each.form), key=lambda x: type(x.same) is not int):
        source.guard(symbol)
    source.guard_far_bounds()
    for symbol in trace.symbols:
        if symbol.form and _is_guarded(symbol):
            source.define(symbol, is_used_once=False)
            source.guard(symbol)
        elif symbol.form and symbol.number in uses:
            source.define(symbol, is_used_once=uses[symbol.number] == 1)
    source.guard_far_bounds()
    source.add(f"return ({'{}, ' * len(trace.kept)})", *(symbol for _, symbol in trace.kept.values()))
    return source.function()


def _is_guarded(symbol: Symbol) -> bool:
    return bool(symbol.guards) or symbol.same is not None or symbol.low > symbol.implied_low or symbol.high < math.inf


def _uses(trace: Trace) -> Counter[int]:
    """By each symbol's number, how often it goes into a guard or a kept value."""
    uses = Counter(trace.kept.keys())
    for symbol in reversed(trace.symbols):
        if symbol.number in uses or _is_guarded(symbol):
            for each in (*symbol.args, symbol.same, *[other for other, _ in symbol.guards.values()]):
                if type(each) is Symbol:
                    uses[each.number] += 1
    return uses


class _Source:
    """The function's text, and the objects that it names."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, object] = {"inf": math.inf, "nan": math.nan}
        self._unnamed: dict[int, str] = {}  # by their numbers, the symbols that are worked out where they are used
        self._far: defaultdict[float, list[Symbol]] = defaultdict(list)  # by their bound
        self._guards = 0

    def _text(self, x: Any) -> str:
        if type(x) is Symbol:
            return self._unnamed.get(x.number) or f"v{x.number}"
        if isinstance(x, int | float):
            text = repr(float(x) if isinstance(x, float) else int(x))
            return f"({text})" if text[0] == "-" else text
        self._names[name := f"c{len(self._names)}"] = x
        return name

    def add(self, line: str, *values: Any) -> None:
        self._lines.append(line.format(*map(self._text, values)))

    def define(self, symbol: Symbol, is_used_once: bool) -> None:
        text = symbol.form.format(*map(self._text, symbol.args))
        if is_used_once and len(text) <= _LONGEST:
            self._unnamed[symbol.number] = f"({text})"
        else:
            self._lines.append(f"v{symbol.number} = {text}")

    def _next_code(self) -> int:
        self._guards += 1
        return self._guards % GUARDS

    def _test(self, symbol: Symbol, sign: str, other: Any, prefers: bool = False) -> None:
        by_value = sign == "==" and type(other) is type(symbol.value) is int
        code = f"{self._next_code()}{f' + {GUARDS} * {{0}}' * by_value}"
        self.add(f"if {'prefers and ' * prefers}not {{0}} {sign} {{1}}: return {code}", symbol, other)

    def guard(self, symbol: Symbol) -> None:
        if symbol.same is not None:
            self._test(symbol, "==", symbol.same)
            if type(symbol.same) is not Symbol and not any(type(each) is Symbol for each, _ in symbol.guards.values()):
                return
        if symbol.low > symbol.implied_low:
            if symbol.low <= -_FAR:
                self._far[symbol.low].append(symbol)
            else:
                self._test(symbol, ">=", symbol.low)
        if symbol.high < math.inf:
            if symbol.high >= _FAR:
                self._far[symbol.high].append(symbol)
            else:
                self._test(symbol, "<=", symbol.high)
        for (sign, _), (other, prefers) in symbol.guards.items():
            if sign != "!=" or type(other) is Symbol or symbol.low <= other <= symbol.high:
                self._test(symbol, sign, other, prefers)

    def guard_far_bounds(self) -> None:
        """One test for all the symbols so far that share a bound."""
        for bound, symbols in self._far.items():
            extreme, sign = ("max", ">") if bound > 0 else ("min", "<")
            self.add(f"if {extreme}(0{', {}' * len(symbols)}) {sign} {bound}: return {self._next_code()}", *symbols)
        self._far.clear()

    def function(self) -> SizesOf:
        exec(compile("\n ".join(["def sizes(key, prefers):", *self._lines]), "<keel sizes>", "exec"), self._names)
        return self._names.pop("sizes")  # type: ignore[return-value]
