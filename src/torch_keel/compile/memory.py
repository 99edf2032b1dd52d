"""The memory plan: cuts the jobs into parts, and lets the buffers within a part share memory.

A part is one plan, which takes all its memory when it starts and frees its inputs when it ends. Parts are as long as
they can be without needing more memory than the jobs would at their peak if each ran alone, as in eager mode.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch_keel.compile.capture import Capture
from torch_keel.compile.jobs import Job
from torch_keel.runtime.storage.pool import block_size

_MOST_JOBS = 256
_LINGERS = (_MOST_JOBS, 16, 4)  # jobs
# Beside large inputs, such as a language model's weights, a little more memory is nothing, and saves many barriers.
_INPUT_BYTES_A_SPARE_MIB = 2**28
_BUDGET_SHARE = 8  # a part's memory cannot be spilled while it runs, so it takes at most this share of the GPU's


class Layout(NamedTuple):
    """One part. Its allocations are its results, which outlive it, and then its arenas."""

    jobs: range
    results: list[int]
    allocations: list[int]  # bytes
    places: dict[int, tuple[int, int]]  # for each buffer that it brings to life: an allocation, and an offset


class Lives:
    """When each buffer is first and last used, counted in jobs."""

    def __init__(self, capture: Capture, jobs: Sequence[Job], kept: Collection[int], mortal: Collection[int]) -> None:
        self.sizes = list(map(block_size, capture.sizes))
        self.count, inputs = max(len(jobs), 1), len(capture.inputs)
        self.first: dict[int, int] = {}
        self.last: dict[int, int] = {}
        for position, job in enumerate(jobs):
            for slot in job.slots:
                self.first.setdefault(slot, position if slot >= inputs else -1)
                self.last[slot] = position
        for slot in kept:
            self.first.setdefault(slot, self.count - 1 if slot >= inputs else -1)
            self.last[slot] = self.count
        self.born: list[list[int]] = [[] for _ in range(self.count)]
        changes = [0] * (self.count + 2)
        for slot, first in self.first.items():
            if first >= 0:
                self.born[first].append(slot)
            if first >= 0 or (slot in mortal and slot not in kept):
                changes[first + 1] += self.sizes[slot]
                changes[self.last[slot] + 1] -= self.sizes[slot]
        self.before = list(itertools.accumulate(changes))  # the bytes that are alive before each job

    def peak(self) -> int:
        return max(self.before[at] + sum(self.sizes[slot] for slot in born) for at, born in enumerate(self.born))


def _lay_out(lives: Lives, jobs: range, largest: int, linger: int = 0) -> Layout:
    """The largest buffers first, each in the first gap: in a result that is not yet written, or else in an arena.

    Among equals the latest goes first, so that a chain of any length takes turns between its result and one arena.
    """
    sizes, first, last = lives.sizes, lives.first, lives.last
    born = sorted((slot for at in reversed(jobs) for slot in lives.born[at]), key=lambda slot: -sizes[slot])
    results = [slot for slot in born if last[slot] >= jobs.stop]
    allocations, places = [sizes[slot] for slot in results], {slot: (i, 0) for i, slot in enumerate(results)}
    tenants = [[(0, sizes[slot], first[slot], jobs.stop)] for slot in results]

    def gap(number: int, slot: int) -> int:
        offset = 0
        for start, end, since, until in tenants[number]:
            if since <= last[slot] + linger and first[slot] <= until + linger and start < offset + sizes[slot]:
                offset = max(offset, end)
        return offset

    for slot in born:
        if slot in places:
            continue
        for number, nbytes in enumerate(allocations):
            room = nbytes if number < len(results) else max(nbytes, largest)
            if sizes[slot] <= room and (offset := gap(number, slot)) + sizes[slot] <= room:
                break
        else:
            number, offset = len(allocations), 0
            allocations.append(0)
            tenants.append([])
        bisect.insort(tenants[number], (offset, offset + sizes[slot], first[slot], last[slot]))
        allocations[number] = max(allocations[number], offset + sizes[slot])
        places[slot] = number, offset
    return Layout(jobs, results, allocations, places)


def cut(capture: Capture, lives: Lives, peak: int) -> list[Layout]:
    most = capture.device.memory_stats()["budget"] // _BUDGET_SHARE
    layouts, start, largest = [], 0, capture.device.limits.largest_block
    peak += sum(capture.sizes[: len(capture.inputs)]) // _INPUT_BYTES_A_SPARE_MIB << 20
    while start < lives.count:
        room = min(peak - lives.before[start], most)
        best, low, high = _lay_out(lives, range(start, start + 1), largest), start + 2, lives.count
        end = high = min(high, start + _MOST_JOBS)
        while low <= high:
            layout = _lay_out(lives, range(start, end), largest)
            if sum(layout.allocations) <= room:
                best, low = layout, end + 1
            else:
                high = end - 1
            end = (low + high) // 2
        # Launches that share no memory can run side by side, so where there is room, memory is not reused at once.
        looser = (_lay_out(lives, best.jobs, largest, linger) for linger in _LINGERS)
        layouts.append(next((layout for layout in looser if sum(layout.allocations) <= room), best))
        start = best.jobs.stop
    return layouts
