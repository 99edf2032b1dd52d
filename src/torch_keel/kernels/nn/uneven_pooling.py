"""Max pooling of [batch, channel, *spatial] over windows that are not evenly spaced."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Divisors, Strided, ceil_div, divisors, dot, unravel
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.nn.pooling import Bins, Winner
from torch_keel.lang import Condition, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, dense_strides

_Bounds = Callable[..., tuple[Value, Value]]


def _adaptive(at: Values, axis: int, size: Value, count: Value, bins: Sequence[Bins]) -> tuple[Value, Value]:
    return bins[axis].overlap(at[2 + axis])


def _fractional(
    at: Values, axis: int, size: Value, count: Value, details: tuple[Strided, Sequence[Values]]
) -> tuple[Value, Value]:
    samples, (length, alpha) = details[0], details[1][axis]
    # Two-dimensional samples come as (width, height); three-dimensional ones in the order of the axes.
    sample = samples.get([*at[:2], 1 - axis if len(at) == 4 else axis])
    with k.exact():
        shifted = k.cast((k.cast(at[2 + axis], alpha.type) + sample) * alpha, size.type)
        start = shifted - k.cast(sample * alpha, size.type)
    return k.where(at[2 + axis] == count - 1, size - length, k.least(k.greatest(start, 0), size - length)), length


def _item(
    at: Values, step: Value, x: Strided, shape: Sequence[Values], longest: Divisors, bounds: _Bounds, details: object
) -> Term:
    places = []
    valid: Condition = True
    for axis, (within, (size, count, _)) in enumerate(zip(unravel(step, longest), shape)):
        start, length = bounds(at, axis, size, count, details)
        places.append(start + within)
        valid &= within < length
    return (x.get([*at[:2], *places], valid), dot(places, [stride for _, _, stride in shape])), valid


def _pool(
    plan: Plan, outputs: Sequence[View], x: View, longest: Sequence[int], bounds: _Bounds, details: object
) -> None:
    """`bounds(at, axis, size, count, details)` gives the start and the length of an output's window."""
    shape = list(zip(x.shape[2:], outputs[0].shape[2:], dense_strides(x.shape[2:])))
    arguments = (Strided.of(x), shape, divisors(longest), bounds, details)
    adjacent = x.strides[-1] == 1 and longest[-1] >= 8
    fold(plan, Winner(x.element.type), outputs, math.prod(longest), _item, *arguments, adjacent=adjacent, cost=40)


def adaptive_max(plan: Plan, outputs: Sequence[View], x: View) -> None:
    """The outputs are the values, and their flat positions in each image."""
    if outputs[0].numel:
        pairs = list(zip(outputs[0].shape[2:], x.shape[2:]))
        longest = [ceil_div(size, count) + bool(size % count) for count, size in pairs]
        _pool(plan, outputs, x, longest, _adaptive, [Bins.of(*pair) for pair in pairs])


def fractional_max(plan: Plan, outputs: Sequence[View], x: View, window: Sequence[int], samples: View) -> None:
    sizes = zip(x.shape[2:], outputs[0].shape[2:], window)
    axes = [(length, k.Scalar((size - length) / max(count - 1, 1), x.element.type)) for size, count, length in sizes]
    _pool(plan, outputs, x, window, _fractional, (Strided.of(samples), axes))
