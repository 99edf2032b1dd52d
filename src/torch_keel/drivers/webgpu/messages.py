"""What the two processes say to each other, over the child's standard input and output and in shared memory.

A request is a number, the name of a method of `child.server.Server`, and its arguments. A reply is that number, a
result and an error. A request with no number gets no reply, and a reply with none says why the child is about to end.

An address has an allocation's number in its high word. Number zero is the shared memory, which kernels cannot reach.
Its first eight bytes count the submissions that have ended.
"""

from __future__ import annotations

import pickle
import struct
from typing import IO, Any, NamedTuple

SHARED_BYTES = 80 * 2**20  # for the stream's rings
LOW_WORD = 2**32 - 1
_LENGTH = struct.Struct("I")


class Report(NamedTuple):
    """What wgpu says of a device."""

    name: str
    description: str
    kind: str
    beneath: str  # the API that wgpu runs on
    version: str  # wgpu's
    vendor: int
    model: int
    features: frozenset[str]
    limits: dict[str, int]


def send(pipe: IO[bytes], message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    rest = memoryview(_LENGTH.pack(len(data)) + data)
    while rest:
        rest = rest[pipe.write(rest) :]


def _read(pipe: IO[bytes], size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (more := pipe.read(size - len(data))):
            raise EOFError
        data += more
    return data


def receive(pipe: IO[bytes]) -> Any:
    """Raises EOFError once the other process has ended."""
    return pickle.loads(_read(pipe, *_LENGTH.unpack(_read(pipe, _LENGTH.size))))
