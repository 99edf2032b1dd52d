"""Kernels over many tensors in one launch. A table has a row for each, and a workgroup takes a piece of one."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Reducer
from torch_keel.lang.arguments import flatten
from torch_keel.plans.plan import MOST_ROWS, Plan
from torch_keel.plans.view import View

_PASSES = 4  # of a workgroup over its piece, to pay for finding its row


class Job(NamedTuple):
    """The arguments of one call of `elementwise`."""

    function: Callable[..., Any]
    outputs: Sequence[View]
    inputs: Sequence[Any]
    cost: float = 4


class _Lone(NamedTuple):
    """A 0-dim view, which every element reads."""

    buffer: Any


class _Row(NamedTuple):
    first: Any  # workgroup
    size: Any
    vectored: Any  # how many elements vector accesses can take
    operands: Any


def _width(views: Iterable[View]) -> int:
    return min(8, 16 // max(view.element.size for view in views))


def _tables(plan: Plan, entries: Sequence[tuple[Sequence[View], Any]], width: int) -> Iterator[tuple[list[_Row], int]]:
    """Rows, and the workgroups that they need, from the dense views of each and what the kernel is to be given."""
    piece = plan.target.group_size() * width * _PASSES
    for start in range(0, len(entries), MOST_ROWS):
        rows, groups = [], 0
        for views, operands in entries[start : start + MOST_ROWS]:
            size = views[0].numel
            aligned = all(view.restride([width], [1]).width(0, width) == width for view in views)
            rows.append(_Row(groups, size, size - size % width if aligned else 0, operands))
            groups += ceil_div(size, piece)
        yield rows, groups


def _my_row(rows: Any, count: Any) -> Any:
    bounds = k.var((k.const(0, count.type), count))
    with k.forever():
        low, high = bounds.value
        k.break_if(high - low <= 1)
        middle = (low + high) >> 1
        bounds.value = k.where(rows[middle].first <= k.group_id(), (middle, high), (low, middle))
    return rows[bounds.value[0]]


def _walk(row: _Row, width: int, visit: Callable[[Any, int], None]) -> None:
    """Calls visit(index, count) for this invocation's share of the workgroup's piece."""
    size = k.group_size()
    start = (k.group_id() - row.first) * (size * width * _PASSES)
    end = k.least(start + size * width * _PASSES, row.size)
    with k.loop(start + k.local_id() * width, k.least(end, row.vectored), size * width) as index:
        visit(index, width)
    if width > 1:
        with k.loop(k.greatest(start, row.vectored) + k.local_id(), end, size) as index:
            visit(index, 1)


def pointwise_rows(rows: Any, count: Any, shared: Any, *, function: Any, width: int) -> None:
    row = _my_row(rows, count)
    outputs, inputs = row.operands
    outputs = [inputs[x] if isinstance(x, int) else x for x in outputs]
    inputs = [common if mine is None else mine for mine, common in zip(inputs, shared)]
    inputs = [x.buffer[0] if isinstance(x, _Lone) else x for x in inputs]

    def visit(index: Any, count: int) -> None:
        columns = [x.load(index, count) if isinstance(x, k.Buffer) else [x] * count for x in inputs]
        results = [function(*(column[i] for column in columns)) for i in range(count)]
        for i, output in enumerate(outputs):
            output.store(index, [result[i] if isinstance(result, tuple) else result for result in results])

    _walk(row, width, visit)


def _in_step(a: View, b: View) -> bool:
    return a.shape == b.shape and all(n == 1 or x == y for n, x, y in zip(a.shape, a.strides, b.strides))


def _walked(job: Job) -> list[View]:
    return [*job.outputs, *(x for x in job.inputs if isinstance(x, View) and x.ndim)]


def _outputs(job: Job) -> list[Any]:
    """One that is also an input is given by its place among them: each address in a table costs host time."""
    places = {id(x): k.Const(i) for i, x in enumerate(job.inputs) if isinstance(x, View) and x.ndim}
    return [places.get(id(view), view) for view in job.outputs]


def elementwise_many(plan: Plan, jobs: Iterable[Job]) -> None:
    """Does `elementwise` for each job, in any order. Alike ones whose views are dense share a launch.

    An input that is the same object in every job is passed once.
    """
    kinds: dict[Any, list[Job]] = defaultdict(list)
    for job in jobs:
        first = job.outputs[0]
        if first.numel and first.is_dense and all(_in_step(first, view) for view in _walked(job)):
            lone = [isinstance(x, View) and not x.ndim for x in job.inputs]
            kinds[job.function, flatten((_outputs(job), job.inputs), []), tuple(lone)].append(job)
        else:
            elementwise(plan, *job)
    for alike in kinds.values():
        if len(alike) == 1:
            elementwise(plan, *alike[0])
        else:
            _launch(plan, alike)


def _launch(plan: Plan, jobs: list[Job]) -> None:
    def given(job: Job, wanted: Iterable[bool]) -> list[Any]:
        inputs = (_Lone(x) if isinstance(x, View) and not x.ndim else x for x in job.inputs)
        return [x if is_wanted else None for x, is_wanted in zip(inputs, wanted)]

    first, width = jobs[0], _width(_walked(jobs[0]))
    own = [
        bool(isinstance(x, View) and x.ndim) or any(job.inputs[i] is not x for job in jobs)
        for i, x in enumerate(first.inputs)
    ]
    shared = given(first, [not each for each in own])
    cost = width * _PASSES * (first.cost + len(_walked(first))) + 64
    for rows, groups in _tables(plan, [(_walked(job), (_outputs(job), given(job, own))) for job in jobs], width):
        arguments = (k.Rows(rows), len(rows), shared)
        size = plan.target.group_size()
        plan.launch(pointwise_rows, groups, size, *arguments, cost=cost, function=first.function, width=width)
    for output in itertools.chain.from_iterable(job.outputs for job in jobs):
        plan.overwrote(output)


def reduce_pieces(rows: Any, count: Any, partials: Any, *, reducer: Reducer, prepare: Any, width: int) -> None:
    row, state = _my_row(rows, count), k.var(reducer.identity())

    def visit(index: Any, count: int) -> None:
        for item in row.operands.load(index, count):
            state.value = reducer.combine(state.value, reducer.start(prepare(item), index))

    _walk(row, width, visit)
    (total,) = k.group_reduce(state.value, reducer.combine, k.group_size())
    with k.when(k.local_id() == 0):
        partials[k.group_id()] = total


def reduce_partials(rows: Any, partials: Any, *, reducer: Reducer, finish: Any) -> None:
    (start, end, output), state = rows[k.group_id()], k.var(reducer.identity())
    with k.loop(start + k.local_id(), end, k.group_size()) as index:
        state.value = reducer.combine(state.value, (partials[index],))
    (total,) = k.group_reduce(state.value, reducer.combine, k.group_size())
    with k.when(k.local_id() == 0):
        output[0] = finish(total)


def reduce_many(
    plan: Plan, reducer: Reducer, outputs: Sequence[View], inputs: Sequence[View], prepare: Any, finish: Any
) -> None:
    """Reduces the whole of each input to its output, as `reduce` does. The reducer's state is one value."""
    size = plan.target.group_size()
    kinds: dict[Any, list[tuple[View, View]]] = defaultdict(list)
    for output, view in zip(outputs, inputs):
        if view.is_dense and 0 < view.numel <= size * _PASSES * size * k.PASS_STEPS // 16:
            kinds[output.element, view.element].append((output, view))
        else:
            reduce(plan, reducer, [output], [view], range(view.ndim), prepare, finish)
    for pairs in kinds.values():
        width, results = _width([pairs[0][1]]), (output for output, _ in pairs)
        for rows, groups in _tables(plan, [([view], view) for _, view in pairs], width):
            partials = plan.empty([groups], k.holder(reducer.type))
            options = {"reducer": reducer, "prepare": prepare, "width": width}
            plan.launch(reduce_pieces, groups, size, k.Rows(rows), len(rows), partials, cost=width * 16 + 64, **options)
            starts = [*(row.first for row in rows), groups]
            spans = k.Rows(list(zip(starts, starts[1:], results)))
            cost = groups / size + 32
            plan.launch(reduce_partials, len(rows), size, spans, partials, cost=cost, reducer=reducer, finish=finish)
