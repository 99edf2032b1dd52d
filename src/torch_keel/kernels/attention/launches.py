"""Plans attention: a tile for each kernel, and how its work is split."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.attention import composed, flex, passes, tiles
from torch_keel.kernels.attention.engine import Job, Tile
from torch_keel.kernels.attention.operands import Operand
from torch_keel.kernels.attention.problem import Attention
from torch_keel.kernels.attention.tensor_cores import TensorCores
from torch_keel.kernels.gemm.tiles import TENSOR_CORE_GAIN, uses_tensor_cores
from torch_keel.kernels.general.coordinates import Strided, ceil_div, pieces
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Reducer, Sum
from torch_keel.kernels.nn.softmax import first
from torch_keel.lang import Size, State, Value, Values
from torch_keel.lang.kernel import Kernel
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_WORTH_SPLITTING = 1024  # streamed rows; fewer take less time than a second launch
_LEAST_SPLIT = 256
_MOST_PARTIALS = 2**24  # floats at once, unless the result itself is larger
_LARGE = 1e10  # multiplications; from here the GPU takes far longer than the host
_MOST_TRIED = 3
# Without tensor cores, large problems with more features than these are quicker as separate products. Those have
# larger tiles, and going backward there are five of them, where the fused kernels make seven.
_FORWARD_FEATURES, _BACKWARD_FEATURES = 128, 64
_FILLS_A_PRODUCT = 128  # rows


@dataclass(frozen=True)
class _Softmaxes(Reducer):
    """Joins the splits' peaks, their totals of weights, and their weighted sums."""

    @property
    def state(self) -> tuple[k.Type, ...]:
        return (self.type,) * 3

    def identity(self) -> State:
        return tuple(k.const(x, self.type) for x in (-math.inf, 0.0, 0.0))

    def start(self, item: Values, position: Size) -> State:
        return tuple(item)

    def combine(self, a: State, b: State) -> State:
        peak = k.greatest(a[0], b[0])
        p, q = (passes.exp(each[0] - passes.finite(peak)) for each in (a, b))
        with k.exact():  # both orders must round alike
            return peak, a[1] * p + b[1] * q, a[2] * p + b[2] * q


def _as_state(weighted: Value, peak: Value, total: Value) -> State:
    return peak, total, weighted


def _average(peak: Value, total: Value, weighted: Value) -> Value:
    return weighted * passes.reciprocal(total)


def _log_sum(peak: Value, total: Value, weighted: Value) -> Value:
    return passes.log_sum(peak, total)


def _peak(peak: Value, total: Value, weighted: Value) -> Value:
    return peak


def _scoring(a: Attention) -> passes.Scoring:
    _, heads, group, length, keys = a.scores
    query, key, value = map(Operand.of, (a.query, a.key, a.value))
    mask = Operand.of(a.mask, fixed=False) if a.mask else None
    divisor = k.passed(k.Divisor(group)) if group > 1 else k.Const(1)
    sizes = (k.passed(k.Divisor(heads)), divisor, group * length, keys)
    modifiers = a.flex and flex.Modifiers.of(a.flex)
    return passes.Scoring(query, key, value, mask, a.dropping(), float(a.scale), a.causal, *sizes, modifiers)


