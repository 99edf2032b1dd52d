"""Decides where storages live: in the GPU's slabs within its budget, in host memory past it, in pages if large."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch_keel.drivers.errors import DriverMemoryError
from torch_keel.drivers.interface import CarveOut, Driver, Tier
from torch_keel.drivers.limits import Limits, MiB
from torch_keel.runtime.memory import host
from torch_keel.runtime.storage.leases import MOST_BYTES
from torch_keel.runtime.storage.pool import GRAIN, Block, Pool, Request, Slab, block_size, request_for
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.stream.stream import Stream
from torch_keel.settings import settings

_SMALL = MiB  # smaller blocks have slabs of their own, so that they never pin a large one
_SPARE_ALLOCATIONS = 8  # of the driver's count; past a quarter of the rest, slabs grow to make it last
_MOST_SLACK, _MOST_SMALL_SLACK = 512 * MiB, 32 * MiB
_NAN_BITS = 0xFFFFFFFF


class NoRoomError(Exception):
    """Neither the GPU nor the host has `args[0]` bytes."""


def occupy(storage: Storage, block: Block[Storage]) -> None:
    """Gives a storage one whole block on the GPU. It inherits the last owner's accesses, which may not have ended."""
    block.owner, storage.blocks, storage.address = storage, (block,), block.address
    storage.used = storage.written = block.used


