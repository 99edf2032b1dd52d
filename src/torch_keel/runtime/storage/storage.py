"""A storage: some bytes on a device, wherever they are kept just now."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch_keel.drivers.interface import Handle
from torch_keel.runtime.storage.pool import Block

Cause = tuple[type[Exception], str]  # why a storage's contents cannot be trusted


class Storage:
    """It is made without memory, and gets that when the call that makes its contents has its turn."""

    __slots__ = ("__weakref__", "address", "blocks", "index", "lease", "nbytes", "spoiled", "used", "written")

    def __init__(self, index: int, nbytes: int) -> None:
        self.index, self.nbytes = index, nbytes  # its device's index
        self.blocks: tuple[Block[Storage], ...] = ()  # one, or its pages; none once it is freed or lost
        self.address: int | None = None  # None when a launch must take care: it is paged, spilled or lost
        self.used = self.written = 0  # epochs: see `Barriers`
        self.spoiled: Cause | None = None
        self.lease: Callable[[], object] | None = None  # a weak reference calls back only if something keeps it alive

    def spans(self, offset: int, nbytes: int) -> Iterator[tuple[Handle, int, int]]:
        """The driver's buffer, an offset in it and a size, for each piece of a range."""
        page = self.blocks[0].size
        while nbytes:
            block, within = self.blocks[offset // page], offset % page
            size = min(nbytes, page - within)
            yield block.slab.buffer, block.offset + within, size
            offset, nbytes = offset + size, nbytes - size
