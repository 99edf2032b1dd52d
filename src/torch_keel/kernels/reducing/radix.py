"""A stable sort of rows of unsigned keys: by counting for short rows, and else by radix, in tiles of shared memory."""

from __future__ import annotations

import itertools

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Whole, ceil_div
from torch_keel.kernels.general.elementwise import for_each
from torch_keel.kernels.general.reducers import Sum
from torch_keel.kernels.general.scan import group_scan, scan
from torch_keel.kernels.reducing.tally import counter_for, tally_chunks
from torch_keel.lang import Buffer, QuickDivisor, Size, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_SHORT = 64  # up to this length, comparing every pair is the least work
_ITEMS = 8  # for each invocation; then its count of each 4-bit digit fits in 4 bits
_SLOT_BITS = 12
_SLOT_MASK = (1 << _SLOT_BITS) - 1


def _spread(index: Whole) -> Whole:
    """Leaves a gap after every 32 words, so that runs of eight start in different banks."""
    return index + (index >> 5)


class _Tile:
    """Finds the order of a workgroup's items. Only a word moves for each: some bits of its key, and its first slot."""

    def __init__(self) -> None:
        size = k.group_size()
        self.slots = [i * size + k.local_id() for i in range(_ITEMS)]
        self.words, self.spare = (k.shared(k.u32, _spread(size * _ITEMS)) for _ in range(2))

    def sort(self, digits: Values, origins: Values, rounds: Size) -> list[Value]:
        """The words in this invocation's slots, once all are in the order of `rounds` hexadecimal digits."""
        for slot, digit, origin in zip(self.slots, digits, origins):
            self.words[_spread(slot)] = (digit << _SLOT_BITS) | k.cast(origin, k.u32)
        k.barrier()
        with k.loop(rounds) as round_:
            self._split(k.cast(round_, k.i32) * 4 + _SLOT_BITS)
        return [self.words[_spread(slot)] for slot in self.slots]

    def _split(self, shift: Value) -> None:
        me, size = k.local_id(), k.group_size()
        run = [_spread(me * _ITEMS) + i for i in range(_ITEMS)]
        words = [self.words[at] for at in run]
        digits = [k.cast((word >> shift) & 15, k.i32) for word in words]
        seen, ranks = k.const(0, k.u64), []
        for digit in digits:
            ranks.append(k.cast(seen >> (digit * 4), k.u32) & 15)
            seen = seen + (k.const(1, k.u64) << (digit * 4))
        # The counts lie by digit, then by invocation. Digits d and d + 8 share a word, and so one scan.
        low, high = k.cast(seen, k.u32), k.cast(seen >> 32, k.u32)
        for d, slot in enumerate(self.slots):
            self.spare[_spread(slot)] = ((low >> (4 * d)) & 15) | (((high >> (4 * d)) & 15) << 16)
        k.barrier()
        sums = [k.const(0, k.u32), *itertools.accumulate(self.spare[at] for at in run)]
        (before,), (total,) = group_scan(Sum(k.u32), (sums[-1],), size)
        for at, within in zip(run, sums):
            self.spare[at] = before + (total << 16) + within
        k.barrier()
        for word, digit, rank in zip(words, digits, ranks):
            start = (self.spare[_spread((digit & 7) * size + me)] >> ((digit & 8) * 2)) & 0xFFFF
            self.words[_spread(start + rank)] = word
        k.barrier()

    def fetch(self, values: Values, origins: Values) -> list[Value]:
        """Given the values of this invocation's slots, those of other slots."""
        if values[0].type.bits == 64:
            low, high = (self.fetch([k.cast(x >> shift, k.u32) for x in values], origins) for shift in (0, 32))
            return [k.cast(a, k.u64) | (k.cast(b, k.u64) << 32) for a, b in zip(low, high)]
        k.barrier()
        for slot, value in zip(self.slots, values):
            self.spare[slot] = k.cast(value, k.u32)
        k.barrier()
        return [self.spare[origin] for origin in origins]

    def load(self, buffer: Buffer, start: Value, count: Value) -> list[Value]:
        """Slots past the count get the largest key, and so stay last."""
        return [k.where(slot < count, buffer[start + k.least(slot, count - 1)], -1) for slot in self.slots]