class Allocator:
    """Gives storages their memory, and counts it."""

    def __init__(self, driver: Driver, stream: Stream, limits: Limits, counts: Counter[str]) -> None:
        self._driver, self._stream, self._limits, self._counts = driver, stream, limits, counts
        self._heaps: dict[Tier, int] = {"device": driver.heap("device"), "host": driver.heap("host")}
        self._pools: dict[Tier, tuple[Pool[Storage], Pool[Storage]]] = {
            tier: (Pool(tier), Pool(tier)) for tier in self._heaps
        }
        self._small, self._large = self._pools["device"]
        self._largest, self._checked = limits.largest_block, limits.checked
        self._reused_up_to = 0 if limits.checked else limits.largest_block  # checked memory must be filled first
        self._is_plentiful = False  # blocks may be cut larger than they need be
        self._page = 1 << limits.target.page_bits
        self.allocated = self.peak_allocated = self.peak_reserved = self._spare = 0
        self._earlier_peak = 0  # from before the peaks were last reset

    # What there is

    def reserved(self, tier: Tier) -> int:
        return sum(pool.reserved for pool in self._pools[tier])

    def _slabs(self, tier: Tier) -> list[Slab[Storage]]:
        return [slab for pool in self._pools[tier] for slab in pool.slabs]

    def slab_count(self) -> int:
        return sum(len(self._slabs(tier)) for tier in self._pools)

    def held(self, tier: Tier) -> int:
        return sum(block.size for slab in self._slabs(tier) for block in slab.owned())

    def storages(self) -> list[Storage]:
        blocks = (block for tier in self._pools for slab in self._slabs(tier) for block in slab.owned())
        return list({block.owner: None for block in blocks if block.owner})

    @property
    def _one_heap(self) -> bool:
        return self._heaps["device"] == self._heaps["host"]

    def headroom(self, tier: Tier) -> int:
        """The bytes that new slabs may take."""
        kind = self._driver.adapter.kind
        if tier == "host" and self._one_heap and settings.memory_limit is None:
            return 0  # moving within one heap gains nothing
        room = self._driver.headroom(self._heaps[tier])
        if tier == "host" or kind != "discrete":
            ours = self.reserved("host") + self.reserved("device") * (kind != "discrete")
            carved = self._driver.carved_out() if kind == "integrated" else CarveOut(0, 0)
            spare = max(0, host.spare_ram(max(0, ours - carved.taken))) + carved.room * (tier == "device")
            # A software driver's lone heap is the machine's memory, whatever size it states.
            room = spare if kind == "software" and self._one_heap else min(room, spare)
        if tier == "device" and settings.memory_limit is not None:
            room = min(room, settings.memory_limit - self.reserved(tier))
        return max(room, 0)

    def budget(self, tier: Tier) -> int:
        return self.reserved(tier) + self.headroom(tier)

    def at_hand(self) -> int:
        """Bytes that are sure to be had, found without asking the driver.

        They are free in the slabs, and should the gaps there not suit, there was as much for new slabs when last asked.
        """
        return min(self._small.reserved + self._large.reserved - self.allocated, self._spare)

    # Placing and freeing

    def reuse(self, request: Request) -> Block[Storage] | None:
        """A block that is at hand in the GPU's slabs, if the storage needs no more than to be given one."""
        size, largest = request
        pool = self._small if size <= _SMALL else self._large
        if largest > self._reused_up_to:
            return None
        if (recent := pool.recent[largest]) and recent[-1].size >= size:
            block = recent.pop()
        elif (found := pool.take(size, settle=False, generous=self._is_plentiful)) is None:
            return None
        else:
            block = found
        block.counted = size
        return block

    def place_at_once(self, storage: Storage) -> bool:
        if block := self.reuse(request_for(storage.nbytes)):
            occupy(storage, block)
            self.count(block.counted, 0)
        return block is not None

    def place(self, storage: Storage, busy: Sequence[Storage] = ()) -> None:
        """Gives a storage memory, moving others if need be; the `busy` ones last."""
        if self.place_at_once(storage):
            return
        self._place_afresh(storage, size := block_size(storage.nbytes), busy)
        self.count(size, 0)
        if self._checked:
            for block in storage.blocks:
                self._stream.fill(storage, block, _NAN_BITS)

    def count(self, kept: int, borrowed: int) -> None:
        self.allocated = allocated = self.allocated + kept
        if allocated + borrowed > self.peak_allocated:
            self.peak_allocated = allocated + borrowed

    def reset_peaks(self) -> None:
        self._earlier_peak = max(self._earlier_peak, self.peak_allocated)
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved("device")

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """What is placed and freed inside does not raise the peak."""
        peak = self.peak_allocated
        try:
            yield
        finally:
            self.peak_allocated = peak

    def _place_afresh(self, storage: Storage, size: int, busy: Sequence[Storage]) -> None:
        if size > MOST_BYTES:
            raise NoRoomError(size)
        storage.blocks = ()
        whole = self._find(size, busy) if size <= self._largest else None
        if whole:
            self._adopt(storage, whole)
            return
        free = sum(self.budget(tier) for tier in self._pools) - self.allocated
        for start in range(0, size, self._page):
            page = self._find(min(self._page, size - start), busy, evict=False) if self._page < size <= free else None
            if page is None:
                self._give_back(storage)
                raise NoRoomError(size)
            self._adopt(storage, page)

    def _adopt(self, storage: Storage, block: Block[Storage], replaced: Block[Storage] | None = None) -> None:
        block.owner, block.counted = storage, block_size(storage.nbytes)
        if replaced is None:
            storage.blocks += (block,)
        else:
            storage.blocks = tuple(block if each is replaced else each for each in storage.blocks)
        storage.used = storage.written = max(storage.used, block.used)
        plain = block.size >= storage.nbytes and block.slab.pool.tier == "device"
        storage.address = block.address if plain else None

    def free(self, storage: Storage) -> None:
        if storage.address is not None:  # `_give_back` for one block, in line: this is on every op's path
            (block,) = storage.blocks
            block.used, block.owner = storage.used, None
            storage.blocks, storage.address = (), None
            self.allocated -= block.counted
            block.bin.append(block)
        elif storage.blocks:
            self.allocated -= block_size(storage.nbytes)
            self._give_back(storage)

    def hand_over(self, source: Storage, target: Storage) -> None:
        """Frees the target's memory, and gives it the source's."""
        self.free(target)
        target.nbytes, target.blocks, target.address = source.nbytes, source.blocks, source.address
        target.used, target.written = source.used, source.written
        for block in target.blocks:
            block.owner = target

    def _give_back(self, storage: Storage) -> None:
        for block in storage.blocks:
            block.used = storage.used
            block.slab.pool.give(block)
        storage.blocks, storage.address = (), None

    def _find(self, size: int, busy: Sequence[Storage], evict: bool = True) -> Block[Storage] | None:
        return (
            self._take("device", size)
            or (evict and self._make_room("device", size, busy, spill=True))
            or self._take("host", size)
            or self._make_room("host", size, (), spill=False)
            or self._make_room("device", size, (), spill=False)
        )

    def _take(self, tier: Tier, size: int, release: bool = True) -> Block[Storage] | None:
        pool = self._pools[tier][size > _SMALL]
        generous = self._is_plentiful and tier == "device" and pool.wanted(size) <= self._largest
        block = pool.take(size, settle=False, generous=generous)
        if block is None:
            if tier == "device" and self._has_slack(size):
                self._grow(pool, pool.wanted(size) if generous else size)
            block = pool.take(size, generous=generous) or (pool.take(size) if generous else None)
        if block is None and release and tier == "device" and self._is_outgrown(size):
            self.release(tier)
        if block is None and (self._grow(pool, size) or (release and self.release(tier) and self._grow(pool, size))):
            block = pool.take(size)
        return block

    def _is_outgrown(self, size: int) -> bool:
        """Where sizes change, the slabs that were made for smaller tensors would otherwise pile up."""
        peak = max(self._earlier_peak, self.peak_allocated, self.allocated + size)
        return self.reserved("device") + size > 7 * peak // 4 + _MOST_SLACK

    def _has_slack(self, size: int) -> bool:
        """Where memory is plentiful, a little more lets a loop keep a block of each size, which saves the host time."""
        if size <= _SMALL and self._small.idle() <= min(_MOST_SMALL_SLACK, self.budget("device") // 256):
            return True
        slack = self.reserved("device") + size - max(self.peak_allocated, self.allocated + size)
        return slack <= min(_MOST_SLACK, self.peak_allocated * 3 // 4) and 16 * slack <= self.budget("device")

    def _grow(self, pool: Pool[Storage], size: int) -> bool:
        room = min(self.headroom(pool.tier), self._limits.largest_slab) // GRAIN * GRAIN
        if room < size:
            return False
        # Slabs grow with the pool, so that they stay few and the last one's unused part stays small. They are
        # also what is spilled at once, so none is a large share of the budget unless one storage needs that.
        least, most = (2 * MiB, 128 * MiB) if size <= _SMALL else (16 * MiB, 256 * MiB)
        budget = self.budget(pool.tier)
        usual = min(max(pool.reserved // 8, least), most, budget // 8)
        if 4 * self.slab_count() > self._driver.adapter.max_allocations - _SPARE_ALLOCATIONS:
            usual = max(usual, 2 * budget // max(1, self._driver.adapter.max_allocations - self.slab_count()))
        wanted = min(-(-size * max(1, usual // size) // MiB) * MiB, room)
        for attempt in dict.fromkeys((wanted, size)):
            try:
                pool.add(self._driver.allocate(attempt, pool.tier, pool is self._small))
            except DriverMemoryError:
                continue
            self._spare = sum(map(self.headroom, self._pools))
            self._is_plentiful = self.headroom("device") > self.reserved("device") // 2
            if pool.tier == "device":
                self.peak_reserved = max(self.peak_reserved, self.reserved("device"))
            else:
                self._counts["host_slabs"] += 1
            return True
        return False

    def release(self, tier: Tier) -> bool:
        """Returns the empty slabs to the driver."""
        empty = [slab for pool in self._pools[tier] for slab in pool.remove_empty()]
        if empty:
            self._stream.synchronize()
        for slab in empty:
            self._driver.release(slab.allocation)
        return bool(empty)

    def release_all(self) -> None:
        for tier in self._pools:
            self.release(tier)

    # Moving

    def _make_room(self, tier: Tier, size: int, busy: Sequence[Storage], spill: bool) -> Block[Storage] | None:
        """Empties whole slabs, coldest first, into the others' gaps or else to the host. That compacts them too."""
        spill = spill and self.budget("host") > 0
        if size > self.budget(tier) - (0 if spill else self.held(tier)):
            return None
        spared, candidates = set(busy), []
        for slab in self._slabs(tier):
            blocks = slab.owned()
            held = sum(block.size for block in blocks)
            if held and not any(block.owner in spared for block in blocks):
                heat = sum(block.size * block.owner.used for block in blocks if block.owner) / held
                candidates.append((heat if spill else held / slab.size, slab))
        if size > sum(slab.size for _, slab in candidates) + self.headroom(tier):
            return None
        for _, slab in sorted(candidates, key=lambda pair: pair[0]):
            if slab in slab.pool.slabs and self._evacuate(slab, spill) and (block := self._take(tier, size)):
                return block
        return None

    def _evacuate(self, slab: Slab[Storage], spill: bool) -> bool:
        pool = slab.pool
        vacated = pool.withdraw(slab)
        try:
            for block in sorted(slab.owned(), key=lambda each: -each.size):
                new = pool.take(block.size) or (spill and self._take("host", block.size))
                if not new:
                    return False
                self._move(block, new)
                vacated.append(block)
            return True
        finally:
            for block in vacated:
                pool.give(block)

    def _move(self, old: Block[Storage], new: Block[Storage]) -> None:
        storage = old.owner
        assert storage
        self._adopt(storage, new, old)
        self._stream.copy(storage, old.slab.buffer, old.offset, new.slab.buffer, new.offset, old.size)
        old.used, old.owner = storage.used, None
        self._counts["spills"] += new.slab.pool.tier == "host"

    def fetch(self, storage: Storage, busy: Sequence[Storage], evict: bool) -> None:
        """Brings a spilled storage back if there is room, or if it is worth moving colder ones out."""
        for old in storage.blocks:
            if old.slab.pool.tier == "host":
                new = self._take("device", old.size, release=evict)
                new = new or (self._make_room("device", old.size, busy, spill=True) if evict else None)
                if new is None:
                    return
                self._move(old, new)
                old.slab.pool.give(old)
