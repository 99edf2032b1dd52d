"""How a tensor finds its storage, and how the storage learns that its last tensor has died.

A tensor's data pointer is not an address, since storages move. Its high bits are the storage's number, and its low
bits a byte offset.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from torch_keel.runtime.storage.storage import Storage

Pointers = TypeVar("Pointers", int, NDArray[np.int64])

_OFFSET_BITS = 38
MOST_BYTES = 1 << _OFFSET_BITS
_FIRST_NUMBER = 1 << 14  # shifted into a pointer, it lies above every real address

_MANY = 8192
_hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))

by_number: dict[int, Storage] = {}
_spare_numbers: list[int] = []  # reused, so that they never run out
_fresh_numbers = itertools.count(_FIRST_NUMBER)


def number_of(pointer: Pointers) -> Pointers:
    return pointer >> _OFFSET_BITS


def offset_of(pointer: Pointers) -> Pointers:
    return pointer & (MOST_BYTES - 1)


def locate_all(pointers: list[int]) -> tuple[list[Storage | None], list[int]]:
    """The storage and the offset of each, with no call of Python for one: a model has hundreds, and the GPU waits."""
    numbers = map(operator.rshift, pointers, itertools.repeat(_OFFSET_BITS))
    return list(map(by_number.get, numbers)), list(map(operator.and_, pointers, itertools.repeat(MOST_BYTES - 1)))


def pointer_to(number: int) -> int:
    return number << _OFFSET_BITS


def find(pointer: int) -> Storage | None:
    return by_number.get(number_of(pointer))


class Lease(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to PyTorch's handle for a storage. When that dies, the lease joins the device's backlog."""

    __slots__ = ("number",)
    number: int


def new_number() -> int:
    try:
        return _spare_numbers.pop()
    except IndexError:
        return next(_fresh_numbers)


def begin(storage: Storage, number: int, owner: object, on_death: Callable[[Lease], None]) -> None:
    """`on_death` may be called on any thread and between any two bytecodes, so it must be a deque's `append`."""
    storage.lease = lease = Lease(owner, on_death)
    lease.number = number
    by_number[number] = storage
    if len(by_number) > _MANY:  # every full collection would walk them, and `end` breaks their circles anyway
        _hide_from_collector(storage)
        _hide_from_collector(lease)


def owner(storage: Storage) -> object:
    return storage.lease and storage.lease()


def end(lease: Lease) -> Storage | None:
    """The storage whose owner has died. None if an exception cut `begin` short."""
    try:
        storage = by_number.pop(lease.number)
    except (AttributeError, KeyError):
        return None
    storage.lease = None
    _spare_numbers.append(lease.number)
    return storage
