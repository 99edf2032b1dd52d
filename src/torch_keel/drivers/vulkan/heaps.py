"""Which of a device's types of memory serves each purpose."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from torch_keel.drivers.interface import CarveOut, Tier
from torch_keel.drivers.vulkan import known
from torch_keel.drivers.vulkan.report import Report

LOCAL, VISIBLE, COHERENT, CACHED = 0x1, 0x2, 0x4, 0x8
MAPPED = VISIBLE | COHERENT
_EXOTIC = ~0xF  # lazy, protected and uncached types
_CARDS = Path("/sys/class/drm")


class Heaps:
    """An integrated GPU's heaps are all the same chips, so they are offered as one, and its tensors never spill."""

    def __init__(self, report: Report, allowed: int = -1) -> None:
        """`allowed` has a bit for each type that a buffer may have."""
        self._report, self._heaps, self._types = report, report.heaps, report.memory_types
        self._are_one = report.kind == "integrated"
        self._usable = [i for i, each in enumerate(self._types) if allowed >> i & 1 and not each.flags & _EXOTIC]

    @property
    def size(self) -> int:
        """Of the memory that is the GPU's to use at full speed."""
        return sum(self._heaps[i].size for i in self.parts(self.heap("device"))) if self._usable else 0

    def types(self, tier: Tier, peeked: bool = False) -> list[int]:
        """Those to try, best first. Only an integrated GPU's own tier has several, one for each heap."""

        def merit(i: int) -> tuple[int, ...]:
            heap, flags = self._types[i]
            local, mapped, size = flags & LOCAL, flags & MAPPED == MAPPED, self._heaps[heap].size
            if tier == "device":
                # Windows has been found to slow down badly as mapped video memory fills (llama.cpp, pull 11520).
                return local, size, mapped == (peeked and self._report.kind == "discrete"), not flags & CACHED
            return (mapped, local, size) if tier == "window" else (mapped, flags & CACHED, not local, size)

        ranked = sorted(self._usable, key=merit, reverse=True)
        if not (self._are_one and tier == "device"):
            return ranked[:1]
        best: dict[int, int] = {}
        for i in ranked:
            best.setdefault(self._types[i].heap, i)
        return list(best.values())

    def cached_type(self) -> int | None:
        """Where the host's tier is not cached, and so is slow to read: a type that is, but is not coherent."""
        if self._types[self.types("host")[0]].flags & CACHED:
            return None
        return next((i for i in self._usable if self._types[i].flags & (VISIBLE | CACHED) == VISIBLE | CACHED), None)

    def heap(self, tier: Tier) -> int:
        return 0 if self._are_one else self._types[self.types(tier)[0]].heap

    def parts(self, heap: int) -> list[int]:
        """Vulkan's heaps behind one that the runtime knows."""
        return sorted({self._types[i].heap for i in self._usable}) if self._are_one else [heap]

    def carved_out(self, taken: Sequence[int], room: Sequence[int]) -> CarveOut:
        """From the bytes that are taken in each of Vulkan's heaps, and those that can still be."""
        local = [i for i, heap in enumerate(self._heaps) if heap.is_local]
        if not self._are_one or len(local) == len(self._heaps):
            return CarveOut(0, 0)  # with no other heap, the local ones are the system's memory
        is_blended = "blended_heaps" in known.traits_of(self._report)
        size = _video_memory(self._report) if is_blended else sum(self._heaps[i].size for i in local)
        ours = min(size, sum(taken[i] for i in local))
        return CarveOut(ours, min(size - ours, sum(max(0, room[i]) for i in local)))


def _video_memory(report: Report) -> int:
    """The carve-out's size as Linux's amdgpu driver gives it, or zero."""
    for card in _CARDS.glob("renderD*/device"):
        try:
            if int((card / "device").read_text(), 16) == report.device:
                return int((card / "mem_info_vram_total").read_text())
        except (OSError, ValueError):
            continue
    return 0
