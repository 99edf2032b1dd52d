"""Cuts slabs into blocks: best fit, with neighbours joined, behind lists of recently freed sizes."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from typing import Generic, TypeVar

from torch_keel.drivers.interface import Allocation, Tier
from torch_keel.plans.plan import size_class

Owner = TypeVar("Owner")


GRAIN = 256  # a block's size and alignment: whole cache lines on every GPU

Request = tuple[int, int]  # the bytes that a block must have, and the largest size in their bin


def block_size(nbytes: int) -> int:
    return -(-nbytes // GRAIN) * GRAIN or GRAIN


def request_for(nbytes: int) -> Request:
    size = block_size(nbytes)
    return size, size_class(size)


def give_back(block: Block[Owner]) -> None:
    block.owner = None
    block.bin.append(block)


class Slab(Generic[Owner]):
    """One of the driver's allocations, as a chain of blocks in the order of their addresses."""

    def __init__(self, pool: Pool[Owner], allocation: Allocation) -> None:
        self.pool, self.allocation = pool, allocation
        self.size: int = allocation.size
        self.buffer = allocation.buffer
        self.first = Block(self, 0, self.size, 0)

    def blocks(self) -> Iterator[Block[Owner]]:
        block: Block[Owner] | None = self.first
        while block:
            yield block
            block = block.after

    def owned(self) -> list[Block[Owner]]:
        return [block for block in self.blocks() if block.owner]


class Block(Generic[Owner]):
    """A piece of a slab, owned or free."""

    __slots__ = ("address", "after", "before", "bin", "counted", "listed", "offset", "owner", "size", "slab", "used")

    def __init__(self, slab: Slab[Owner], offset: int, size: int, used: int) -> None:
        self.slab, self.offset, self.size = slab, offset, size
        self.address: int = slab.allocation.address + offset
        self.used = used  # the epoch of its last owner's last launch, which the next owner inherits
        self.owner: Owner | None = None
        self.before: Block[Owner] | None = None
        self.after: Block[Owner] | None = None
        self.bin: list[Block[Owner]]  # where it goes when it is freed
        self.counted = 0  # the bytes that its owner asked for
        self.listed = False  # among the free blocks that are sorted by size


class Pool(Generic[Owner]):
    """Some slabs of one tier, and their free blocks."""

    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.slabs: list[Slab[Owner]] = []
        self.reserved = 0
        # Freed, but not yet joined, by the largest size in their bin: a loop asks for about the same sizes again.
        self.recent: defaultdict[int, list[Block[Owner]]] = defaultdict(list)
        self._mixed: set[int] = set()  # bins in which a freed block has proved too small
        self._free: list[tuple[int, int, Block[Owner]]] = []

    def add(self, allocation: Allocation) -> None:
        slab = Slab(self, allocation)
        self.slabs.append(slab)
        self.reserved += slab.size
        self._list(slab.first)

    def idle(self) -> int:
        """About how many bytes have been freed, but not yet joined."""
        return sum(size * len(blocks) for size, blocks in self.recent.items())

    def wanted(self, size: int) -> int:
        """The size to cut. Where sizes vary, the bin's largest, so that the block will serve them all."""
        largest = size_class(size)
        return largest if largest in self._mixed else size

    def take(self, size: int, settle: bool = True, generous: bool = False) -> Block[Owner] | None:
        """A block of at least that size. Unless it is to be generous, a new one has exactly that size."""
        recent = self.recent[largest := size_class(size)]
        if recent:
            if recent[-1].size >= size:
                return recent.pop()
            self._mixed.add(largest)
            self._merge(recent.pop())
        size = self.wanted(size) if generous else size
        if settle and (not self._free or self._free[-1][0] < size):
            self.settle()
        return self._cut(size)

    def _cut(self, size: int) -> Block[Owner] | None:
        at = bisect_left(self._free, (size,))
        if at == len(self._free):
            return None
        block = self._free.pop(at)[2]
        block.listed, block.bin = False, self.recent[size_class(size)]
        if block.size > size:
            rest = Block(block.slab, block.offset + size, block.size - size, block.used)
            rest.before, rest.after = block, block.after
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            self._list(rest)
        return block

    def give(self, block: Block[Owner]) -> None:
        """Takes back any block, even one that was withdrawn and so has no bin."""
        block.bin = self.recent[size_class(block.size)]
        give_back(block)

    def settle(self) -> None:
        """Joins the recently freed blocks with their free neighbours."""
        for blocks in self.recent.values():
            while blocks:
                self._merge(blocks.pop())

    def _merge(self, block: Block[Owner]) -> None:
        if block.before and block.before.listed:
            block = self._join(self._unlist(block.before), block)
        if block.after and block.after.listed:
            block = self._join(block, self._unlist(block.after))
        self._list(block)

    def withdraw(self, slab: Slab[Owner]) -> list[Block[Owner]]:
        """Takes a slab's free blocks, so that nothing lands there. `give` them back afterwards."""
        self.settle()
        return [self._unlist(block) for block in slab.blocks() if block.listed]

    def remove_empty(self) -> list[Slab[Owner]]:
        self.settle()
        empty = [slab for slab in self.slabs if slab.first.listed and slab.first.size == slab.size]
        for slab in empty:
            self._unlist(slab.first)
            self.slabs.remove(slab)
            self.reserved -= slab.size
        return empty

    def _list(self, block: Block[Owner]) -> None:
        block.listed = True
        insort(self._free, (block.size, block.address, block))

    def _unlist(self, block: Block[Owner]) -> Block[Owner]:
        del self._free[bisect_left(self._free, (block.size, block.address))]
        block.listed = False
        return block

    @staticmethod
    def _join(first: Block[Owner], second: Block[Owner]) -> Block[Owner]:
        first.size += second.size
        first.used, first.after = max(first.used, second.used), second.after
        if second.after:
            second.after.before = first
        return first
