"""Kernels with an invocation for each element, or each short run of elements, of their output."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Divisors, Run, Strided, ceil_div, divisors, unravel
from torch_keel.kernels.general.functions import Action, Function
from torch_keel.lang import Value, Values
from torch_keel.plans.plan import Plan, task
from torch_keel.plans.view import View, merged

VECTOR_FROM = 2048  # elements; fewer gain nothing from vector accesses, and share one kernel whatever their alignment


def is_worth_vectors(shape: Sequence[int]) -> bool:
    with k.preference():
        return math.prod(shape) >= VECTOR_FROM


def pointwise(
    outputs: Sequence[Run], inputs: Sequence[object], count: Value, sizes: Divisors, *, function: Function, width: int
) -> None:
    first = k.global_id() * width
    with k.when(first < count):
        at = unravel(first, sizes)
        columns = [x.load(at, width) if isinstance(x, Run) else [x] * width for x in inputs]
        results = [function(*(column[i] for column in columns)) for i in range(width)]
        for i, output in enumerate(outputs):
            output.store(at, [result[i] if isinstance(result, tuple) else result for result in results])


@task
def elementwise(
    plan: Plan, function: Function, outputs: Sequence[View], inputs: Sequence[object], cost: float = 4
) -> None:
    """outputs = function(*inputs), element by element; the function gives a tuple if there are several outputs.

    Views among the inputs are broadcast, and arrive as their elements. Other inputs are kernel arguments.
    The function is part of the kernel's identity: use one that lives on, not a new closure for each plan.
    """
    if not outputs[0].numel:
        return
    order = outputs[0].order
    views = [x.expand(outputs[0].shape).permute(order) for x in (*outputs, *inputs) if isinstance(x, View)]
    shape, strides = merged(views[0].shape, *(view.strides for view in views))
    views = [view.restride(shape, each) for view, each in zip(views, strides)]

    def launch(parts: list[View], width: int) -> None:
        runs = iter([Run.of(view, width) for view in parts])
        written = [next(runs) for _ in outputs]
        read = [next(runs) if isinstance(x, View) else x for x in inputs]
        count, size = parts[0].numel, plan.target.group_size()
        arguments = (written, read, count, divisors(parts[0].shape))
        work = width * (cost + len(parts))
        plan.launch(
            pointwise, ceil_div(count, size * width), size, *arguments, cost=work, function=function, width=width
        )

    width = 1
    if is_worth_vectors(shape):
        width = max(2, min(8, 16 // max(view.element.size for view in views if view.strides[-1] or view is views[0])))
    if len(shape) == 1 and (ragged := shape[0] % width):
        launch([view.narrow(0, 0, shape[0] - ragged) for view in views], width)
        launch([view.narrow(0, shape[0] - ragged, ragged) for view in views], 1)
    else:
        launch(views, k.widest(width, shape[-1]))
    for output in outputs:
        plan.overwrote(output)


def _same(x: Value) -> Value:
    return x


def is_copy(function: object) -> bool:
    return function is _same


_BITS = {1: k.uint8, 2: k.uint16, 4: k.uint32, 8: k.uint64, 16: k.uint64}


def as_bits(view: View) -> View:
    """Integers with the same bytes: moving them keeps every bit, and needs no feature of the device."""
    return view.as_element(_BITS[view.element.size])


def copy(plan: Plan, target: View, source: View) -> View:
    """Broadcasts and converts."""
    source = source.expand(target.shape)
    to, of = (as_bits(target), as_bits(source)) if source.element is target.element else (target, source)
    if not _transpose(plan, to, of):
        elementwise(plan, _same, [to], [of], cost=0)
    return target


def _transposed_block(at: Values, target: Strided, source: Strided, width: int) -> None:
    rows = [source.buffer.load(source.offset([*at, i]), width) for i in range(width)]
    for i, column in enumerate(zip(*rows)):
        target.buffer.store(target.offset([*at, i]), column)


def _transpose(plan: Plan, target: View, source: View) -> bool:
    """Where the two run along different axes, an invocation turns a square block over: both sides use vectors."""
    if target.numel < 8 * VECTOR_FROM:
        return False
    to, of = target.permute(target.order), source.permute(target.order)
    shape, strides = merged(to.shape, to.strides, of.strides)
    if 1 not in strides[1][:-1]:
        return False
    across = strides[1].index(1)
    to, of = (view.restride(shape, each).movedim(across, -2) for view, each in zip((target, source), strides))
    width = min(to.width(-1, 8, least=4), of.width(-2, 8, least=4))
    if width == 1:
        return False
    # Neighbouring invocations take a few blocks along the target's axis, then go on along the source's.
    *outer, rows, columns = to.shape
    near = k.widest(4, columns // width)
    cut = [
        v.unflatten(-1, (columns // width // near, near, width)).unflatten(-4, (rows // width, width)) for v in (to, of)
    ]
    n = len(outer)
    to, of = (view.permute([*range(n), n + 2, n, n + 3, last]) for view, last in zip(cut, (n + 1, n + 4)))
    whole = [Strided(k.passed(view), blocks.strides) for view, blocks in zip(cut, (to, of))]
    for_each(plan, _transposed_block, to.shape[:-1], *whole, k.Const(width), cost=width * width)
    plan.overwrote(target)
    return True


def fill(plan: Plan, target: View, value: complex | k.Late) -> View:
    """`value` is a Python number or a late one."""
    elementwise(plan, _same, [target], [k.Scalar(value, target.element.type)], cost=0)
    return target


def contiguous(plan: Plan, view: View, element: k.Element | None = None) -> View:
    """The view itself if it is contiguous and of that element, else a copy that is."""
    element = element or view.element
    return view if view.is_contiguous and element is view.element else copy(plan, plan.empty(view.shape, element), view)


def reshaped(plan: Plan, view: View, *shape: int) -> View:
    return view.reshape(shape) or contiguous(plan, view).view(*shape)


def by_coordinates(
    outputs: Sequence[Strided],
    count: Value,
    sizes: Divisors,
    args: Sequence[object],
    *,
    function: Function,
    order: Sequence[int],
) -> None:
    index = k.global_id()
    with k.when(index < count):
        walked = unravel(index, sizes)
        at = [walked[order.index(axis)] for axis in range(len(order))]
        result = function(at, *args)
        for output, value in zip(outputs, result if isinstance(result, tuple) else (result,)):
            output.put(at, value)


def generate(
    plan: Plan, function: Function, outputs: Sequence[View], *args: object, cost: float = 8, varies: bool = False
) -> None:
    """outputs[at] = function(at, *args) for each list of coordinates. Pass views as `Strided.of(view)`."""
    _visit(plan, function, outputs, outputs[0].shape, outputs[0].order, args, cost, varies)
    for output in outputs:
        plan.overwrote(output)


def for_each(
    plan: Plan, function: Action, shape: Sequence[int], *args: object, cost: float = 8, varies: bool = False
) -> None:
    """Calls function(at, *args) for each list of coordinates in a shape. It does its own stores."""
    _visit(plan, function, (), shape, range(len(shape)), args, cost, varies)


def _visit(
    plan: Plan,
    function: Function | Action,
    outputs: Sequence[View],
    shape: Sequence[int],
    order: Sequence[int],
    args: Sequence[object],
    cost: float,
    varies: bool,
) -> None:
    count, size = math.prod(shape), plan.target.group_size()
    arguments = ([Strided.of(view) for view in outputs], count, divisors([shape[axis] for axis in order]), args)
    groups, order = ceil_div(count, size), tuple(order)
    plan.launch(by_coordinates, groups, size, *arguments, cost=cost, varies=varies, function=function, order=order)
