"""Completes a launch's arguments. On the host, only this file knows that a kernel takes a buffer as an address.

The launcher, a shortcut and a replay all call `fill`: with numbers, or with placeholders for them.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch_keel.drivers.interface import Recorder
from torch_keel.drivers.limits import Limits
from torch_keel.lang.symbols import Sized, resolved, through
from torch_keel.plans.programs import Program
from torch_keel.plans.steps import Arguments
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.stream.batch import Ring

_IN_MEMORY = struct.Struct("qQ")  # what is pushed for arguments in memory: the first workgroup, and their address
_SIZES = {code: struct.calcsize(code) for code in "iIqQfd"}
_MOST_AT_ONCE = 2**30  # workgroups in a dispatch, so that a kernel numbers them in 32 bits

Values = list[Any]
BySlot = Mapping[int, int] | Sequence[int]
Keep = Callable[[Any], Any]  # gives what to store for a value: `Sized`, if that depends on the sizes


class Form:
    """A launch's arguments, or one of its tables, with each stretch of fields that a run does not change as one.

    It keeps tuples, since the garbage collector stops looking at one that holds only numbers and strings.
    """

    __slots__ = ("addresses", "codes", "late", "pack", "size", "sized", "tables", "values")

    def __init__(
        self,
        codes: Iterable[str],
        values: Iterable[Any],
        addresses: Iterable[tuple[int, int, int | Sized | None]],  # place, slot, offset; None if it is not used
        late: Iterable[int],  # places
        tables: Iterable[tuple[int, Form]],
    ) -> None:
        self.codes, self.values, self.addresses = tuple(codes), tuple(values), tuple(addresses)
        self.late, self.tables = tuple(late), tuple(tables)
        self.sized = tuple([place for place, value in enumerate(self.values) if type(value) is Sized])
        self.pack, self.size = _layout("".join(self.codes))

    @staticmethod
    def of(arguments: Arguments, keep: Keep, ends_in_report: bool = False) -> Form:
        regions, tables = {each[0]: each[1:] for each in arguments.regions}, dict(arguments.tables)
        late = {place for place, _, _ in arguments.late}
        changing = {*regions, *tables, *late, *[len(arguments.codes) - 1] * ends_in_report}
        codes, values, places = _in_stretches(arguments, changing, keep)
        return Form(
            codes,
            values,
            [(at, regions[place][0], keep(regions[place][1])) for place, at in places.items() if place in regions],
            [at for place, at in places.items() if place in late],
            [(at, Form.of(tables[place], keep)) for place, at in places.items() if place in tables],
        )

    def paged(self) -> Form:
        """The paged lowering takes the address of a page table after each buffer's."""
        codes, values, places = list(self.codes), list(self.values), [place for place, _, _ in self.addresses]
        for place in reversed(places):
            codes.insert(place + 1, "Q")
            values.insert(place + 1, 0)

        def moved(place: int) -> int:
            return place + bisect.bisect_left(places, place)

        addresses = [(moved(place), slot, offset) for place, slot, offset in self.addresses]
        tables = [(moved(place), table.paged()) for place, table in self.tables]
        return Form(codes, values, addresses, map(moved, self.late), tables)

    def starts(self) -> list[int]:
        """The byte at which each value starts."""
        return list(itertools.accumulate(map(struct.calcsize, self.codes), initial=0))


@functools.lru_cache(maxsize=1024)
def _layout(codes: str) -> tuple[Callable[..., bytes], int]:
    """What packs such fields, and their size."""
    layout = struct.Struct(f"={codes}")
    return layout.pack, layout.size


def _in_stretches(arguments: Arguments, changing: set[int], keep: Keep) -> tuple[list[str], Values, dict[int, int]]:
    """The codes and the values with each stretch packed, and the new place of each field that changes."""
    codes: list[str] = []
    values: Values = []
    places, end, stretch, first = {}, 0, "", 0

    def pack_up_to(place: int) -> None:
        if stretch:
            pack, size = _layout(stretch)
            codes.append(f"{size}s")
            values.append(keep(through(pack, *arguments.values[first:place])))

    for place, code in enumerate(arguments.codes):
        size = _SIZES[code]
        stretch += "x" * (-end % size)
        end += -end % size + size
        if place not in changing:
            stretch += code
            continue
        pack_up_to(place)
        stretch, first, places[place] = "", place + 1, len(codes)
        codes.append(code)
        values.append(0)
    pack_up_to(len(arguments.codes))
    return codes, values, places


