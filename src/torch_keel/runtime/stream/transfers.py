"""Copies between host memory and storages, in pieces through the staging ring, so that both sides work at once."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from torch_keel.drivers.interface import Handle
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.stream.faults import Effects, Other
from torch_keel.runtime.stream.stream import COPY_RATE, Stream

_move_holding_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)
_PIECES = 8  # to a ring; a download needs at least six
_COPIERS = max(1, min(4, (os.cpu_count() or 1) // 2))
_MOST_IN_PLACE = 64  # bytes; the host reads a GPU's memory a word at a time
_WORTH_SHARING = 2**21
_helpers = ThreadPoolExecutor(4, "keel-copy")  # it starts no thread until it is used


class Range(NamedTuple):
    """Some bytes of a storage, and their place in host memory."""

    storage: Storage
    offset: int
    address: int
    nbytes: int

    @staticmethod
    def of(storage: Storage, offset: int, data: bytes | bytearray) -> Range:
        return Range(storage, offset, np.frombuffer(data, np.uint8).ctypes.data, len(data))


def move(target: int, source: int, size: int) -> None:
    """One core copies far more slowly than the bus carries, so a large piece is shared out."""
    part, jobs = size // _COPIERS, []
    shared = size >= _WORTH_SHARING and threading.main_thread().is_alive()  # a pool takes no work at exit
    for _ in range(_COPIERS - 1 if shared else 0):
        size -= part
        jobs.append(_helpers.submit(ctypes.memmove, target + size, source + size, part))
    (_move_holding_gil if size < 2**16 else ctypes.memmove)(target, source, size)
    for job in jobs:
        job.result()


def _pieces(stream: Stream, ranges: Iterable[Range]) -> Iterator[tuple[Storage, Handle, int, int, int]]:
    most = stream.staging.size // _PIECES
    for storage, offset, address, nbytes in ranges:
        for buffer, start, size in storage.spans(offset, nbytes):
            for done in range(0, size, most):
                yield storage, buffer, start + done, address + done, min(most, size - done)
            address += size


@functools.lru_cache(maxsize=256)
def _effects_of_upload(nbytes: int) -> Effects:
    return Effects("copy_", (), (0,), {0: nbytes})


def _from_ring(stream: Stream, at: int, storage: Storage, buffer: Handle, start: int, size: int) -> None:
    stream.barriers.before_copy((), (storage,))
    stream.batch.commands.copy(stream.staging.buffer, at, buffer, start, size)
    stream.recorded(size * COPY_RATE)


def upload(stream: Stream, what: Range) -> None:
    """The host's bytes are taken before this returns."""
    ring = stream.staging
    stream.batch.log.append(Other(_effects_of_upload(what.nbytes), (what.storage,)))
    for storage, buffer, start, address, size in _pieces(stream, [what]):
        at = stream.take(ring, size)
        move(ring.mapped + at, address, size)
        _from_ring(stream, at, storage, buffer, start, size)


def upload_at_once(stream: Stream, storage: Storage, offset: int, data: bytes | bytearray) -> bool:
    """For a few bytes, to a storage in one piece, with room in the ring. Otherwise False, having done nothing."""
    ring, size = stream.staging, len(data)
    if storage.address is None or size > ring.size // _PIECES or (at := ring.take(size)) is None:
        return False
    ring.bytes[at : at + size], block = data, storage.blocks[0]
    stream.batch.log.append((_effects_of_upload(size), (storage,)))
    _from_ring(stream, at, storage, block.slab.buffer, block.offset + offset, size)
    return True


def between(stream: Stream, source: Storage, target: Storage, nbytes: int) -> None:
    """Copies the start of one storage to another."""
    stream.barriers.before_copy((source,), ())
    done = 0
    for buffer, start, size in source.spans(0, nbytes):
        for into, at, part in target.spans(done, size):
            stream.copy(target, buffer, start, into, at, part)
            start += part
        done += size
    stream.barriers.before_copy((source,), ())  # the last pieces were read in a later epoch than the first


def read_in_place(stream: Stream, what: Range) -> bool:
    """A few bytes of mapped memory are read where they are, which saves a submission. False for any others."""
    block = what.storage.blocks[0]
    mapped = block.slab.allocation.mapped
    if not mapped or what.nbytes > _MOST_IN_PLACE or what.offset + what.nbytes > block.size:
        return False
    stream.poll()
    if not (stream.batch.launches or stream.in_flight):
        return False  # only work that ends just now shows that the device, and so its memory, has not been lost
    stream.synchronize(interruptible=True)
    _move_holding_gil(what.address, mapped + block.offset + what.offset, what.nbytes)
    return True


def download(stream: Stream, ranges: Iterable[Range], interruptible: bool = False) -> None:
    """Returns once everything recorded before it has ended."""
    ring = stream.downloads
    waiting: deque[tuple[int, int, int, int, int]] = deque()

    def finish_oldest() -> None:
        serial, _, at, address, size = waiting.popleft()
        if serial > stream.submitted:
            stream.submit()
        stream.wait_until(serial, interruptible)
        move(address, stream.downloaded(at, size), size)

    for storage, buffer, start, address, size in _pieces(stream, ranges):
        # The ring frees a piece when its submission ends, so read each before the ring can come round to it.
        while waiting and ring.head - waiting[0][1] > ring.size // 2:
            finish_oldest()
        at = stream.take(ring, size)
        stream.barriers.before_copy((storage,), ())
        stream.batch.commands.copy(buffer, start, ring.buffer, at, size)
        waiting.append((stream.submitted + 1, ring.head, at, address, size))
        stream.recorded(size * COPY_RATE)
    while waiting:
        finish_oldest()
