"""Copies any number of views into neighbouring slices of one, in few launches."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Divisors, ceil_div, divisors, dot, unravel
from torch_keel.kernels.general.elementwise import copy, is_worth_vectors
from torch_keel.kernels.general.runs import movable
from torch_keel.lang import Buffer, QuickDivisor, Size, Sizes, TracedRows, Value
from torch_keel.plans.plan import MOST_ROWS, Plan
from torch_keel.plans.view import View, merged

_MOST_UNSHARED = 32  # pieces. More share the walks of equal layouts, which ties the plan to their sizes
_FEW = 4  # launches of their own cost the host less than a table does
_LARGE = 2**22  # bytes that keep a GPU busy for as long as a launch takes to record
_SMALL = 256  # elements; all pieces up to this size share launches


class _Walk(NamedTuple):
    """How a piece is copied, as that many `runs` of neighbours."""

    runs: Size
    sizes: Divisors
    source: Sizes  # strides
    target: Sizes


def _move(target: Buffer, source: Buffer, start: Value, walk: _Walk, run: Value, width: int) -> None:
    at = unravel(run, walk.sizes)
    target.store(start + dot(at, walk.target), source.load(dot(at, walk.source), width))


def join_pieces(target: Buffer, pieces: TracedRows, rows: Value, each: QuickDivisor, *, width: int) -> None:
    """Every piece gets `each` invocations, enough for the largest."""
    row, run = divmod(k.global_id(), each)
    with k.when(row < rows):
        source, start, walk = pieces[row]
        with k.when(run < walk.runs):
            _move(target, source, start, walk, run, width)


def join_pair(target: Buffer, pieces: Sequence[tuple[Buffer, Value, _Walk]], *, widths: Sequence[int]) -> None:
    """The second piece's invocations follow the first's."""
    run = k.global_id()
    for (source, start, walk), width in zip(pieces, widths):
        with k.when((run >= 0) & (run < walk.runs)):
            _move(target, source, start, walk, run, width)
        run = run - walk.runs


def _walk(source: View, target: View) -> tuple[_Walk, int]:
    order = target.order
    shape, strides = merged(
        [source.shape[a] for a in order], *([v.strides[a] for a in order] for v in (source, target))
    )
    width = 1
    if is_worth_vectors(source.shape):
        width = min(view.restride(shape, each).width(-1, 8) for view, each in zip((source, target), strides))
    shape = (*shape[:-1], shape[-1] // width)
    return _Walk(math.prod(shape), divisors(shape), *((*each[:-1], each[-1] * width) for each in strides)), width


def _is_small_pair(plan: Plan, target: View, sources: Sequence[View]) -> bool:
    """A captured plan keeps its copies, since they can be fused with the ops that make the pieces."""
    if len(sources) != 2 or plan.is_final or not all(each.numel and each.element is target.element for each in sources):
        return False
    with k.preference():
        return target.numel * target.element.size < _LARGE


def _launch_pair(plan: Plan, target: View, sources: Sequence[View], axis: int) -> None:
    starts, size = (0, sources[0].shape[axis]), plan.target.group_size()
    walks, widths = zip(*(_walk(each, target.narrow(axis, at, each.shape[axis])) for each, at in zip(sources, starts)))
    pieces = [(movable(each), at * target.strides[axis], walk) for each, at, walk in zip(sources, starts, walks)]
    groups = ceil_div(sum(walk.runs for walk in walks), size)
    plan.launch(join_pair, groups, size, movable(target), pieces, cost=16 + max(widths), widths=widths)


def join(plan: Plan, target: View, sources: Sequence[View], axis: int) -> None:
    """Converts, where a source has another element."""
    if _is_small_pair(plan, target, sources):
        return _launch_pair(plan, target, sources, axis)
    walks: dict[object, tuple[_Walk, int]] = {}
    batches: dict[tuple[k.Element, int, int, int], list[tuple[View, int, _Walk]]] = defaultdict(list)
    done = 0
    for source in sources:
        start, done = done, done + source.shape[axis]
        count = source.numel
        if not count:
            continue
        if len(sources) <= _FEW or count * source.element.size >= _LARGE:
            copy(plan, target.narrow(axis, start, source.shape[axis]), source)
            continue
        offset = start * target.strides[axis]
        if len(sources) <= _MOST_UNSHARED:
            walk, width = _walk(source, target.narrow(axis, start, source.shape[axis]))
        else:
            layout = source.shape, source.strides, source.element, source.misalignment + source.offset, offset % 8
            if layout not in walks:
                walks[layout] = _walk(source, target.narrow(axis, start, source.shape[axis]))
            walk, width = walks[layout]
        # Pieces within a factor of four share a launch, so that at least a quarter of its invocations work.
        scale = k.preferred(ceil_div((k.through(max, k.as_int(walk.runs), _SMALL) - 1).bit_length(), 2))
        batches[source.element, len(walk.sizes), width, scale].append((source, offset, walk))

    size = plan.target.group_size()
    for (element, _, width, _), pieces in batches.items():
        written = target
        if element is target.element:
            written, pieces = movable(target), [(movable(source), offset, walk) for source, offset, walk in pieces]
        for first in range(0, len(pieces), MOST_ROWS):
            rows = pieces[first : first + MOST_ROWS]
            each = k.through(max, 0, *(k.as_int(walk.runs) for _, _, walk in rows))
            arguments = written, k.Rows(rows), len(rows), k.Divisor(each)
            plan.launch(join_pieces, ceil_div(len(rows) * each, size), size, *arguments, cost=16 + width, width=width)
