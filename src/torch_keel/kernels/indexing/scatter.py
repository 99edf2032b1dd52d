"""Writes to the places that a lookup names.

Values that meet in one place are combined by the device's own atomics where it has them. Otherwise, and where results
must repeat, they are sorted by place and combined by a scan. Nothing spins, so collisions cannot make a kernel loop.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Divisors, Run, Strided, divisors, dot, unravel
from torch_keel.kernels.general.elementwise import as_bits, copy, for_each, generate
from torch_keel.kernels.general.lookup import Lookup, Places
from torch_keel.kernels.general.reducers import Extreme, LastRun, Product, Reducer, Sum
from torch_keel.kernels.general.runs import for_each_run, movable, run_width
from torch_keel.kernels.general.scan import scan_with
from torch_keel.kernels.reducing.radix import sort_keys
from torch_keel.lang import Buffer, Size, Sizes, State, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_ATOMICS = {"sum": "add", "amax": "max", "amin": "min"}
_COLLISION_COST = 256  # of an atomic, when every invocation has the same place
# Up to this many indices, the CPU writes on one thread, so the last of equal indices wins, and programs rely on it.
_LAST_WINS = 3000


def reducer_for(op: str, type_: k.Type) -> Reducer:
    return Sum(type_) if op == "sum" else Product(type_) if op == "prod" else Extreme(type_, op == "amax")


class _Sorted(NamedTuple):
    """The values, in the order of their places. `at` has the coordinates that no index depends on."""

    keys: Buffer
    order: Buffer
    length: Size
    nowhere: Size  # the key of an index that is skipped
    unit: Size  # elements for each step of a key
    table: Strided
    source: Strided | Value
    sizes: Divisors
    strides: Sizes  # of the source, for the sorted coordinates
    scale: Value | None

    def value(self, at: Values, position: Value) -> Value:
        if not isinstance(self.source, Strided):
            return self.source
        origin = unravel(k.cast(self.order[position], k.index_type()), self.sizes)
        return _scaled(self.source.buffer[self.source.offset(at) + dot(origin, self.strides)], self.scale)

    def place(self, at: Values, position: Value) -> tuple[Value, Value]:
        """The offset in the table, and whether this is the last value for it."""
        key = self.keys[position]
        last = (position == self.length - 1) | (self.keys[k.least(position + 1, self.length - 1)] != key)
        step = k.cast(key, k.index_type())
        valid = step != self.nowhere
        return k.where(valid, step, 0) * self.unit + self.table.offset(at), last & valid


def _scaled(value: Value, scale: Value | None) -> Value:
    if scale is None:
        return value
    return value & scale if value.type is k.boolean else value * scale


def _key(at: Values, places: Places, nowhere: Value) -> Value:
    ((offset, valid),) = places.find(at)
    return k.where(valid, offset, nowhere)


def _sorted_axes(lookup: Lookup) -> list[int]:
    """Those along which two values could have the same place."""
    return [
        axis
        for axis, stride in enumerate(lookup.strides)
        if not stride or any(key.indices.strides[axis] for key in lookup.keys)
    ]


def _sort(
    plan: Plan, lookup: Lookup, source: View | k.Scalar, scale: Value | None = None
) -> tuple[_Sorted, tuple[int, ...]]:
    """Also gives the shape of the axes that are not sorted."""
    axes, views = _sorted_axes(lookup), [source] if isinstance(source, View) else []
    rows, along = lookup.walk(axes, *views)
    columns, across = lookup.walk([axis for axis in range(len(lookup.shape)) if axis not in axes], *views)
    # Counting in the largest unit makes the keys short, and the passes few.
    steps = [*zip(rows.shape, rows.strides), *((key.size, key.stride) for key in rows.keys)]
    unit = k.through(math.gcd, *(stride for size, stride in steps if size > 1)) or 1
    nowhere = 1 + sum((size - 1) * stride for size, stride in steps if size > 1) // unit
    keys = tuple(key._replace(stride=key.stride // unit) for key in rows.keys)
    rows = replace(rows, strides=tuple(stride // unit for stride in rows.strides), keys=keys)
    found = plan.empty(rows.shape, k.uint32 if nowhere < 2**32 else k.uint64)
    generate(plan, _key, [found], rows.places(), nowhere, cost=16 * len(keys))
    in_order, origins = sort_keys(plan, found.view(1, found.numel), nowhere.bit_length())
    table = Strided(k.passed(lookup.table), columns.strides)
    sizes, strides = (divisors(rows.shape), along[0].strides) if views else ((), ())
    given = Strided(k.passed(source), across[0].strides) if isinstance(source, View) else k.passed(source)
    buffers = k.passed(in_order), k.passed(origins)
    return _Sorted(*buffers, found.numel, nowhere, unit, table, given, sizes, strides, scale), columns.shape


def _store_last(at: Values, values: _Sorted) -> None:
    position, *at = at
    offset, last = values.place(at, position)
    with k.when(last):
        values.table.buffer[offset] = values.value(at, position)


def _store(at: Values, width: int, places: Places, source: Value | Run) -> None:
    values = source.load(at, width) if isinstance(source, Run) else [source] * width
    if places.in_runs:
        ((offset, valid),) = places.find(at)
        with k.when(valid):
            places.table.write(offset, values)
        return
    for (offset, valid), value in zip(places.find(at, width), values):
        with k.when(valid):
            places.table.buffer[offset] = value


def store(plan: Plan, lookup: Lookup, source: View | complex | k.Late, repeatable: bool) -> None:
    """`source` is a view that broadcasts to the lookup's shape, or a number."""
    if 0 in lookup.shape:
        return
    views = []
    if isinstance(source, View):
        lookup, source = replace(lookup, table=movable(lookup.table)), movable(source).expand(lookup.shape)
        views, axes = [source], _sorted_axes(lookup)
        can_differ = any(source.strides[axis] and lookup.shape[axis] > 1 for axis in axes)
        if can_differ and (repeatable or math.prod(lookup.shape[axis] for axis in axes) <= _LAST_WINS):
            values, columns = _sort(plan, lookup, source)
            for_each(plan, _store_last, (k.as_int(values.length), *columns), values, cost=16)
            return
    lookup, views = lookup.walk(range(len(lookup.shape)), *views)
    width = run_width(lookup.shape, lookup.table.element)
    given = Run.of(views[0], width) if views else k.Scalar(source, lookup.table.element.type)
    for_each_run(plan, _store, lookup.shape, width, lookup.places(width), given, cost=16 * len(lookup.keys))


