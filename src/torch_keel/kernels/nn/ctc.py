"""Connectionist temporal classification. A sample's states are its labels, with a blank around each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided, ceil_div
from torch_keel.kernels.general.elementwise import fill, generate
from torch_keel.lang import Buffer, Condition, Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


class Batch(NamedTuple):
    """The inputs that every step of the loss reads."""

    log_probs: View  # [sample, time, class]
    labels: View  # [sample, state]
    lengths: View  # [sample, 2]: how many times, and how many states
    longest: int  # no sample has more times

    def traced(self) -> _TracedBatch:
        return _TracedBatch(*map(Strided.of, (self.log_probs, self.labels, self.lengths)))


class _TracedBatch(NamedTuple):
    """A Batch as a kernel's argument."""

    log_probs: Strided
    labels: Strided
    lengths: Strided

    def extent(self, sample: Value) -> list[Value]:
        return [k.cast(self.lengths.get([sample, i]), k.index_type()) for i in range(2)]


def _label(at: Values, targets: Buffer, lengths: Strided, blank: Value, classes: Value) -> Value:
    real = ((at[1] & 1) == 1) & (at[1] < lengths.get([at[0], 1]))
    label = k.cast(targets.get(lengths.get([at[0], 2]) + (at[1] >> 1), real), k.i64)
    known = (label >= 0) & (label < classes)
    with k.when(real & ~known):
        k.fault(RuntimeError, "label {} is out of range for {} classes", label, classes)
    return k.where(real & known, label, blank)


def labels_of(plan: Plan, targets: View, lengths: View, states: int, blank: int, classes: int) -> View:
    """`targets` is contiguous, and a third column of `lengths` says where in it each sample's begin."""
    labels = plan.empty((lengths.shape[0], states), k.int64)
    generate(plan, _label, [labels], targets, Strided.of(lengths), blank, classes)
    return labels


def _log_sum(*terms: Value) -> Value:
    most = terms[0]
    for term in terms[1:]:
        most = k.greatest(most, term)
    most = k.where(most == -math.inf, 0.0, most)
    return maths.log(sum((maths.exp(term - most) for term in terms), k.const(0, most.type))) + most


def _advance(paths: Strided, batch: _TracedBatch, first: Value, last: Value, *, backward: bool) -> None:
    """A workgroup takes one sample through some times. Going backward, times and states count from their ends."""
    sample = k.group_id()
    times, states = batch.extent(sample)

    def label(state: Value) -> Value:
        return batch.labels.get([sample, states - 1 - state if backward else state])

    with k.loop(first, k.least(last, times)) as t:
        with k.loop(k.cast(k.local_id(), states.type), states, k.group_size()) as s:
            mine = label(s)
            allowed: Sequence[Condition] = (True, s > 0, label(k.where(s > 1, s - 2, s)) != mine)
            before = [paths.get([sample, t - 1, s - i], (t > 0) & may, -math.inf) for i, may in enumerate(allowed)]
            reached = k.where((t == 0) & (s < 2), 0.0, _log_sum(*before))
            paths.put([sample, t, s], reached + batch.log_probs.get([sample, times - 1 - t if backward else t, mine]))
        k.buffer_barrier()


def log_paths(plan: Plan, views: Batch, backward: bool) -> View:
    """[sample, time, state]: the log of the probability of all paths that end there."""
    (samples, times, _), states = views.log_probs.shape, views.labels.shape[1]
    paths = fill(plan, plan.empty((samples, times, states), k.holder(views.log_probs.element.type)), -math.inf)
    size = plan.target.group_size(64 if states <= 64 else 256)
    rounds = ceil_div(states, size)
    chunk = max(k.PASS_STEPS // (8 * rounds), 1)
    for first in range(0, min(times, views.longest), chunk):
        arguments = (Strided.of(paths), views.traced(), first, first + chunk)
        cost = min(chunk, times - first) * rounds * 100
        plan.launch(_advance, samples, size, *arguments, cost=cost, varies=True, backward=backward)
    return paths


def _loss(at: Values, paths: Strided, batch: _TracedBatch) -> Value:
    times, states = batch.extent(at[0])
    ends = [paths.get([at[0], times - 1, states - i], (times > 0) & (states >= i), -math.inf) for i in (1, 2)]
    return k.where((times == 0) & (states == 1), 0.0, -_log_sum(*ends))


def losses(plan: Plan, out: View, paths: View, views: Batch) -> None:
    generate(plan, _loss, [out], Strided.of(paths), views.traced(), cost=100)


def _share(at: Values, forward: Strided, backward: Strided, loss: Strided, batch: _TracedBatch) -> Value:
    sample, t, s = at
    times, states = batch.extent(sample)
    inside = (t < times) & (s < states)
    both = forward.get(at) + backward.get([sample, times - 1 - t, states - 1 - s], inside)
    own = batch.log_probs.get([sample, t, batch.labels.get([sample, s])])
    return k.where(inside, maths.exp(both + loss.get([sample]) - own), 0.0)


def shares(plan: Plan, forward: View, loss: View, views: Batch) -> View:
    """[sample, time, state]: the part of all paths' probability that passes through there."""
    out, backward = plan.empty(forward.shape, forward.element), log_paths(plan, views, backward=True)
    generate(plan, _share, [out], *map(Strided.of, (forward, backward, loss)), views.traced(), cost=40)
    return out
