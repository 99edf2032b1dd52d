"""Padding of the last axes. `before` says how much is added in front of each; a negative number crops."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import copy, fill, generate
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Sum
from torch_keel.lang import Condition, Number, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def pad_with(plan: Plan, out: View, x: View, before: Sequence[int], value: complex | k.Late) -> View:
    middle = out
    for axis, count in enumerate(before, x.ndim - len(before)):
        start, skipped = max(count, 0), max(-count, 0)
        length = max(min(x.shape[axis] - skipped, out.shape[axis] - start), 0)
        x, middle = x.narrow(axis, skipped, length), middle.narrow(axis, start, length)
    if middle.shape != out.shape:
        fill(plan, out, value)
    copy(plan, middle, x)
    return out


def _from_edges(at: Values, x: Strided, before: Values, lasts: Values, mirror: bool) -> Value:
    inside = [i - count for i, count in zip(at[2:], before)]
    if mirror:
        return x.get([*at[:2], *(last - abs(last - abs(i)) for i, last in zip(inside, lasts))])
    return x.get([*at[:2], *(k.least(k.greatest(i, 0), last) for i, last in zip(inside, lasts))])


def pad_from_edges(plan: Plan, out: View, x: View, before: Sequence[int], mirror: bool) -> None:
    """Reflects or repeats the edges of [batch, channel, *spatial]."""
    generate(plan, _from_edges, [out], Strided.of(x), before, [size - 1 for size in x.shape[2:]], mirror)


def _mirror_images(at: Values, grad: Strided, before: Values, lasts: Values, sizes: Values) -> Number:
    images = []
    for i, count, last, size in zip(at[2:], before, lasts, sizes):
        places = ((count + i, True), (count - i, i > 0), (count + 2 * last - i, i < last))
        images.append([(place, (place >= 0) & (place < size) & distinct) for place, distinct in places])
    total: Number = 0
    for image in itertools.product(*images):
        inside: Condition = True
        for _, valid in image:
            inside &= valid
        total += grad.get([*at[:2], *(place for place, _ in image)], inside)
    return total


def reflection_gradient(plan: Plan, out: View, grad: View, before: Sequence[int]) -> None:
    lasts = [size - 1 for size in out.shape[2:]]
    generate(plan, _mirror_images, [out], Strided.of(grad), before, lasts, grad.shape[2:], cost=4 * 3 ** len(before))


def replication_gradient(plan: Plan, out: View, grad: View, before: Sequence[int]) -> None:
    """An axis at a time: the middle is copied, and each edge takes the sum of all that lies beyond it."""
    total = Sum(out.element.type)
    for axis, count in enumerate(before, 2):
        size, padded = out.shape[axis], grad.shape[axis]
        shape = (*out.shape[: axis + 1], *grad.shape[axis + 1 :])
        target = out if axis == out.ndim - 1 else plan.empty(shape, k.holder(total.type))
        pad_with(plan, target, grad, [-count] + [0] * (out.ndim - 1 - axis), 0)
        ends = {0: (0, count + 1), size - 1: (count + size - 1 if size > 1 else 0, padded)}
        for edge, (start, stop) in ends.items():
            start, stop = max(start, 0), min(stop, padded)
            if stop > start:
                reduce(plan, total, [target.narrow(axis, edge, 1)], [grad.narrow(axis, start, stop - start)], [axis])
        grad = target
