"""Splits an op's arguments into its key, which is all that its plan may depend on, and what changes from run to run.

A key is flat. The tuples in it hold sizes, strides and integer arguments; the rest says what kind of call it is.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter, ne
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from torch_keel.bridge import tensors
from torch_keel.runtime.storage import leases
from torch_keel.runtime.storage.storage import Storage

NUMBERS = (float, int, bool, complex)
LISTS = (list, tuple, torch.Size)
SIZES = frozenset((tuple, torch.Size))
_MOST_SYMBOLS = 160  # tracing more takes long, and so many sizes seldom come again in the same relations
_LONG_LIST = 32
bits_of = struct.Struct("d").pack  # as numbers, NaN equals nothing and -0.0 equals 0.0


def family_of(
    key: Sequence[Any], like: Sequence[object] = (), length: Callable[[Any], int] = len
) -> tuple[object, ...]:
    """All of a key but its sizes. To write this out, give a real key that it is like."""
    return tuple([length(each) if type(real) in SIZES else each for each, real in zip(key, like or key)])


def to_keep(key: Sequence[object]) -> tuple[object, ...]:
    """An equal key with plain tuples, which the garbage collector stops looking at."""
    return tuple([tuple(each) if type(each) is torch.Size else each for each in key])


def is_captured(key: Sequence[object]) -> bool:
    return bool(key[0])


def sizes_in(key: Sequence[Any]) -> list[int]:
    return [size for each in key if type(each) in SIZES for size in each]


def can_be_symbolic(key: Sequence[Any]) -> bool:
    sizes = sizes_in(key)
    return 0 < len(sizes) <= _MOST_SYMBOLS and {int} == set(map(type, sizes)) and Layouts not in map(type, key)


def holds_sizes(items: Sequence[object], late: bool) -> bool:
    return bool(items) and not late and type(items[0]) is int


def holds_flags(items: Sequence[object], late: bool) -> bool:
    return bool(items) and not late and type(items[0]) is bool


def misalignment(pointer: leases.Pointers) -> leases.Pointers:
    """Bytes past a multiple of the widest access."""
    return pointer & 15


def layout_key(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def tensor_key(tensor: Tensor, pointer: int, storage: Storage) -> tuple[object, ...]:
    return *layout_key(tensor), misalignment(pointer), storage.index


def number_key(number: Any, kind: type, late: bool) -> tuple[object, ...]:
    if late:
        return (kind,)
    if kind is int:
        return kind, (number,)
    return kind, number if kind is bool else bits_of(number) if kind is float else repr(number)


class Layouts(NamedTuple):
    """The key of a long list of tensors. A property that they all share stands once."""

    misalignments: bytes
    devices: object
    shapes: object
    strides: object
    dtypes: object


class Scan:
    """The key, and for one run each operand's storage and byte offset, and the late numbers."""

    __slots__ = ("key", "numbers", "offsets", "storages")

    def __init__(self) -> None:
        self.key: list[object] = []
        self.storages: list[Storage] = []
        self.offsets: list[int] = []
        self.numbers: list[Any] = []

    def add(self, arg: Any, late: bool) -> None:
        kind, key = type(arg), self.key
        if kind in NUMBERS:
            key += number_key(arg, kind, late)
            if late:
                self.numbers.append(arg)
        elif kind in LISTS:
            if holds_sizes(arg, late):
                key += (list, tuple(arg))
                return
            if holds_flags(arg, late):
                key.append(bytes(arg))
                return
            key.append(len(arg))
            if len(arg) < _LONG_LIST or not self._add_tensors(arg):
                for each in arg:
                    self.add(each, late)
        elif not isinstance(arg, Tensor):
            key.append(arg)
        elif (storage := leases.find(pointer := arg.data_ptr())) or tensors.is_ours(arg):
            storage = storage or tensors.locate(arg)[0]
            self.storages.append(storage)
            self.offsets.append(leases.offset_of(pointer))
            key += tensor_key(arg, pointer, storage)
        else:
            key += (arg.device, arg.dim(), arg.dtype)
            if late and arg.is_cpu and not arg.dim():
                self.numbers.append(arg.item())

    def _add_tensors(self, arg: Sequence[Any]) -> bool:
        """A list of Keel's tensors, a property at a time, which is far quicker. False for any other list."""
        if not isinstance(arg[0], Tensor) or (layouts := _layouts_of(arg)) is None:
            return False
        pointers, by_number = np.fromiter(map(Tensor.data_ptr, arg), np.int64, len(arg)), leases.by_number
        try:
            self.storages += [by_number[number] for number in leases.number_of(pointers).tolist()]
        except KeyError:
            return False
        self.offsets += leases.offset_of(pointers).tolist()
        self.key.append(Layouts(misalignment(pointers).astype(np.uint8).tobytes(), *layouts))
        return True


_recent_lists: deque[tuple[int, TensorGuards, tuple[object, ...]]] = deque(maxlen=16)


def _layouts_of(items: Sequence[Any]) -> tuple[object, ...] | None:
    """None unless all are tensors. Dynamo's guards know a recent list again ten times sooner than Python can."""
    for count, guards, layouts in tuple(_recent_lists):
        if count == len(items) and guards.check(*items):
            return layouts
    if not all(issubclass(kind, Tensor) for kind in set(map(type, items))):
        return None
    layouts = ()
    for read in (attrgetter("device"), attrgetter("shape"), Tensor.stride, attrgetter("dtype")):
        first = read(items[0])
        layouts += (tuple(map(read, items)) if any(map(ne, map(read, items), repeat(first))) else first,)
    _recent_lists.appendleft((len(items), layout_guards(items), layouts))
    return layouts


def layout_guards(given: Sequence[Tensor]) -> TensorGuards:
    return TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None)
