"""Finds Python that would silently mean something else in a kernel.

Python runs the body of a kernel's branch or loop once, whatever the condition. So an assignment to a Python name
inside it always takes effect, a loop would never carry it round, and a `return` would always be taken.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch_keel.language._state import Line, mistake
from torch_keel.language._values import Value, has_ended

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def _is_alive(x: object) -> bool:
    """Whether it is a number, a variable or a tensor that a kernel could still use."""
    if isinstance(x, Value):
        return not has_ended(x)
    return isinstance(x, int | float | complex) or getattr(getattr(x, "_block", None), "open", False) is True


def _items(name: str, x: Any, depth: int = 3) -> Iterator[tuple[str, object]]:
    if depth and isinstance(x, list | tuple | dict):
        yield f"len({name})", len(x)
        for key, each in x.items() if isinstance(x, dict) else enumerate(x):
            yield from _items(f"{name}[{key!r}]", each, depth - 1)
    else:
        yield name, x


@functools.lru_cache(256)
def _loop_targets(code: CodeType) -> set[str]:
    """The names that a `for` statement assigns. Each loop starts them afresh, so it may use another's again."""
    found, is_target = set[str](), False
    for each in dis.get_instructions(code):
        if is_target and each.opname.startswith("STORE_"):
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            found.update(names[:1] if "LOAD" in each.opname else names)
        elif each.opname not in ("UNPACK_SEQUENCE", "EXTENDED_ARG"):
            is_target = each.opname == "FOR_ITER"
    return found


class Names:
    """What the author's names stand for at the start of a block."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._line = frame, Line(frame.f_code.co_filename, frame.f_lineno)
        self._before = {name: x for name, x in self._now().items() if _is_alive(x)}

    def _now(self) -> dict[str, object]:
        names = self._frame.f_locals.items()
        targets = _loop_targets(self._frame.f_code)
        return dict(item for name, x in names if name not in targets for item in _items(name, x))

    def require_unchanged(self, kind: str) -> None:
        now = self._now()
        for name, old in self._before.items():
            new = now.get(name, old)
            if new is not old and not (isinstance(old, int | float | complex) and repr(new) == repr(old)):
                raise mistake(
                    f"`{name}` is set before this `kl.{kind}` and again inside it, which a kernel cannot follow. "
                    f"Make it a `kl.var` before the block, and assign `{name}.value`; or use a new name inside",
                    self._line,
                )


def _jumps(node: ast.AST, in_loop: bool = False) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) or (isinstance(child, ast.Break | ast.Continue) and not in_loop):
            yield child
        elif not isinstance(child, _FUNCTIONS):
            yield from _jumps(child, in_loop or isinstance(child, ast.For | ast.While))


@functools.lru_cache(8)
def _nodes(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError:  # the file has changed, or is a notebook's cell with commands in it
        return []


def _source(frame: FrameType) -> str:
    """Code that has none, as at Python's prompt, cannot be looked at."""
    return "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))


@functools.lru_cache(8)
def _jumps_by_line(source: str) -> dict[int, ast.stmt]:
    """For the lines of each `with`, a statement inside that would leave its block."""
    blocks = [node for node in _nodes(source) if isinstance(node, ast.With)]
    heads = [(each, range(each.lineno, (each.items[-1].context_expr.end_lineno or 0) + 1)) for each in blocks]
    return {line: jump for each, lines in heads for jump in _jumps(each) for line in lines}


NO_JUMPS = (
    "Python's `return`, `continue` and `break` cannot leave a `kl.when`. Put the rest of the work under "
    "`with kl.when(~condition):`, or write `kl.break_if(condition)`"
)


def refuse_jumps(frame: FrameType) -> None:
    """The frame is at a `with`."""
    if jump := _jumps_by_line(_source(frame)).get(frame.f_lineno):
        raise mistake(NO_JUMPS, Line(frame.f_code.co_filename, jump.lineno))


@functools.lru_cache(8)
def _collecting_lines(source: str) -> set[int]:
    """The lines on which a comprehension, `enumerate` or `zip` takes a kernel's loop, whose body Python sees once."""
    taken = []
    for node in _nodes(source):
        if isinstance(node, ast.comprehension):
            taken.append((node.iter, node.iter))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("enumerate", "zip"):
            taken += [(node, each) for each in node.args]
    return {
        line
        for whole, part in taken
        if isinstance(part, ast.Call) and getattr(part.func, "attr", None) in ("range", "group_range")
        for line in range(whole.lineno, (whole.end_lineno or 0) + 1)
    }


def refuse_collecting(frame: FrameType) -> None:
    """The frame is at the start of a loop."""
    if frame.f_lineno in _collecting_lines(_source(frame)):
        raise mistake(
            "Python runs this loop's body once, so a comprehension, `enumerate` or `zip` cannot take it. "
            "Write a plain `for` statement, and keep totals in a `kl.var`",
            Line(frame.f_code.co_filename, frame.f_lineno),
        )