def fill(
    form: Form,
    bases: BySlot,
    late: Iterator[Any],
    sizes: Sequence[Any],
    write: Callable[[Form, Values], int],
    pages: BySlot | None = None,
) -> Values:
    """`bases` has the address of each slot's first element, and `write` stores a table and gives its address."""
    values = list(form.values)
    for place, slot, offset in form.addresses:
        if offset is not None:
            values[place] = bases[slot] + resolved(offset, sizes) if offset else bases[slot]
            if pages is not None:
                values[place + 1] = pages[slot]
    for place in form.sized:
        values[place] = resolved(values[place], sizes)
    for place in form.late:
        values[place] = next(late)
    for place, table in form.tables:
        values[place] = write(table, fill(table, bases, late, sizes, write, pages))
    return values


def _padded(size: int) -> int:
    return size + -size % 8


def bytes_in_memory(form: Form, program: Program) -> int:
    tables = sum(_padded(table.size) for _, table in form.tables)
    return tables + _padded(form.size) * program.in_memory


class Writer:
    """Puts one launch's tables one after another in space that was taken from a ring."""

    def __init__(self, ring: Ring, start: int) -> None:
        self._ring, self._at = ring, start

    def put(self, data: bytes) -> int:
        start, self._at = self._at, self._at + _padded(len(data))
        self._ring.bytes[start : start + len(data)] = data
        return self._ring.address + start

    def write(self, form: Form, values: Values) -> int:
        return self.put(form.pack(*values))


def page_table_bytes(storages: Mapping[int, Storage]) -> int:
    return 8 + sum(8 * len(each.blocks) for each in set(storages.values()) if len(each.blocks) > 1)


def page_tables(storages: Mapping[int, Storage], page_bits: int, writer: Writer) -> dict[int, int]:
    """For each slot, the address of its table. `lang.addressing` describes the entries."""
    tables: dict[Storage, int] = {}
    for storage in set(storages.values()):
        if len(storage.blocks) > 1:
            entries = [(each.address - (i << page_bits)) % 2**64 for i, each in enumerate(storage.blocks)]
            tables[storage] = writer.put(struct.pack(f"{len(entries)}Q", *entries))
    in_one_piece = writer.put(bytes(8)) | 1
    return {slot: tables.get(storage, in_one_piece) for slot, storage in storages.items()}


def base_of(storage: Storage) -> int:
    """The address of its first byte; or zero if it is paged, since its table turns offsets into addresses."""
    return storage.blocks[0].address if len(storage.blocks) == 1 else 0


def rectangles(first: int, groups: int, most: int) -> Iterator[tuple[int, int, int]]:
    """Any number of workgroups, as full rectangles and one last row, so that no kernel tests its number."""
    end = first + groups
    while first < end:
        columns = min(end - first, most)
        rows = min((end - first) // columns, most, _MOST_AT_ONCE // columns)
        yield first, columns, rows
        first += columns * rows


def pushed_for(first: int, address: int) -> bytes:
    return _IN_MEMORY.pack(first, address)


def dispatch(
    commands: Recorder, limits: Limits, indirect: bool, data: bytes, address: int | None, first: int, groups: int
) -> None:
    """Launches some workgroups. `data` is the packed arguments, which are at `address` if in memory."""
    if address is not None:
        # The indirect lowering reads its sizes from a pushed copy, where a driver can keep them in registers.
        data = pushed_for(0, address) + data[8 : (limits.target.push_bytes - 8) * indirect]
    for start, columns, rows in rectangles(first, groups, limits.max_groups):
        commands.push(len(data), start.to_bytes(8, "little") + data[8:] if start else data)
        commands.dispatch(columns, rows, 1)
