"""Variables, branches and loops."""

from __future__ import annotations

import builtins
import linecache
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn

import torch

from torch_keel import lang as k
from torch_keel.bridge.dtypes import element_of
from torch_keel.lang.ir import Node
from torch_keel.lang.trace import current
from torch_keel.language import _mistakes
from torch_keel.language._state import (
    LEFT_EARLY,
    Extent,
    Run,
    Scope,
    Split,
    authors_frame,
    authors_line,
    mistake,
    state,
)
from torch_keel.language._values import (
    Integer,
    Number,
    Value,
    alike,
    common_type,
    extent_of,
    integer,
    name_of,
    truth,
    unwrapped,
)
from torch_keel.language._work import TOO_LONG, Loop, Work


class Var:
    """A number that a branch or a loop may change. Read and assign its `value`. `var` makes one."""

    _not_a_number = "this is a `kl.var`: write `.value` to read or assign it"

    def __init__(self, held: k.Var[k.Value], type_: k.Type) -> None:
        self._held, self._type, self._block = held, type_, current().block

    @property
    def value(self) -> Value:
        return Value(self._held.value)

    @value.setter
    def value(self, new: Number) -> None:
        given = unwrapped(new)
        needed = common_type(k.const(0, self._type), given)
        # Indices have 64 bits in some launches only, so only the examination, in which they have 32, can judge.
        if needed is not self._type and state().examination:
            raise k.KernelError(
                f"this `kl.var` holds {name_of(self._type)}, and cannot take {name_of(needed)}. Start it with a value "
                f"of that kind, as in `kl.var(0, {name_of(needed)})`, or convert with `.to({name_of(self._type)})`"
            )
        self._held.value = k.cast(given, self._type)

    def _refuse(self, *_: object) -> NoReturn:
        raise k.KernelError(self._not_a_number)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = _refuse  # type: ignore[assignment]
    __hash__ = object.__hash__


def var(initial: Number, dtype: torch.dtype | None = None) -> Var:
    """A new variable. It keeps the dtype that it starts with."""
    state()
    type_ = element_of(dtype).type if dtype else alike(initial)[0].type
    if dtype is None and type(initial) is int and type_ is k.i32:  # it may be given an index later
        type_ = k.index_type()
    return Var(k.var(k.cast(unwrapped(initial), type_)), type_)


@contextmanager
def _scope(kind: str, controls: list[Node]) -> Iterator[Scope]:
    """If Python leaves the block early, the scope stays open, and that is reported."""
    now = state()
    names = _mistakes.Names(authors_frame()) if now.examination else None
    now.scopes.append(scope := Scope(kind, authors_line(), controls))
    yield scope
    if now.scopes[-1] is not scope:
        raise mistake(LEFT_EARLY, now.scopes[-1].line)
    now.scopes.pop()
    if names:
        names.require_unchanged(kind)


@contextmanager
def when(condition: Number) -> Iterator[None]:
    """A kernel's `if`: `with kl.when(x > 0):`."""
    test = truth(condition)
    with _branch("when", test, k.when(test)):
        yield


@contextmanager
def otherwise() -> Iterator[None]:
    """A kernel's `else`. It comes straight after a `when` block."""
    state()
    nodes = current().block.nodes
    if not nodes or nodes[-1].op != "if" or len(nodes[-1].detail) > 1:
        raise k.KernelError("`kl.otherwise` must come straight after a `kl.when` block")
    with _branch("otherwise", nodes[-1].args[0], k.otherwise()):
        yield


@contextmanager
def _branch(kind: str, test: Node, block: AbstractContextManager[None]) -> Iterator[None]:
    if state().examination:
        _mistakes.refuse_jumps(authors_frame())
    with block, _scope(kind, [test]) as scope:
        yield
        is_empty = not current().block.nodes
    if is_empty and not linecache.getline(*scope.line):
        raise mistake(f"this block does nothing. {_mistakes.NO_JUMPS}", scope.line)


def break_if(condition: Number) -> None:
    """Leaves the innermost `kl.range` if the condition holds."""
    now, test = state(), truth(condition)
    loops = [i for i, scope in enumerate(now.scopes) if scope.kind.endswith("range")]
    if not loops or now.scopes[loops[-1]].kind != "range":
        raise k.KernelError(
            "`kl.break_if` must be in a `kl.range` loop. It cannot leave Python's or a `kl.group_range`"
        )
    loop, *branches = now.scopes[loops[-1] :]
    loop.controls += [test, *(each for scope in branches for each in scope.controls)]
    now.varies = True
    if loop.meets and now.differs(loop.controls):
        raise k.KernelError(
            "the invocations of a workgroup wait for each other in this loop, so they must leave it together. "
            "Write `kl.break_if(kl.group_min(condition))`"
        )
    k.break_if(test)