def sort_tiles(
    keys: Buffer,
    order: Buffer,
    given: Buffer,
    total: Value,
    length: QuickDivisor,
    span: Value,
    rounds: Value,
    row_rounds: Value,
) -> None:
    """A tile holds whole rows, `span` items in all. It is sorted by key, 16 bits at a time, and then by row."""
    tile, start = _Tile(), k.group_id() * span
    count = k.least(span, total - start)
    mine = tile.load(given, start, count)
    origins = k.var([k.cast(slot, k.u32) for slot in tile.slots])
    parts = (rounds + 3) // 4
    with k.loop(parts + k.least(row_rounds, 1)) as part:
        shift, by_row = k.cast(k.least(part, parts - 1), k.i32) * 16, part == parts
        digits = tile.fetch([k.cast(key >> shift, k.u32) & 0xFFFF for key in mine], origins.value)
        rows = [k.cast(k.cast(origin, k.i32) // length, k.u32) for origin in origins.value]
        words = tile.sort(
            k.where(by_row, rows, digits), origins.value, k.where(by_row, row_rounds, k.least(4, rounds - 4 * part))
        )
        origins.value = [word & _SLOT_MASK for word in words]
    for slot, origin, key in zip(tile.slots, origins.value, tile.fetch(mine, origins.value)):
        with k.when(slot < count):
            keys[start + slot], order[start + slot] = key, k.cast(origin, k.i32) % length


def _byte(key: Value, shift: Value) -> Value:
    return k.cast(key >> k.cast(shift, k.i32), k.u32) & 255


def _byte_at(row: Value, position: Value, keys: Buffer, length: Value, shift: Value) -> tuple[Value, bool]:
    return _byte(keys[row * length + position], shift), True


def distribute(
    keys: Buffer,
    order: Buffer,
    given: Buffer,
    given_order: Buffer,
    ends: Buffer,
    length: Value,
    tiles: QuickDivisor,
    shift: Value,
) -> None:
    """One pass over long rows. `ends` says where each tile's items with each byte end, as [row, byte, tile]."""
    tile, bases = _Tile(), k.shared(ends.type, 256)
    row, number = divmod(k.group_id(), tiles)
    first = number * (k.group_size() * _ITEMS)
    start, count = row * length + first, k.least(k.group_size() * _ITEMS, length - first)
    mine = tile.load(given, start, count)
    carried = [
        given_order.get(start + slot, (slot < count) & (shift > 0), k.cast(first + slot, order.type))
        for slot in tile.slots
    ]
    words = tile.sort([_byte(key, shift) for key in mine], tile.slots, 2)
    digits, origins = [word >> _SLOT_BITS for word in words], [word & _SLOT_MASK for word in words]
    for slot, digit in zip(tile.slots, digits):
        following = tile.words[_spread(k.least(slot + 1, count - 1))] >> _SLOT_BITS
        with k.when((slot == count - 1) | ((slot < count) & (following != digit))):
            bases[digit] = ends[(row * 256 + k.cast(digit, k.i32)) * k.size_of(tiles) + number] - slot - 1
    for slot, digit, key, place in zip(tile.slots, digits, tile.fetch(mine, origins), tile.fetch(carried, origins)):
        with k.when(slot < count):
            at = row * length + k.cast(bases[digit] + slot, k.index_type())
            keys[at], order[at] = key, place


def _place_by_counting(at: Values, keys: Buffer, order: Buffer, given: Buffer, length: Value) -> None:
    start, position = at[0] * length, at[1]
    key, rank = given[start + position], k.var(start)
    with k.loop(length) as i:
        other = given[start + i]
        rank.value += k.cast((other < key) | ((other == key) & (i < position)), k.i32)
    keys[rank.value], order[rank.value] = key, position


def _group_size(target: k.Target) -> int:
    size = target.group_size(128 if target.emulated else (1 << _SLOT_BITS) // _ITEMS)
    while 10 * size * _ITEMS > target.shared_memory:  # two words for each item, and a quarter more for the rest
        size //= 2
    return size


def tile_size(plan: Plan) -> int:
    """Rows up to this length are sorted in one launch."""
    return _group_size(plan.target) * _ITEMS


def sort_keys(plan: Plan, given: View, bits: int) -> tuple[View, View]:
    """The keys in order, and where in its row each came from.

    `given` is contiguous [rows, length], of uint32 or uint64 below 2^bits. It is scratch, and may be overwritten.
    """
    rows, length = given.shape
    size, tile, bits = _group_size(plan.target), tile_size(plan), max(bits, 1)
    keys, order = plan.empty(given.shape, given.element), plan.empty(given.shape, counter_for(length))
    if length <= _SHORT or not rows:
        for_each(plan, _place_by_counting, given.shape, keys, order, given, length, cost=4 * length)
    elif length <= tile:
        together, rounds = tile // length, ceil_div(bits, 4)
        row_rounds = ceil_div(together.bit_length(), 4) if min(rows, together) > 1 else 0
        arguments = keys, order, given, given.numel, k.Divisor(length), together * length, rounds, row_rounds
        plan.launch(sort_tiles, ceil_div(rows, together), size, *arguments, cost=32 * _ITEMS * (rounds + row_rounds))
    else:
        keys, given, given_order = given, keys, plan.empty(given.shape, order.element)
        for shift in range(0, bits, 8):
            keys, given, order, given_order = given, keys, given_order, order
            ends = tally_chunks(plan, rows, length, tile, 256, _byte_at, given, length, shift)
            tiles, flat = ends.shape[2], ends.view(rows, ends.numel // rows)
            scan(plan, Sum(ends.element.type), [flat], flat, 1)
            views = keys, order, given, given_order, ends
            plan.launch(distribute, rows * tiles, size, *views, length, k.Divisor(tiles), shift, cost=96 * _ITEMS)
    return keys, order
