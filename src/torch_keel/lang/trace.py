"""The state of the kernel that this thread is tracing."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch_keel.lang.ir import Block, Function, Name
from torch_keel.lang.target import KernelError, Lowering, Target
from torch_keel.lang.types import Type, i32, i64

_local = threading.local()


class Trace:
    """One kernel while it is traced: the IR so far, and where the next node goes."""

    def __init__(self, name: str, group_size: int, target: Target, lowering: Lowering) -> None:
        self.function = Function(name, group_size)
        self.target, self.lowering = target, lowering
        self.index: Type = i64 if lowering.wide else i32
        self.block = self.function.body
        # Values and variables are `Any` here, because their modules import this one.
        self.known: dict[tuple[Any, ...], Any] = {}  # pure nodes, to reuse
        self.constants: dict[tuple[Type, object], Any] = {}
        self.multiples: dict[int, int] = {}  # by a value's id, a power of two that is known to divide it
        self.exact = False
        self.loop_depth = 0
        self.shared_bytes = 0
        self.reads: set[Name] = set()
        self.writes: set[Name] = set()
        self.group: Any = None
        self.trips: Any = None  # the checked lowering's count of loop iterations
        self.stray: Any = None  # and its flag for an access out of bounds

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, _local.trace = getattr(_local, "trace", None), self
        try:
            yield
        finally:
            _local.trace = outer

    @contextmanager
    def nested(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            block.open, self.block = False, outer


def current() -> Trace:
    trace: Trace | None = getattr(_local, "trace", None)
    if trace is None:
        raise KernelError("the kernel language can be used only inside a kernel")
    return trace


def index_type() -> Type:
    """The type of indices and sizes: 32 bits, or 64 in the wide lowering."""
    return current().index


def target() -> Target:
    return current().target


@contextmanager
def exact() -> Iterator[None]:
    """Float arithmetic inside is done as written: not fused, not reassociated."""
    trace = current()
    outer, trace.exact = trace.exact, True
    try:
        yield
    finally:
        trace.exact = outer
