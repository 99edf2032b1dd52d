"""Plans a product: its tiles, and a second pass if its depth is split."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch_keel import lang as k
from torch_keel.kernels.gemm import packed, tiles
from torch_keel.kernels.gemm.operands import Matrix, Operand, Result
from torch_keel.kernels.gemm.packed import Packed, Right
from torch_keel.kernels.gemm.registers import gemm
from torch_keel.kernels.gemm.schedule import Extent, Tile
from torch_keel.kernels.gemm.tensor_cores import gemm_on_tensor_cores
from torch_keel.kernels.general.coordinates import Divisors, ceil_div, divisors, unravel
from torch_keel.kernels.general.functions import Function
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Sum
from torch_keel.lang import Buffer, Value
from torch_keel.plans.plan import Choice, Plan, task
from torch_keel.plans.view import View

_MOST_SUMMED = 32  # partial sums that one invocation adds up


def sum_splits(partials: Buffer, result: Result, count: Value, splits: Value, sizes: Divisors, *, width: int) -> None:
    first = k.global_id() * width
    with k.when(first < count):
        batch, row, column = unravel(first, sizes)
        rows, columns = (k.size_of(size) for size in sizes)
        sums = k.var([0] * width, partials.type)
        with k.loop(splits) as split:
            found = partials.load(((batch * splits + split) * rows + row) * columns + column, width)
            sums.value = [a + b for a, b in zip(sums.value, found)]
        result.put(batch, row, column, sums.value, rows, columns)


@task
def product(
    plan: Plan,
    outputs: Sequence[View],
    axes: tuple[int, int],
    left: Operand,
    right: Right,
    depth: int,
    finish: Function | None = None,
    extras: Sequence[object] = (),
) -> None:
    """`axes` says how many of the outputs' axes are the batch, and how many the rows; the rest are the columns.

    Views among the extras are broadcast to the outputs.
    """
    shape = outputs[0].shape
    if 0 in shape:
        return
    views = [*outputs, *(x.expand(shape) for x in extras if isinstance(x, View))]
    batch_axes, row_axes = axes
    # Stores run along columns, so where memory does not, compute the transpose.
    if not isinstance(right, Packed) and not Matrix.of(outputs[0], *axes).along_depth:
        order = [*range(batch_axes), *range(sum(axes), len(shape)), *range(batch_axes, sum(axes))]
        views, left, right, row_axes = [view.permute(order) for view in views], right, left, len(shape) - sum(axes)
    shape = views[0].shape
    batch, rows = math.prod(shape[:batch_axes]), math.prod(shape[batch_axes : batch_axes + row_axes])
    sizes = (batch, rows, math.prod(shape) // (batch * rows), depth)
    matrices = iter([Matrix.of(view, batch_axes, row_axes, along_depth=True) for view in views])
    written = [next(matrices) for _ in outputs]
    result = Result(written, [next(matrices) if isinstance(x, View) else x for x in extras], finish)

    def build(plan: Plan, choice: Choice) -> None:
        _launch(plan, left, right, result, sizes, *choice)

    if isinstance(left, Matrix) and isinstance(right, Packed) and packed.suits_few(right, sizes):
        packed.launch_for_few(plan, left, right, result, sizes)
    else:
        kinds = [(type(getattr(x, "format", x)).__name__, x.along_depth, int(x.width)) for x in (left, right)]
        plan.choose((left.buffer.element, kinds), sizes, tiles.ranking(plan.target, left, right), build)
    for output in outputs:
        plan.overwrote(output)


def _launch(
    plan: Plan, left: Operand, right: Right, result: Result, sizes: Sequence[int], tile: Tile, parts: int
) -> None:
    batch, rows, columns, depth = sizes
    with k.preference():
        is_split = depth > tiles.chunk_of(tile, depth, parts)
    parts = k.through(max, 2, parts) if is_split else 1  # so that the plan also serves sizes that would take one part
    chunk, size = tiles.chunk_of(tile, depth, parts), tile.size(plan.target)
    k.note(is_split or depth <= tiles.deepest(plan.target))
    splits = k.through(max, 1, ceil_div(depth, chunk)) if is_split else 1
    count = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    type_ = left.buffer.element.type
    partials = plan.empty((batch, splits, rows, columns), k.holder(type_)) if is_split else None
    plan.launch(
        gemm_on_tensor_cores if tile.matrix else gemm,
        batch * splits * count,
        size,
        left,
        right,
        Result([Matrix.of(partials, 2, 1, along_depth=True)], (), None) if partials else result,
        Extent(rows, columns, depth, chunk, k.passed(k.Divisor(splits)), k.passed(k.Divisor(count))),
        cost=tile.rows * tile.columns * (chunk + 16) / size,
        flops=2 * batch * rows * columns * depth,
        tile=tile,
        ragged=plan.target.emulated or not depth or not k.divides(tile.depth, depth),
    )
    if not partials:
        return
    with k.preference():
        are_many = splits > _MOST_SUMMED
    k.note(are_many or splits <= k.PASS_STEPS)
    if are_many:
        many, partials, splits = partials, plan.empty((batch, 1, rows, columns), partials.element), 1
        reduce(plan, Sum(type_), [partials], [many], [1])
    width, size, count = k.widest(4, columns, least=4), plan.target.group_size(), batch * rows * columns
    arguments = (partials, result, count, splits, divisors((batch, rows, columns)))
    plan.launch(sum_splits, ceil_div(count, size * width), size, *arguments, cost=splits * width, width=width)
