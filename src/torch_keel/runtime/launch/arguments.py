"""Completes a launch's arguments. On the host, only this file knows that a kernel takes a buffer as an address.

The launcher, a shortcut and a replay all call `fill`: with numbers, or with placeholders for them.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch_keel.drivers.interface import Recorder
from torch_keel.drivers.limits import Limits
from torch_keel.plans.programs import Program
from torch_keel.plans.steps import Arguments, Step
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.stream.batch import Ring

_IN_MEMORY = struct.Struct("qQ")  # what is pushed for arguments in memory: the first workgroup, and their address
_MOST_AT_ONCE = 2**30  # workgroups in a dispatch, so that a kernel numbers them in 32 bits

Values = list[Any]
BySlot = Mapping[int, int] | Sequence[int]


def fill(
    arguments: Arguments,
    bases: BySlot,
    late: Iterator[Any],
    write: Callable[[Arguments, Values], int],
    pages: BySlot | None = None,
) -> Values:
    """`bases` has the address of each slot's first element, and `write` puts a table in memory and gives its address.

    The paged lowering takes a page table after each address.
    """
    values = arguments.values.copy()
    for place, slot, offset in arguments.regions:
        values[place] = bases[slot] + offset
        if pages is not None:
            values[place + 1] = pages[slot]
    for place, _, _ in arguments.late:
        values[place] = next(late)
    for place, table in arguments.tables:
        values[place] = write(table, fill(table, bases, late, write, pages))
    return values


def _padded(size: int) -> int:
    return size + -size % 8


def bytes_in_memory(arguments: Arguments, program: Program) -> int:
    tables = sum(_padded(table.size) for _, table in arguments.tables)
    return tables + _padded(arguments.size) * program.in_memory


class Writer:
    """Puts one launch's tables one after another in space that was taken from a ring."""

    def __init__(self, ring: Ring, start: int) -> None:
        self._ring, self._at = ring, start

    def put(self, data: bytes) -> int:
        start, self._at = self._at, self._at + _padded(len(data))
        self._ring.bytes[start : start + len(data)] = data
        return self._ring.address + start

    def write(self, arguments: Arguments, values: Values) -> int:
        return self.put(arguments.pack(*values))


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
    commands: Recorder, limits: Limits, step: Step, data: bytes, address: int | None, first: int, groups: int
) -> None:
    """Launches some of a step's workgroups. `data` is its packed arguments, which are at `address` if in memory."""
    if address is not None:
        # The indirect lowering reads its sizes from a pushed copy, where a driver can keep them in registers.
        data = pushed_for(0, address) + data[8 : (limits.target.push_bytes - 8) * step.lowering.indirect]
    for start, columns, rows in rectangles(first, groups, limits.max_groups):
        commands.push(len(data), start.to_bytes(8, "little") + data[8:] if start else data)
        commands.dispatch(columns, rows, 1)
