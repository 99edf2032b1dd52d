"""Sparse tensors: where their entries lie, and their products with dense matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Run, Strided
from torch_keel.kernels.general.elementwise import for_each, generate
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import ArgExtreme, Sum
from torch_keel.kernels.reducing.search import bisect_cost
from torch_keel.kernels.reducing.segments import Segments, Walk, checked_offsets, reduce_segments, visit_segments
from torch_keel.lang import Size, Sizes, State, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

# A workgroup is held up by its longest row, so blocks are short. Each item is two loads, of which the second waits for
# the first, so several are in flight at once.
_WALK = Walk(block=32, together=4)


def _is_inside(index: Value, size: Size) -> Value:
    return k.cast(k.cast(index, k.i64), k.u64) < k.cast(size, k.u64)


def _checked(index: Value, axis: int, size: Size) -> Value:
    with k.when(~_is_inside(index, size)):
        k.fault(IndexError, "index {} is out of bounds for sparse dimension {} with size {}", index, axis, size)
    return k.where(_is_inside(index, size), k.cast(index, k.i64), 0)


def _place(at: Values, indices: Strided, sizes: Sizes, first: int) -> Value:
    place = k.const(0, k.i64)
    for axis, size in enumerate(sizes):
        place = place * k.cast(size, k.i64) + _checked(indices.get([axis, at[0]]), first + axis, size)
    return place


def places(plan: Plan, indices: View, shape: Sequence[int], first: int = 0) -> View:
    """Each column of indices as one number, in row-major order. They are those of the axes from `first` on."""
    out = plan.empty(indices.shape[1:], k.int64)
    generate(plan, _place, [out], Strided.of(indices), tuple(shape), first, cost=8 + 8 * len(shape))
    return out


def _check_end(at: Values, offsets: Strided, count: Value) -> None:
    with k.when(offsets.get(at) != count):
        k.fault(RuntimeError, "the compressed indices end at {}, but there are {} entries", offsets.get(at), count)


def _lines(plan: Plan, offsets: View, count: int) -> Segments:
    """`offsets` is [matrix, line + 1], where a line is a row of CSR or a column of CSC."""
    lines = offsets.shape[1] - 1
    for_each(plan, _check_end, offsets.shape[:1], Strided.of(offsets.select(1, lines)), count)
    return checked_offsets(plan, offsets, lines, count, True)


def _line(at: Values, lines: Segments) -> Value:
    return lines.find(*at)[0]


def line_numbers(plan: Plan, offsets: View, count: int) -> View:
    """The line of each of a matrix's `count` entries."""
    out = plan.empty((offsets.shape[0], count), k.int64)
    generate(plan, _line, [out], _lines(plan, offsets, count), cost=bisect_cost(offsets.shape[1]))
    return out


class _Terms(NamedTuple):
    """Each entry of a sparse matrix, times a run of the dense matrix's row that its column names."""

    columns: Strided
    values: Strided
    dense: Run
    rows: Size  # of the dense matrix
    width: int

    def read(self, entry: Value, run: Value) -> tuple[Value, ...]:
        # A bad column is reported by a pass of its own. A branch here would keep the loads from overlapping.
        column = self.columns.get([entry])
        row = k.cast(k.where(_is_inside(column, self.rows), column, 0), k.index_type())
        return tuple(self.values.get([entry]) * x for x in self.dense.load([row, run * self.width], self.width))


def _check_column(at: Values, columns: Strided, size: Value) -> None:
    _checked(columns.get(at), 1, size)


def _rows_and_terms(plan: Plan, matrix: Sequence[View], dense: View, width: int) -> tuple[Segments, _Terms]:
    offsets, columns, values = matrix
    for_each(plan, _check_column, columns.shape, Strided.of(columns), dense.shape[0])
    terms = _Terms(Strided.of(columns), Strided.of(values), Run.of(dense, width), dense.shape[0], k.Const(width))
    return _lines(plan, offsets.unsqueeze(0), columns.numel), terms


def _run_of_terms(at: Values, terms: _Terms, out: Run) -> Term:
    return terms.read(*at[1:]), True


def _store_run(at: Values, sums: State, terms: _Terms, out: Run) -> None:
    out.store([at[1], at[2] * terms.width], sums)


def product(plan: Plan, matrix: Sequence[View], dense: View) -> View:
    """`matrix` is CSR's offsets, columns and values. The work is shared evenly, however long some rows are."""
    out = plan.empty((matrix[0].numel - 1, dense.shape[1]), dense.element)
    width = dense.width(-1, 8)
    rows, terms = _rows_and_terms(plan, matrix, dense, width)
    shape, reducer = (1, out.shape[0], out.shape[1] // width), Sum(dense.element.type, width)
    visit_segments(plan, reducer, shape, rows, _run_of_terms, _store_run, terms, Run.of(out, width), walk=_WALK)
    return out


def _term(at: Values, terms: _Terms, count: Value) -> Term:
    return terms.read(*at[1:])[0], True


def _winner(at: Values, state: State, terms: _Terms, count: Value) -> tuple[Value, Value]:
    value, entry = state
    return k.where(entry < count, value, 0.0), k.where(entry < count, entry, k.cast(count, entry.type))


def extreme_product(plan: Plan, matrix: Sequence[View], dense: View, largest: bool) -> tuple[View, View]:
    """The largest or smallest term in place of the sum, and its entry. An empty row gives 0 and one past the last."""
    shape = matrix[0].numel - 1, dense.shape[1]
    out, winners = plan.empty(shape, dense.element), plan.empty(shape, matrix[1].element)
    rows, terms = _rows_and_terms(plan, matrix, dense, 1)
    outputs, reducer = [out.unsqueeze(0), winners.unsqueeze(0)], ArgExtreme(dense.element.type, largest)
    reduce_segments(plan, reducer, outputs, rows, _term, _winner, terms, matrix[1].numel)
    return out, winners


def _sampled_term(at: Values, run: Value, sides: Sequence[tuple[Strided, Run]], width: int) -> Term:
    left, right = (x.load([k.cast(rows.get(at), k.index_type()), run * width], width) for rows, x in sides)
    return sum(a * b for a, b in zip(left, right)), True


def sampled_product(plan: Plan, left_rows: View, left: View, right_rows: View, right: View) -> View:
    """The dot products of pairs of rows, whose numbers `places` has checked."""
    out, width = plan.empty(left_rows.shape, left.element), min(left.width(-1, 8), right.width(-1, 8))
    sides = [(Strided.of(rows), Run.of(x, width)) for rows, x in ((left_rows, left), (right_rows, right))]
    runs, reducer = left.shape[1] // width, Sum(left.element.type)
    fold(plan, reducer, [out], runs, _sampled_term, sides, k.Const(width), adjacent=True, cost=16 + 4 * width)
    return out