def range(start: Integer, stop: Integer | None = None, step: int = 1) -> Iterator[Value]:
    """A loop that runs in the kernel: `for i in kl.range(n):`. Python's own `range` repeats its body in the code."""
    if state().position is None:
        raise k.KernelError(
            "an elementwise function cannot use `kl.range`: use `range`, or write a `torch.keel.kernel`"
        )
    if type(step) is not int or not step:
        raise k.KernelError("the step of `kl.range` must be a Python integer, and not 0")
    ends = (0, start) if stop is None else (start, stop)
    first, last = alike(*(Value(integer(each, "each end of `kl.range`")) for each in ends))
    below = extent_of(ends[1]) if step > 0 and type(ends[0]) is int and ends[0] >= 0 else None
    for counter in _loop("range", _count(first, last, step)):
        yield Value(first + k.cast(counter, first.type) * step, below=below)


def group_range(count: Integer) -> Iterator[Value]:
    """Shares `range(count)` among the workgroup: each index goes to one invocation, in the way that is quickest."""
    now = state()
    now.require_everyone("kl.group_range")
    last = integer(count, "the end of `kl.group_range`")
    now.shared_out.add(below := extent_of(count))
    width, whole, has_rest = now.splits.get(id(last), Split())
    first, step = k.cast(k.local_id(), last.type) * width, k.group_size() * width
    if whole is None:
        for counter in _loop("group_range", _count(first, last, step), copies=width):
            yield from _run([first + k.cast(counter, last.type) * step], width, below)
        return
    # With no loop or branch around them, loads are made side by side, and a later `group_range` finds them made.
    yield from _run([first + number * step for number in builtins.range(whole)], width, below)
    if has_rest:
        with k.when((start := first + whole * step) < last):
            yield from _run([start], width, below)


def _run(starts: Sequence[k.Value], width: int, below: Extent | int | None) -> Iterator[Value]:
    now = state()
    now.run = run = Run(current().block, [start + i for start in starts for i in builtins.range(width)], width)
    yield from (Value(index, below=below) for index in run.indices)
    for store in run.stores.values():
        store()
    now.run = None


def _count(first: k.Value, last: k.Value, step: int) -> k.Value:
    low, high = (first, last) if step > 0 else (last, first)
    distance = k.cast(high - low, k.unsigned(low.type))  # which holds it even if the subtraction overflows
    return k.where(low < high, (distance - 1) // abs(step) + 1, 0)


def _loop(kind: str, count: k.Value, copies: int = 1) -> Iterator[k.Value]:
    """Yields once, inside a loop that runs `count` times if the invocation has that many iterations left."""
    now, block = state(), current().block
    if now.examination:
        _mistakes.refuse_collecting(authors_frame())
    is_certain, allowed = not now.scopes, k.var(0, k.i32)
    start = len(block.nodes)
    now.loops_in_runs |= now.run is not None
    with k.loop(allowed.value) as counter, _scope(kind, [count]) as scope:
        if not now.differs([count]):
            now.agreed[id(counter)] = counter
        yield counter
    # What an iteration counts as is known only now, but the test of it must come before the loop.
    traced, block.nodes = block.nodes[start:], block.nodes[:start]
    weight = Work.of(traced[-1].detail[0], now.loops).weight(copies)
    left = now.trips_together if scope.meets else now.trips
    fits = count <= k.cast(left.value // weight, count.type)
    now.require(fits, RuntimeError, f"this loop is too long for one invocation. {TOO_LONG}", line=scope.line)
    allowed.value = k.where(fits, k.cast(count, k.i32), 0)
    for each in {left: None, now.trips: None}:
        each.value = k.greatest(each.value - allowed.value * weight, 0)
    block.nodes += traced
    now.loops[id(traced[-1])] = Loop(count, counter, weight, is_certain)
    now.varies |= any(each.kind in ("when", "otherwise") for each in now.scopes)


def require_whole_loops() -> None:
    """Mesa's software driver silently cuts loops short once it has counted too many, for several invocations at once.

    From then on, every loop ends after one iteration. So this runs one that should take two.
    """
    if state().loops and k.current_target().mesa_bugs:
        reached = k.var(0, k.i32)
        with k.loop(2 + k.cast(k.group_id() < 0, k.i32), rolled=True) as counter:
            reached.value = counter
        with k.when(reached.value == 0):
            k.fault(RuntimeError, f"its loops are too long for this driver. {TOO_LONG}")
