"""Kernels over many tensors in one launch. A table has a row for each, and a workgroup takes a piece of one."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.general.functions import Function
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Reducer
from torch_keel.lang import Buffer, Size, TracedRows, Value
from torch_keel.lang.arguments import flatten
from torch_keel.plans.plan import MOST_ROWS, Plan
from torch_keel.plans.view import View

_PASSES = 4  # runs for each invocation: finding its row is a search, which one run would not repay


class Request(NamedTuple):
    """The arguments of one call of `elementwise`."""

    function: Function
    outputs: Sequence[View]
    inputs: Sequence[object]
    cost: float = 4


class _Lone(NamedTuple):
    """A 0-dim view, which every element reads."""

    buffer: Buffer


class _Row(NamedTuple):
    """One tensor's entry in a table."""

    first: Size  # the number of its first workgroup
    size: Size
    vectored: Size  # how many elements vector accesses can take
    operands: Any


def _width(views: Iterable[View]) -> int:
    return min(8, 16 // max(view.element.size for view in views))


def _tables(
    plan: Plan, entries: Sequence[tuple[Sequence[View], object]], width: int
) -> Iterator[tuple[list[_Row], int]]:
    """Rows, and the workgroups that they need, from the dense views of each and what the kernel is to be given."""
    piece = plan.target.group_size() * width * _PASSES
    for start in range(0, len(entries), MOST_ROWS):
        rows, groups = [], 0
        for views, operands in entries[start : start + MOST_ROWS]:
            size = views[0].numel
            aligned = all(view.restride([width], [1]).has_width(width) for view in views)
            rows.append(_Row(groups, size, size - size % width if aligned else 0, operands))
            groups += ceil_div(size, piece)
        yield rows, groups


def _my_row(rows: TracedRows, count: Value) -> _Row:
    bounds = k.var((k.const(0, count.type), count))
    with k.forever():
        low, high = bounds.value
        k.break_if(high - low <= 1)
        middle = (low + high) >> 1
        bounds.value = k.where(rows[middle].first <= k.group_id(), (middle, high), (low, middle))
    return rows[bounds.value[0]]


def _walk(row: _Row, width: int, visit: Callable[[Value, int], None]) -> None:
    """Calls visit(index, count) for this invocation's share of the workgroup's piece."""
    size = k.group_size()
    start = (k.group_id() - row.first) * (size * width * _PASSES)
    end = k.least(start + size * width * _PASSES, row.size)
    with k.loop(start + k.local_id() * width, k.least(end, row.vectored), size * width) as index:
        visit(index, width)
    if width > 1:
        with k.loop(k.greatest(start, row.vectored) + k.local_id(), end, size) as index:
            visit(index, 1)


def pointwise_rows(rows: TracedRows, count: Value, shared: Sequence[object], *, function: Function, width: int) -> None:
    row = _my_row(rows, count)
    outputs, inputs = row.operands
    outputs = [inputs[x] if isinstance(x, int) else x for x in outputs]
    inputs = [common if mine is None else mine for mine, common in zip(inputs, shared)]
    inputs = [x.buffer[0] if isinstance(x, _Lone) else x for x in inputs]

    def visit(index: Value, count: int) -> None:
        columns = [x.load(index, count) if isinstance(x, Buffer) else [x] * count for x in inputs]
        results = [function(*(column[i] for column in columns)) for i in range(count)]
        for i, output in enumerate(outputs):
            output.store(index, [result[i] if isinstance(result, tuple) else result for result in results])

    _walk(row, width, visit)


def _in_step(a: View, b: View) -> bool:
    return a.shape == b.shape and all(n == 1 or x == y for n, x, y in zip(a.shape, a.strides, b.strides))


def _walked(request: Request) -> list[View]:
    return [*request.outputs, *(x for x in request.inputs if isinstance(x, View) and x.ndim)]


def _outputs(request: Request) -> list[int | View]:
    """An output that is also an input is given by its place among them: each address in a table costs host time."""
    places = {id(x): k.Const(i) for i, x in enumerate(request.inputs) if isinstance(x, View) and x.ndim}
    return [places.get(id(view), view) for view in request.outputs]


def elementwise_many(plan: Plan, requests: Iterable[Request]) -> None:
    """Does `elementwise` for each request, in any order. Alike ones whose views are dense share a launch.

    An input that is the same object in every request is passed once.
    """
    kinds: dict[object, list[Request]] = defaultdict(list)
    for request in requests:
        first = request.outputs[0]
        if first.numel and first.is_dense and all(_in_step(first, view) for view in _walked(request)):
            lone = [isinstance(x, View) and not x.ndim for x in request.inputs]
            kinds[request.function, flatten((_outputs(request), request.inputs), []), tuple(lone)].append(request)
        else:
            elementwise(plan, *request)
    for alike in kinds.values():
        if len(alike) == 1:
            elementwise(plan, *alike[0])
        else:
            _launch(plan, alike)


def _launch(plan: Plan, requests: list[Request]) -> None:
    def given(request: Request, wanted: Iterable[bool]) -> list[object]:
        inputs = (_Lone(k.passed(x)) if isinstance(x, View) and not x.ndim else x for x in request.inputs)
        return [x if is_wanted else None for x, is_wanted in zip(inputs, wanted)]

    first, width = requests[0], _width(_walked(requests[0]))
    own = [
        bool(isinstance(x, View) and x.ndim) or any(request.inputs[i] is not x for request in requests)
        for i, x in enumerate(first.inputs)
    ]
    shared = given(first, [not each for each in own])
    cost = width * _PASSES * (first.cost + len(_walked(first))) + 64
    for rows, groups in _tables(
        plan, [(_walked(request), (_outputs(request), given(request, own))) for request in requests], width
    ):
        arguments = (k.Rows(rows), len(rows), shared)
        size = plan.target.group_size()
        plan.launch(pointwise_rows, groups, size, *arguments, cost=cost, function=first.function, width=width)
    for output in itertools.chain.from_iterable(request.outputs for request in requests):
        plan.overwrote(output)


def reduce_pieces(
    rows: TracedRows, count: Value, partials: Buffer, *, reducer: Reducer, prepare: Callable[[Value], Value], width: int
) -> None:
    row, state = _my_row(rows, count), k.var(reducer.identity())

    def visit(index: Value, count: int) -> None:
        for item in row.operands.load(index, count):
            state.value = reducer.combine(state.value, reducer.start(prepare(item), index))

    _walk(row, width, visit)
    (total,) = k.group_reduce(state.value, reducer.combine, k.group_size())
    with k.when(k.local_id() == 0):
        partials[k.group_id()] = total


def reduce_partials(rows: TracedRows, partials: Buffer, *, reducer: Reducer, finish: Callable[[Value], Value]) -> None:
    (start, end, output), state = rows[k.group_id()], k.var(reducer.identity())
    with k.loop(start + k.local_id(), end, k.group_size()) as index:
        state.value = reducer.combine(state.value, (partials[index],))
    (total,) = k.group_reduce(state.value, reducer.combine, k.group_size())
    with k.when(k.local_id() == 0):
        output[0] = finish(total)


def reduce_many(
    plan: Plan,
    reducer: Reducer,
    outputs: Sequence[View],
    inputs: Sequence[View],
    prepare: Callable[[Value], Value],
    finish: Callable[[Value], Value],
) -> None:
    """Reduces the whole of each input to its output, as `reduce` does. The reducer's state is one value."""
    size = plan.target.group_size()
    kinds: dict[object, list[tuple[View, View]]] = defaultdict(list)
    for output, view in zip(outputs, inputs):
        if view.is_dense and 0 < view.numel <= size * _PASSES * size * k.PASS_STEPS // 16:
            kinds[output.element, view.element].append((output, view))
        else:
            reduce(plan, reducer, [output], [view], range(view.ndim), prepare, finish)
    for pairs in kinds.values():
        width, results = _width([pairs[0][1]]), (output for output, _ in pairs)
        for rows, groups in _tables(plan, [([view], view) for _, view in pairs], width):
            partials = plan.empty([groups], k.holder(reducer.type))
            options: dict[str, Any] = {"reducer": reducer, "prepare": prepare, "width": width}
            plan.launch(reduce_pieces, groups, size, k.Rows(rows), len(rows), partials, cost=width * 16 + 64, **options)
            starts = [*(row.first for row in rows), groups]
            spans = k.Rows(list(zip(starts, starts[1:], results)))
            cost = groups / size + 32
            plan.launch(reduce_partials, len(rows), size, spans, partials, cost=cost, reducer=reducer, finish=finish)
