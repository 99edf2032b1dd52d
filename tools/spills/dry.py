"""A driver that does nothing, on which models of any size are planned as they would be for a real device."""

import ctypes
import itertools
from dataclasses import dataclass

from torch_keel.drivers.interface import CarveOut

_addresses = itertools.count(2**40, 2**40)


def _nothing(*_):
    return None


@dataclass(eq=False)
class _Allocation:
    """Only the host's has any memory behind it."""

    size: int
    address: int
    mapped: int
    buffer: object


class _Commands:
    """Its work has always ended."""

    bind = push = dispatch = barrier = kernel_barrier = begin = end = staticmethod(_nothing)
    copy = fill = update = execute = submit = staticmethod(_nothing)
    done = wait = staticmethod(lambda *_: True)


class DryDriver:
    """See `drivers.interface.Driver`."""

    tick_seconds, stamp_bits = 1e-9, 64
    close = release = allocate_cached = reusable = destroy_pipeline = staticmethod(_nothing)

    def __init__(self, adapter, cached_pipelines):
        self.adapter = adapter.without(["timestamps"], "nothing runs")

    def commands(self, stamps):
        return _Commands()

    def heap(self, tier):
        return int(tier != "device")

    def headroom(self, heap):
        return 2**38

    def carved_out(self):
        return CarveOut(0, 2**38)

    def allocate(self, size, tier, peeked=False):
        memory = None if tier == "device" else ctypes.create_string_buffer(size)
        return _Allocation(size, next(_addresses), ctypes.addressof(memory) if memory else 0, memory)

    def pipeline(self, code, uses_subgroups):
        return code

    def cached_pipelines(self):
        return b""
