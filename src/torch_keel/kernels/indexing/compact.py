"""Numbers the true elements of a mask. It is packed into bits first, so that the scan is 32 times shorter."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Divisors, ceil_div, divisors, dot, unravel
from torch_keel.kernels.general.elementwise import copy, generate
from torch_keel.kernels.general.functions import Action
from torch_keel.kernels.general.reducers import Sum
from torch_keel.kernels.general.scan import scan
from torch_keel.kernels.reducing.tally import counter_for
from torch_keel.lang import Buffer, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, merged

_EACH = 4  # elements for each invocation


def _word(at: Values, mask: Buffer, length: Value) -> Value:
    first, word = at[0] * 32, k.var(0, k.u32)
    with k.when(first + 32 <= length):
        word.value = sum(k.cast(flag, k.u32) << i for i, flag in enumerate(mask.load(first, 32)))
    with k.otherwise(), k.loop(length - first) as i:
        word.value |= k.cast(mask[first + i], k.u32) << k.cast(i, k.i32)
    return word.value


def pack(plan: Plan, mask: View) -> tuple[View, View]:
    """A bit for each element, in row-major order; and for each word, how many are set up to its end."""
    if not (mask.element is k.bool8 and mask.is_contiguous and mask.restride((16,), (1,)).has_width(16)):
        mask = copy(plan, plan.empty(mask.shape, k.bool8), mask)
    words = plan.empty((ceil_div(mask.numel, 32),), k.uint32)
    ends = plan.empty(words.shape, counter_for(mask.numel))
    generate(plan, _word, [words], mask, mask.numel, cost=64)
    scan(plan, Sum(ends.element.type), [ends], words, 0, k.count_bits)
    return words, ends


def visiting(
    words: Buffer,
    ends: Buffer,
    length: Value,
    sizes: Divisors,
    strides: Values,
    args: Sequence[object],
    *,
    visit: Action,
) -> None:
    first = k.group_id() * (k.group_size() * _EACH) + k.local_id()
    positions = [first + i * k.group_size() for i in range(_EACH)]
    places = [k.least(position, length - 1) >> 5 for position in positions]
    for position, (word, end) in zip(positions, [(words[place], ends[place]) for place in places]):
        rest = word >> k.cast(position & 31, k.i32)
        with k.when((position < length) & ((rest & 1) != 0)):
            visit(k.cast(end - k.count_bits(rest), k.index_type()), dot(unravel(position, sizes), strides), *args)


def for_each_set(
    plan: Plan, packed: Sequence[View], shape: Sequence[int], strides: Sequence[int], visit: Action, *args: object
) -> None:
    """Calls visit(how many came before, coordinates times strides, *args) for each true element of a packed mask."""
    shape, (strides,) = merged(shape, strides)
    length, size = math.prod(shape), plan.target.group_size()
    arguments = *packed, length, divisors(shape), strides, args
    plan.launch(visiting, ceil_div(length, size * _EACH), size, *arguments, cost=16 * _EACH, visit=visit)
