"""A storage: some bytes on a device, wherever they are kept just now."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_keel.runtime.device import Device
    from torch_keel.runtime.pool import Block

Cause = tuple[type[Exception], str]  # why a storage's contents cannot be trusted


class Storage:
    __slots__ = ("__weakref__", "address", "blocks", "device", "lease", "nbytes", "spoiled", "used", "written")

    def __init__(self, device: Device, nbytes: int) -> None:
        self.device, self.nbytes = device, nbytes
        self.blocks: list[Block] = []  # one, or its pages; none once it is freed or lost
        self.address: int | None = None  # None when a launch must take care: it is paged, spilled or lost
        self.used = self.written = 0  # the stream's epochs
        self.spoiled: Cause | None = None
        self.lease: Lease | None = None

    def spans(self, offset: int, nbytes: int) -> Iterator[tuple[Any, int, int]]:
        """The driver's buffer, an offset in it and a size, for each piece of a range."""
        page = self.blocks[0].size
        while nbytes:
            block, within = self.blocks[offset // page], offset % page
            size = min(nbytes, page - within)
            yield block.slab.buffer, block.offset + within, size
            offset, nbytes = offset + size, nbytes - size


class Lease(weakref.ref):  # type: ignore[type-arg]
    """Ties a storage to an owner's life. Its callback is a deque's `append`, which is safe anywhere."""

    __slots__ = ("number",)
    number: int


FIRST_NUMBER = 1 << 14  # shifted into a pointer, it lies above every real address
by_number: dict[int, Storage] = {}
spare_numbers: list[int] = []  # reused, so that they never run out
_fresh_numbers = itertools.count(FIRST_NUMBER)


def tie(storage: Storage, owner: Any, number: int) -> None:
    """The storage is found by its number until the owner dies, and is then freed."""
    storage.lease = lease = Lease(owner, storage.device.bury)
    lease.number = number
    by_number[number] = storage


def new_number() -> int:
    try:
        return spare_numbers.pop()
    except IndexError:
        return next(_fresh_numbers)
