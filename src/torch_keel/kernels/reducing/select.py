"""Finds the keys of given ranks without sorting: each pass counts the next byte of those still in question.

Keys are as `sort_keys` takes them, and results as it gives them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import fill
from torch_keel.kernels.general.lookup import Lookup, Rule, gather
from torch_keel.kernels.general.reducers import Sum
from torch_keel.kernels.general.scan import scan_with
from torch_keel.kernels.reducing.radix import sort_keys, tile_size
from torch_keel.kernels.reducing.tally import counter_for, tally
from torch_keel.lang import Size, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


class _Sought(NamedTuple):
    """For each row: the bytes of the key that are known so far, and its rank among the keys that have them."""

    keys: Strided
    ranks: Strided


def _next_byte(row: Value, position: Value, keys: Strided, sought: _Sought, shift: Value) -> tuple[Value, Value]:
    key, shift = keys.get([row, position]), k.cast(shift, k.i32)
    return k.cast(key >> shift, k.u32) & 255, ((key ^ sought.keys.get([row])) >> shift) < 256


def _count(at: Values, byte: Value, counts: Strided, *_: object) -> Value:
    return counts.get([*at, byte])


def _narrow(at: Values, byte: Value, state: Values, counts: Strided, old: _Sought, new: _Sought, shift: Value) -> None:
    rank, before = old.ranks.get(at), state[0] - counts.get([*at, byte])
    with k.when((before <= rank) & (rank < state[0])):
        new.keys.put(at, old.keys.get(at) | (k.cast(byte, old.keys.buffer.type) << k.cast(shift, k.i32)))
        new.ranks.put(at, rank - before)


def _seek(plan: Plan, keys: View, bits: int, ranks: View) -> _Sought:
    rows, length = keys.shape
    sought = _Sought(Strided.of(fill(plan, plan.empty((rows,), keys.element), 0)), Strided.of(ranks))
    for shift in reversed(range(0, bits, 8)):
        counts = tally(plan, rows, length, 256, _next_byte, Strided.of(keys), sought, shift)
        old, sought = sought, _Sought(*(Strided.of(plan.empty((rows,), each)) for each in (keys.element, k.int64)))
        scan_with(plan, Sum(counts.element.type), counts.shape, _count, _narrow, Strided.of(counts), old, sought, shift)
    return sought


def _compare(at: Values, position: Value, keys: Strided, sought: _Sought, *_: object) -> tuple[Value, Value]:
    key, last = keys.get([*at, position]), sought.keys.get(at)
    return key < last, key == last


def _collect(
    at: Values,
    position: Value,
    state: Values,
    keys: Strided,
    sought: _Sought,
    out: Sequence[Strided],
    count: Value | None,
) -> None:
    """Takes the smaller keys and the first equal ones; or, with no count, the sought one alone."""
    (less, equal), (lesser, equals), rank = _compare(at, position, keys, sought), state, sought.ranks.get(at)
    slot: Size
    if count is None:
        wanted, slot = equal & (equals == rank + 1), 0
    else:
        wanted, slot = less | (equal & (equals <= rank + 1)), k.where(less, lesser - 1, count - rank + equals - 2)
    with k.when(wanted):
        place = [*at, k.cast(slot, k.index_type())]
        out[0].put(place, keys.get([*at, position]))
        out[1].put(place, position)


def _take(plan: Plan, keys: View, bits: int, ranks: View, count: int | None) -> list[View]:
    counter = counter_for(keys.shape[1])
    out = [plan.empty((keys.shape[0], count or 1), element) for element in (keys.element, counter)]
    arguments = Strided.of(keys), _seek(plan, keys, bits, ranks), [Strided.of(view) for view in out], count
    scan_with(plan, Sum(counter.type, 2), keys.shape, _compare, _collect, *arguments)
    return out


def _is_worth_selecting(plan: Plan, keys: View) -> bool:
    """Selecting takes a dozen launches, and 256 counters for each row."""
    return keys.shape[1] > tile_size(plan) or (keys.shape[1] >= 1024 and keys.numel >= 2**22)


def _at(plan: Plan, rows: View, positions: View) -> View:
    return gather(plan, Lookup.along(rows, 1, positions, Rule()))


def smallest(plan: Plan, keys: View, bits: int, count: int) -> tuple[View, View]:
    """At least the first `count` of each row, in order."""
    if 2 * count > keys.shape[1] or not _is_worth_selecting(plan, keys):
        return sort_keys(plan, keys, bits)
    ranks = fill(plan, plan.empty((), k.int64), count - 1).expand(keys.shape[:1])
    taken, positions = _take(plan, keys, bits, ranks, count)
    taken, order = sort_keys(plan, taken, bits)
    return taken, _at(plan, positions, order)


def ranked(plan: Plan, keys: View, bits: int, ranks: View) -> list[View]:
    """The key of a given rank in each row, and its position. Ranks count from zero."""
    if _is_worth_selecting(plan, keys):
        return _take(plan, keys, bits, ranks, None)
    return [_at(plan, view, ranks.unsqueeze(1)) for view in sort_keys(plan, keys, bits)]
