"""Calls the author's function on the language's objects, and examines what it does with them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Divisors, divisors, known, unravel
from torch_keel.lang.arguments import flatten
from torch_keel.lang.kernel import record
from torch_keel.lang.target import Lowering
from torch_keel.lang.trace import current
from torch_keel.language._control import require_whole_loops
from torch_keel.language._state import Extent, Fit, Line, Split, State, mistake, tracing
from torch_keel.language._tensors import Argument, Operand
from torch_keel.language._values import Value
from torch_keel.language._work import Estimate, Work
from torch_keel.plans.view import View

_WIDEST_RUN = 8  # elements. The body of a `group_range` is in the code so many times for each round
_MOST_ROUNDS = 4  # that are written out. What they load stays in registers
_MOST_WRITTEN_OUT = 12_000  # the cost of all those copies, which the time to compile follows


@dataclass(frozen=True)
class Body:
    """The author's function, with all that its code depends on apart from its arguments."""

    function: Callable[..., object]
    options: tuple[tuple[str, type, Any], ...]  # with their types, since 1, 1.0 and True are equal
    group_size: int | None
    checked: bool
    in_order: frozenset[int] = frozenset()  # the arguments whose accesses must stay as they are written
    fitting: frozenset[Fit] = frozenset()  # the host has tested these, so the kernel need not


class Examination(NamedTuple):
    """What a kernel does with arguments of some dtypes and ranks."""

    body: Body
    written: tuple[int, ...]  # arguments, by their places
    estimate: Estimate
    varies: bool
    adds_floats: bool
    fits: frozenset[Fit]
    shared_out: frozenset[Extent | int | None]  # the lengths of its `group_range` loops
    most_copies: int  # of their bodies. It is 1 if they must stay as they are

    def split(self, place: int, x: View) -> Split:
        if self.most_copies == 1 or not self.body.group_size:
            return Split(k.Const(1))
        width = k.Const(x.width(-1, _WIDEST_RUN))
        if Extent(place, x.ndim - 1) in self.shared_out:
            step = int(width) * self.body.group_size
            for rounds in range(1, min(_MOST_ROUNDS, self.most_copies // int(width)) + 1):
                if x.shape[-1] <= rounds * step:
                    has_rest = bool(x.shape[-1] < rounds * step)
                    return Split(width, k.Const(rounds - has_rest), has_rest)
        return Split(width)

    def fitting(self, args: Sequence[Any], grid: Sequence[int]) -> frozenset[Fit]:
        def value(extent: Extent | int) -> int:
            if isinstance(extent, int):
                return extent
            if extent.axis is None:
                return args[extent.place or 0]  # type: ignore[no-any-return]
            return (grid if extent.place is None else args[extent.place].shape)[extent.axis]

        return frozenset(fit for fit in self.fits if value(fit.bound) <= value(fit.size))


def name_of(function: Callable[..., object]) -> str:
    name = getattr(function, "__name__", "")
    return name.strip("_") if name.isidentifier() and name.strip("_") else "kernel"


def first_line(function: Callable[..., object]) -> Line:
    return Line(function.__code__.co_filename, function.__code__.co_firstlineno)


def real_type(elements: Sequence[k.Element]) -> k.Type:
    """That of the floats that come from Python."""
    return k.f64 if any(each.type.real is k.f64 for each in elements) else k.f32


def arguments(args: Sequence[Any], grid: Sequence[int], count: int, found: Examination | None) -> tuple[Any, ...]:
    """What `launched` takes, from a planner's views and numbers."""
    real = real_type([each.element for each in args if isinstance(each, View)])

    def argument(place: int, x: Any) -> Any:
        if isinstance(x, k.Late):
            return k.Scalar(x, {float: real, bool: k.boolean, complex: k.c64 if real is k.f32 else k.c128}[x.kind])
        if not isinstance(x, View):
            return x
        strides = (*x.strides[:-1], *map(known, x.strides[-1:]))
        split = found.split(place, x) if found else Split(k.Const(1))
        return Operand(k.passed(x), x.shape, strides, split, bool(x.numel == 0))

    return [argument(*each) for each in enumerate(args)], count, divisors(grid)


def launched(args: Sequence[Any], count: k.Value, inner: Divisors, *, body: Body) -> None:
    _call(args, count, inner, body, is_examination=False)


def _call(args: Sequence[Any], count: k.Value, inner: Divisors, body: Body, is_examination: bool) -> State:
    current().function.name = name_of(body.function)
    names = body.function.__code__.co_varnames[: body.function.__code__.co_argcount]
    real = real_type([each.buffer.element for each in args if isinstance(each, Operand)])
    in_groups = body.group_size is not None
    index = k.group_id() if in_groups else k.global_id()

    def given(place: int, x: Any) -> object:
        name = names[place] if place < len(names) else f"argument {place}"
        if isinstance(x, Operand):
            return Argument(name, place, x, place in body.in_order)
        return x if x is None else Value(x, equals=Extent(place, None) if x.op == "size" else None)

    with nullcontext() if in_groups else k.when(index < count):
        now = State(real, is_examination, unravel(index, inner), in_groups, body.checked, body.fitting)
        with tracing(now):
            options = {name: value for name, _, value in body.options}
            if body.function(*(given(*each) for each in enumerate(args)), **options) is not None:
                message = "a kernel returns nothing: store its result in a tensor that you pass, as in `out[i] = ...`"
                raise mistake(message, first_line(body.function))
            require_whole_loops()
        now.report()
    return now


def sizes_among(args: Sequence[Any]) -> list[Any]:
    """The integers that an `Estimate` takes, from a planner's arguments or from a kernel's."""

    def sizes(x: Any) -> Sequence[Any]:
        if isinstance(x, View | Operand):
            return x.shape if isinstance(x, View) else x.sizes
        return [x] * (x.op == "size" if isinstance(x, k.Value) else isinstance(x, int))

    return [size for x in args for size in sizes(x)]


def examine(body: Body, args: Sequence[Any], axes: int, target: k.Target) -> Examination:
    """Traces the kernel on views of any sizes. Most mistakes are found here."""
    inspect.signature(body.function).bind(*args, **{name: value for name, _, value in body.options})
    found: list[Examination] = []

    def examined(args: Sequence[Any], count: k.Value, inner: Divisors) -> None:
        places = [k.local_id()] if body.group_size else []
        now = _call(args, count, inner, body, is_examination=True)
        work = Work.of(current().function.body, now.loops)
        estimate = Estimate(work, sizes_among(args), [*(now.position or ()), *places])
        if not now.written:
            message = "this kernel stores nothing: write its result to a tensor that you pass, as in `out[i] = ...`"
            raise mistake(message, first_line(body.function))
        whole = replace(body, in_order=frozenset(now.read & now.written | now.rewritten))
        varies, copies = now.varies or estimate.follows_data, 1
        if now.shared_out and not now.loops_in_runs:
            copies = max(2, _MOST_WRITTEN_OUT // work.size())
        written, extents = tuple(sorted(now.written)), (frozenset(now.fits), frozenset(now.shared_out))
        found.append(Examination(whole, written, estimate, varies, now.adds_floats, *extents, copies))

    signature = flatten(arguments(args, (2,) * axes, 2, None), [])
    record(examined, signature, {}, body.group_size or target.group_size(), target, Lowering())
    return found[0]
