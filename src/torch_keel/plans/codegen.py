"""Writes straight-line Python functions, for paths on which a loop or a call would cost too much.

A rule that generated code shares with ordinary code is written once, as an ordinary function with no branch on its
values. Calling that function with `Expression`s in place of the values writes it out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def _operator(sign: str, swapped: bool = False) -> Callable[[Expression, object], Expression]:
    def method(self: Expression, other: object) -> Expression:
        if sign == "+" and type(other) is int and not other:
            return self
        a, b = map(self._source.text, (other, self) if swapped else (self, other))
        return Expression(self._source, f"({a} {sign} {b})")

    return method


class Expression:
    """Takes the place of a value. Assigning to an attribute or an item adds a line; all else gives an expression."""

    _source: Source
    _text: str

    def __init__(self, source: Source, text: str) -> None:
        vars(self).update(_source=source, _text=text)

    def __getattr__(self, name: str) -> Expression:
        return Expression(self._source, f"{self._text}.{name}")

    def __setattr__(self, name: str, value: object) -> None:
        self._source.add(f"{self._text}.{name} = {{}}", value)

    def __getitem__(self, index: object) -> Expression:
        return Expression(self._source, f"{self._text}[{self._source.text(index)}]")

    def __setitem__(self, index: object, value: object) -> None:
        self._source.add("{} = {}", self[index], value)

    def __call__(self, *args: object) -> Expression:
        return Expression(self._source, f"{self._text}({', '.join(map(self._source.text, args))})")

    def __bool__(self) -> bool:
        raise TypeError(f"{self._text} is not known until the generated function runs")

    __add__, __radd__, __sub__ = _operator("+"), _operator("+", swapped=True), _operator("-")
    __mul__, __and__, __lshift__, __rshift__ = _operator("*"), _operator("&"), _operator("<<"), _operator(">>")
    __gt__, __ge__ = _operator(">"), _operator(">=")


@functools.lru_cache(maxsize=2048)
def _factory(text: str, title: str) -> Callable[..., Callable[..., Any]]:
    """Functions that differ only in their constants share their code, which keeps it in the processor's cache."""
    names: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, f"<keel {title}>", "exec"), names)
    return names["make"]  # type: ignore[no-any-return]


class Source:
    """A function that is being written. Its expressions are typed `Any`, so that they can be passed to the rules."""

    def __init__(self, spells_out: bool = False) -> None:
        """If it `spells_out` its integers, it is a little quicker, but shares its code with fewer functions."""
        self._spells_out = spells_out
        self._lines: list[str] = []
        self._constants: list[object] = []
        self._names: dict[int, Any] = {}  # by id, of the constants that are objects
        self._depth = self._variables = 0

    def name(self, text: str) -> Any:
        return Expression(self, text)

    def constant(self, value: object) -> Any:
        if id(value) not in self._names or isinstance(value, int | float | bytes):  # these are the same by chance
            self._names[id(value)] = self.name(f"c{len(self._constants)}")
            self._constants.append(value)
        return self._names[id(value)]

    def text(self, value: object) -> str:
        if isinstance(value, Expression):
            return value._text
        if type(value) is tuple:
            return f"({''.join(f'{self.text(each)}, ' for each in value)})"
        if type(value) is list:
            return f"[{', '.join(map(self.text, value))}]"
        is_literal = value is None or (self._spells_out and type(value) is int)
        return repr(value) if is_literal else self.text(self.constant(value))

    def add(self, line: str, *values: object) -> None:
        """Each `{}` in the line takes one of the values."""
        self._lines.append(" " * self._depth + line.format(*map(self.text, values)))

    def variable(self) -> Any:
        self._variables += 1
        return self.name(f"v{self._variables}")

    def let(self, value: object) -> Any:
        """Works a value out here, once."""
        variable = self.variable()
        self.add("{} = {}", variable, value)
        return variable

    def instance(self, kind: type, *args: object) -> Any:
        """A new object. Its `__init__` is written out, as a rule is."""
        made = self.let(self.constant(object.__new__)(kind))
        kind.__init__(made, *args)  # type: ignore[misc]
        return made

    def unpack(self, values: object, count: int) -> list[Any]:
        variables = [self.variable() for _ in range(count)]
        if variables:
            self.add("{} = {}", tuple(variables), values)
        return variables

    @contextmanager
    def block(self, head: str, *values: object) -> Iterator[None]:
        self.add(f"{head}:", *values)
        self._depth += 1
        yield
        self._depth -= 1

    def function(self, title: str, parameters: str) -> Callable[..., Any]:
        constants = [f"c{i}" for i in range(len(self._constants))]
        if "*" not in parameters:  # defaults are one object, where a closure has one for each constant
            parameters += "".join(f", {name}={name}" for name in constants)
        lines = [f"def make({', '.join(constants)}):\n def {title}({parameters}):", *self._lines]
        return _factory("\n  ".join(lines) + f"\n return {title}", title)(*self._constants)