def _read_sorted(at: Values, position: Value, values: _Sorted, reducer: Reducer) -> tuple[Value, Value]:
    return values.keys[position], values.value(at, position)


def _combine_last(at: Values, position: Value, state: State, values: _Sorted, reducer: Reducer) -> None:
    offset, last = values.place(at, position)
    with k.when(last):
        table = values.table.buffer
        table[offset] = reducer.combine((table[offset],), state[1:])[0]


def _float_extreme(bits: Sequence[Buffer], offset: Size, value: Value, largest: bool) -> None:
    """Floats are in the order of their bits: as signed integers from zero up, and reversed as unsigned ones below."""
    signed, unsigned = bits
    old = k.bitcast(signed[offset], value.type)
    with k.when(~k.isnan(old) & (k.isnan(value) | (value > old if largest else value < old))):
        # Of the NaNs, the one that no later value can displace.
        nan = (1 << (value.type.bits - 1)) - 1 if largest else -1
        new = k.where(k.isnan(value), nan, k.bitcast(value, signed.type))
        with k.when(new >= 0):
            signed.atomic("max" if largest else "min", offset, new)
        with k.otherwise():
            unsigned.atomic("min" if largest else "max", offset, k.cast(new, unsigned.type))


def _combine(
    at: Values, places: Places, source: Value | Run, scale: Value | None, op: str, bits: Sequence[Buffer] | None
) -> None:
    table = places.table.buffer
    ((offset, valid),) = places.find(at)
    value = _scaled(source.load(at, 1)[0], scale) if isinstance(source, Run) else source
    with k.when(valid):
        if bits:
            _float_extreme(bits, offset, value, op == "amax")
        else:
            table.atomic(_ATOMICS[op], offset, value)


def _has_atomics(target: k.Target, type_: k.Type, op: str) -> bool:
    if op not in _ATOMICS:
        return False
    by_bits = type_.is_float and op != "sum"  # see `_float_extreme`
    return target.has_atomic(_ATOMICS[op], k.holder(k.signed(type_) if by_bits else type_))


def accumulate(
    plan: Plan,
    lookup: Lookup,
    source: View | complex | k.Late,
    op: str,
    repeatable: bool,
    scale: complex | k.Late | None = None,
) -> None:
    """Combines each place with its values by "sum", "prod", "amax" or "amin".

    `source` is a number, or a view that broadcasts to the lookup's shape, whose elements a `scale` multiplies.
    """
    table, count = lookup.table, math.prod(lookup.shape)
    if not count:
        return
    type_ = table.element.type
    factor = None if scale is None else k.passed(k.Scalar(scale, type_))
    given = source.expand(lookup.shape) if isinstance(source, View) else k.Scalar(source, type_)
    narrow = table.element.size < 4  # these go through a wider copy of the table, if that is not too much work
    atomic = _has_atomics(plan.target, type_, op) and not (repeatable and type_.is_float)
    if not atomic or (narrow and table.span > 16 * count * table.element.size):
        values, columns = _sort(plan, lookup, given, factor)
        reducer = reducer_for(op, type_)
        runs, shape = LastRun(values.keys.element.type, reducer), (*columns, k.as_int(values.length))
        scan_with(plan, runs, shape, _read_sorted, _combine_last, values, reducer, adjacent=columns == (1,), cost=32)
        return
    wide = copy(plan, plan.empty(table.shape, k.holder(type_), table.strides), table) if narrow else table
    views = [given] if isinstance(given, View) else []
    lookup, views = replace(lookup, table=wide).walk(range(len(lookup.shape)), *views)
    bits = (wide.as_element(k.holder(k.signed(type_))), as_bits(wide)) if type_.is_float and op != "sum" else None
    arguments = lookup.places(), Run.of(views[0], 1) if views else given, factor, op, bits
    for_each(plan, _combine, lookup.shape, *arguments, cost=_COLLISION_COST, varies=True)
    if narrow:
        copy(plan, table, wide)