class _Pass(NamedTuple):
    """One kernel's work on a problem."""

    a: Attention
    job: Job
    owns_keys: bool

    @classmethod
    def of(cls, a: Attention, owned: Sequence[View], summed: Sequence[View], owns_keys: bool = False) -> _Pass:
        held, sums = (tuple(view.shape[4] for view in views) for views in (owned, summed))
        return cls(a, Job(a.query.element, (a.key.shape[4], a.value.shape[4]), held, sums), owns_keys)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Key heads in all, owned rows and streamed rows."""
        images, heads, group, length, keys = self.a.scores
        return (images * heads, keys, group * length) if self.owns_keys else (images * heads, group * length, keys)

    def tiles(self, plan: Plan) -> list[Tile]:
        heads, rows, streamed = self.sizes
        with k.preference():  # too little work to split: then each row gets a workgroup, so that more run at once
            is_small = streamed <= _WORTH_SPLITTING and heads * rows <= plan.target.parallel
        return tiles.fitting(plan.target, self.job, rows, self.owns_keys, apart=is_small and not plan.target.emulated)

    @property
    def is_large(self) -> bool:
        return math.prod(self.sizes) * (sum(self.job.owned) + sum(self.job.summed)) > _LARGE

    def is_better_composed(self, plan: Plan, most_features: int) -> bool:
        if self.a.flex:
            return not self.tiles(plan)
        wide = max(self.job.features) > most_features and not uses_tensor_cores(plan.target, self.job.element)
        return not self.tiles(plan) or (wide and self.is_large and min(self.sizes[1:]) >= _FILLS_A_PRODUCT)

    def streamed(self, start: int, end: int) -> int:
        """The most rows that are streamed past any of some positions."""
        a, (*_, group, length, keys) = self.a, self.a.scores
        if self.owns_keys:
            return group * max(0, length - start * a.causal)
        return min(keys, end) if a.causal else keys

    def seen(self, start: int, end: int) -> float:
        """About how many of those rows each of the positions meets."""
        return (self.streamed(start, start) + self.streamed(end, end)) / 2

    def splits(self, target: k.Target, tile: Tile) -> int:
        """Into how many parts the streamed rows are cut: enough to keep each loop short, and to fill the device."""
        (heads, rows, _), trips = self.sizes, tile.engine.needs(tile, self.job, target)[2]
        longest = k.PASS_STEPS // 8 if target.emulated else k.PASS_STEPS
        most = tile.columns * max(1, min(longest // tile.columns, 3 * k.PASS_STEPS // (trips + 1)))
        streamed = self.streamed(0, self.a.scores[3])
        filling = min(4 * target.parallel // (heads * ceil_div(rows, tile.rows)), streamed // _LEAST_SPLIT)
        return max(ceil_div(streamed, most), filling if streamed > _WORTH_SPLITTING else 1)

    def run(
        self,
        plan: Plan,
        kernel: Kernel,
        results: Sequence[View],
        arguments: Callable[..., Sequence[object]],
        merge: Callable[[Plan, Sequence[View], Sequence[View]], None],
        notes: int = 0,
    ) -> None:
        """Launches `kernel(scoring, share, *arguments(*operands))`, where the operands are the results.

        If the work is split they are partial results instead, and then that many `notes` with a number for each row.
        `merge(plan, results, partials)` joins them. That is done a piece at a time, to keep memory linear.
        """
        a, job = self.a, self.job
        *outer, group, length, _ = results[0].shape
        scoring, depth = _scoring(a), sum(job.owned) + sum(job.summed)

        def launch(
            plan: Plan, tile: Tile, start: int, end: int, splits: int, written: Sequence[View], visits: Strided | None
        ) -> None:
            count = ceil_div((end - start) * group, tile.rows)
            parts = k.passed(k.Divisor(splits)) if splits > 1 else k.Const(1)
            rows = start * group if splits > 1 else k.Const(0), end * group
            share = passes.Share(*rows, k.passed(k.Divisor(count)), parts, visits)
            streamed = ceil_div(self.streamed(start, end), splits) + tile.columns
            cost, groups = tile.rows * streamed * depth / tile.size, math.prod(outer) * splits * count
            # Keys past the last query have nothing to do.
            varies = bool(visits) or (a.causal and self.owns_keys and end > 2 * a.scores[3])
            # The time of a launch with visits cannot be learnt, so the cost alone sets its slices.
            if visits and issubclass(tile.engine, TensorCores):
                cost /= TENSOR_CORE_GAIN
            given = (scoring, share, *arguments(*map(Operand.of, written)))
            flops = 0 if visits else 2 * math.prod(outer) * (end - start) * group * self.seen(start, end) * depth
            plan.launch(kernel, groups, tile.size, *given, cost=cost, varies=varies, flops=flops, tile=tile, job=job)

        def build(plan: Plan, tile: Tile) -> None:
            splits = self.splits(plan.target, tile)
            visits = a.flex and flex.visits(plan, a.flex, a.scores, tile.rows, tile.columns, self.owns_keys)
            if splits == 1:
                launch(plan, tile, 0, length, 1, results, visits)
                return
            whole = results[0].numel
            step = min(length, tile.rows * ceil_div(length * max(whole, _MOST_PARTIALS), whole * splits * tile.rows))
            sizes = (*job.summed, *[1] * notes)
            scratch = [plan.empty((splits, *outer, group, step, size), k.float32) for size in sizes]
            for start, count in pieces(length, step):
                partials = [view.narrow(4, 0, count) for view in scratch]
                launch(plan, tile, start, start + count, splits, partials, visits)
                merge(plan, [view.narrow(3, start, count) for view in results], partials)

        tried = self.tiles(plan)[: _MOST_TRIED if self.is_large else 1]
        kind = (kernel.__name__, job, a.causal, a.mask and a.mask.element, bool(a.dropout), *["flex"] * bool(a.flex))
        plan.choose(kind, self.sizes, tried, build)


def _merge_softmaxes(plan: Plan, results: Sequence[View], partials: Sequence[View]) -> None:
    for result, finish in zip(results, (_average, _log_sum, _peak)):
        inputs = [partials[0].narrow(5, 0, result.shape[4]), *partials[1:]]
        reduce(plan, _Softmaxes(k.f32), [result], inputs, [0], _as_state, finish, cost=16)


def _merge_sums(plan: Plan, results: Sequence[View], partials: Sequence[View]) -> None:
    for result, parts in zip(results, partials):
        reduce(plan, Sum(k.f32), [result], [parts], [0])


def forward(
    plan: Plan, out: View, log_sums: View | None, seed: View | None, a: Attention, peaks: View | None = None
) -> None:
    """Saves the log-sums, dropout's seed and the largest scores, if there are views for them."""
    work, seed = _Pass.of(a, [a.query], [out]), seed if a.dropout else None
    if not work.is_better_composed(plan, _FORWARD_FEATURES):
        results = [view for view in (out, log_sums, peaks) if view]
        work.run(plan, passes.attend, results, lambda out, *saved: (out, saved, seed), _merge_softmaxes, notes=2)
        return
    if seed:
        elementwise(plan, first, [seed], [a.seed])
    composed.forward(plan, out, log_sums, a)


