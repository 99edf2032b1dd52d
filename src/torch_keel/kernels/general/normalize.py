"""Ops that reduce along some axes, perhaps more than once, and then map every element: softmax and the norms.

Each is written once, as stages. Rows that fit in a workgroup's registers take one launch and one read; longer ones
take a reduction for each stage, and an elementwise launch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Divisors, Run, Strided, ceil_div, divisors, power_of_two, unravel
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.general.functions import Function
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Reducer
from torch_keel.lang import State, Value
from torch_keel.plans.plan import Plan, task
from torch_keel.plans.view import View, merged

_MOST_HELD = 32  # elements of each input, in one invocation
_USUAL_RUNS = 8  # each takes registers for its place too
_FILLING_ROWS = 4  # for each core


class Stage(NamedTuple):
    """One reduction of each row. Its results become statistics, which later stages and the final map are given.

    `prepare(*inputs, *statistics)` gives the items, and `finish(*state, *args)` a tuple. The tuple's first `carries`
    values join the statistics, and the rest go to `outputs`, one value a row. The first `recalls` statistics are passed
    to `finish` after its `args`.
    """

    reducer: Reducer
    prepare: Function
    finish: Callable[..., State]
    carries: int
    args: Sequence[object] = ()
    outputs: Sequence[Any] = ()  # views; in the kernel, each is a Strided
    recalls: int = 0


def rows_in_registers(
    outputs: Sequence[Run],
    inputs: Sequence[Any],
    stages: Sequence[Stage],
    rows: Value,
    length: Value,
    kept: Divisors,
    reduced: Divisors,
    *,
    final: Function,
    team: tuple[int, int, int],
    common: Sequence[bool],
) -> None:
    lanes, runs, width = team
    row = k.group_id() * (k.group_size() // lanes) + k.local_id() // lanes
    lane = k.local_id() % lanes
    # Past an end, read the last row or run again, so that no load is behind a branch.
    at = unravel(k.least(row, rows - 1), kept)
    starts = [(lane + i * lanes) * width for i in range(runs)]
    places = [[*at, *unravel(k.least(start, length - width), reduced)] for start in starts]

    def load(x: object, run: int) -> Sequence[object]:
        return x.load(places[run], width) if isinstance(x, Run) else [x] * width

    own = [[None if is_common else load(x, run) for x, is_common in zip(inputs, common)] for run in range(runs)]

    def held(run: int) -> list[tuple[object, ...]]:
        """What is `common` to all rows, such as a weight, is in a cache. Loading it again frees registers meanwhile."""
        return list(zip(*(loaded or load(x, run) for x, loaded in zip(inputs, own[run]))))

    statistics: list[Value] = []
    for stage in stages:
        reducer = stage.reducer
        found = [[reducer.start(stage.prepare(*x, *statistics), 0) for x in held(run)] for run in range(runs)]
        states = [k.where(at < length, reducer.combine_all(run), reducer.identity()) for at, run in zip(starts, found)]
        mine = reducer.combine_all(states)
        args = [x.get(at) if isinstance(x, Strided) else x for x in stage.args] + statistics[: stage.recalls]
        results = stage.finish(*k.group_reduce(mine, reducer.combine, lanes), *args)
        statistics += results[: stage.carries]
        with k.when((row < rows) & (lane == 0)):
            for output, value in zip(stage.outputs, results[stage.carries :]):
                output.put(at, value)

    for run, (start, place) in enumerate(zip(starts, places)):
        values = [final(*x, *statistics) for x in held(run)]
        with k.when((row < rows) & (start < length)):
            for i, output in enumerate(outputs):
                output.store(place, [each[i] if isinstance(each, tuple) else each for each in values])


def normalize(
    plan: Plan,
    stages: Sequence[Stage],
    final: Function,
    outputs: Sequence[View],
    inputs: Sequence[Any],
    axes: Sequence[int],
) -> None:
    """outputs = final(*inputs, *statistics). The first input gives the shape; other views are broadcast to it."""
    shape = inputs[0].shape
    whole = [1 if axis in axes else size for axis, size in enumerate(shape)]
    if inputs[0].numel and in_one_launch(plan, stages, final, outputs, inputs, axes, whole):
        return
    known = list(inputs)
    for stage in stages:
        carried = [plan.empty(whole, k.holder(stage.reducer.type)) for _ in range(stage.carries)]
        args = [*stage.args, *known[len(inputs) :][: stage.recalls]]
        reduce(plan, stage.reducer, [*carried, *stage.outputs], known, axes, stage.prepare, stage.finish, args, 8)
        known += carried
    if outputs:
        elementwise(plan, final, outputs, known, cost=8)


def _team(x: View, length: int, size: int, most: int, usual: int) -> tuple[int, int, int] | None:
    """The lanes for a row, the runs that each holds, and a run's width. A team also serves any shorter row.

    Joining the lanes' results takes longer than loading a few elements, so each takes up to the `usual` number.
    """
    with k.preference():
        is_strided, is_long = x.strides[-1] != 1, length >= 64
        if length > size * most or (is_strided and length > 16):
            return None
    width = 4 if is_long and x.has_width(4) else 1
    with k.preference():
        usual = min(usual, _USUAL_RUNS * width)
        lanes = 1 if length <= 4 else 8 if length <= 16 else 32 if length <= 32 * usual else size
        lanes = 128 if lanes > 128 and length <= 128 * usual else lanes
        if is_strided and length > 4:
            lanes = 4  # neighbouring rows are what is near in memory
        needed = ceil_div(length, lanes * width)
        runs = k.preferred(power_of_two(needed))
        runs = 3 * runs // 4 if needed > 2 and 4 * needed <= 3 * runs else runs
    k.note(length <= lanes * runs * width)
    return lanes, runs, width


@task
def in_one_launch(
    plan: Plan,
    stages: Sequence[Stage],
    final: Function,
    outputs: Sequence[View],
    inputs: Sequence[Any],
    axes: Sequence[int],
    whole: list[int],
) -> bool:
    shape, order, size = inputs[0].shape, inputs[0].order, plan.target.group_size()
    across, along = [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]
    views = [x.expand(shape) for x in (*inputs, *outputs) if isinstance(x, View)]
    per_row = [x.view(*whole) for stage in stages for x in (*stage.args, *stage.outputs) if isinstance(x, View)]
    outer, outer_strides = merged(
        [shape[a] for a in across], *([v.strides[a] for a in across] for v in views + per_row)
    )
    inner, inner_strides = merged([shape[a] for a in along], *([v.strides[a] for a in along] for v in views))
    views = [view.restride(outer + inner, a + b) for view, a, b in zip(views, outer_strides, inner_strides)]
    rows, length = math.prod(outer), math.prod(inner)
    most = _MOST_HELD // 4 if plan.target.emulated or stages[0].reducer.type.bits > 32 else _MOST_HELD
    strides = iter(zip(outer_strides, inner_strides))
    varies = [tuple(map(any, next(strides))) if isinstance(x, View) else (False, False) for x in inputs]
    common = tuple(rows > 1 and along and not across for across, along in varies)
    with k.preference():
        are_many = rows >= _FILLING_ROWS * plan.target.parallel
    usual = most // max(1, sum(map(all, varies))) if are_many else most // 4
    if (team := _team(views[0], length, size, most, usual)) is None:
        return False
    lanes, runs, width = team

    walked = iter([Run.of(view, width) for view in views])
    by_row = iter([Strided(k.passed(view), strides) for view, strides in zip(per_row, outer_strides[len(views) :])])
    read = [next(walked) if isinstance(x, View) else x for x in inputs]
    traced = [
        stage._replace(
            carries=k.Const(stage.carries),
            recalls=k.Const(stage.recalls),
            args=[next(by_row) if isinstance(x, View) else x for x in stage.args],
            outputs=[next(by_row) for _ in stage.outputs],
        )
        for stage in stages
    ]
    arguments = (list(walked), read, traced, rows, length, divisors(outer), divisors(inner))
    options: dict[str, Any] = {
        "final": final,
        "team": (lanes, runs, width),
        "common": common,
        "cost": 8 * (runs * width + 4) * len(stages),
    }
    plan.launch(rows_in_registers, ceil_div(rows, size // lanes), size, *arguments, **options)
    return True