def backward(
    plan: Plan,
    grads: list[View],
    grad_out: View,
    out: View,
    log_sums: View,
    a: Attention,
    grad_log_sums: View | None = None,
) -> None:
    """`grads` are the query's, the key's and the value's."""
    grad_query, grad_key, grad_value = grads
    for_queries = _Pass.of(a, [a.query, grad_out], [grad_query])
    for_keys: list[tuple[_Pass, list[View], tuple[int | None, ...]]]
    for_keys = [(_Pass.of(a, [a.key, a.value], grads[1:], True), grads[1:], (0, 1))]
    if not for_keys[0][0].tiles(plan):
        for_keys = [
            (_Pass.of(a, [a.key, a.value], [grad_key], True), [grad_key], (0, None)),
            (_Pass.of(a, [a.key], [grad_value], True), [grad_value], (None, 0)),
        ]
    if for_queries.is_better_composed(plan, _BACKWARD_FEATURES) or not all(work.tiles(plan) for work, *_ in for_keys):
        composed.backward(plan, grads, grad_out, out, log_sums, a)
        return
    means = plan.empty(log_sums.shape, k.float32)
    given = [Operand.of(view) for view in (grad_out, log_sums, means, out, grad_log_sums) if view]
    for_queries.run(plan, passes.query_gradient, [grad_query], lambda grad: (grad, given), _merge_sums)

    def arguments(places: Sequence[int | None], *written: Operand) -> Sequence[object]:
        return (*(None if place is None else written[place] for place in places), given[:3])

    for work, results, places in for_keys:
        work.run(plan, passes.key_gradients, results, partial(arguments, places), _merge_sums)
