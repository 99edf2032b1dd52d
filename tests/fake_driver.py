"""A back end with no GPU and no Vulkan. It runs one kernel, `add_some`, in NumPy, and has a clock that tests set."""

import ctypes
import struct
from dataclasses import dataclass

import numpy as np

from torch_keel import lang as k
from torch_keel.drivers.adapter import Adapter
from torch_keel.drivers.interface import Backend

GROUP = 64
FEATURES = frozenset({"timestamps", "int64"})
ADAPTER = Adapter(0, "Fake", "software", "none", "0", "", features=FEATURES, cache_key="fake")


def add_some(target, source, count, amount):
    i = k.global_id()
    with k.when(i < count):
        target[i] = source[i] + amount


def named(name):
    """The same kernel as a program of its own."""

    def kernel(*args):
        add_some(*args)

    kernel.__name__ = name
    return kernel


def emit(function, target):
    is_wide = function.pushed[0] is k.i64
    return f"{function.name} {'q' if is_wide else 'i'} {target.page_bits} {sorted(function.pushed)}".encode()


def words(address, count, kind=np.int32):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(kind).itemsize)).from_address(address), kind)


@dataclass(eq=False)
class Allocation:
    size: int
    memory: np.ndarray
    address: int
    mapped: int
    buffer: object


class Commands:
    """Notes its commands, and carries them out when it is submitted."""

    def __init__(self, driver):
        self._driver = driver
        self.begin()

    def begin(self):
        self._commands, self._stamps = [], {}

    def _note(name):
        return lambda self, *args: self._commands.append((name, args))

    bind, push, dispatch, barrier, kernel_barrier = map(_note, "bind push dispatch barrier kernel_barrier".split())
    copy, fill, update, execute, stamp = map(_note, "copy fill update execute stamp".split())

    def end(self):
        pass

    def submit(self):
        self._carry_out(self._commands)

    def _carry_out(self, commands):
        for name, args in commands:
            match name, args:
                case "bind", (pipeline,):
                    self._pipeline = pipeline
                case "push", (_, pushed):
                    self._pushed = pushed
                case "dispatch", (columns, rows, _):
                    self._dispatch(columns * rows)
                case "copy", (source, start, target, at, size):
                    target[at : at + size] = source[start : start + size]
                case "fill", (target, at, size, word):
                    target[at : at + size].view(np.uint32)[:] = word
                case "update", (target, data):
                    target[: len(data)] = np.frombuffer(data, np.uint8)
                case "execute", (reusable,):
                    self._carry_out(reusable._commands)
                case "stamp", (slot,):
                    self._stamps[slot] = int(self._driver.now / self._driver.tick_seconds) + slot  # never equal
                case _:
                    self._driver.trace.append("barrier")

    def _dispatch(self, groups):
        name, index, page_bits, _ = self._pipeline.decode().split(maxsplit=3)
        data, (first,) = self._pushed, struct.unpack_from("q", self._pushed)
        extra = len(data) - struct.calcsize(f"qQQ2{index}Q")  # 8 bytes for the indirect lowering, and 16 for the paged
        layout = struct.Struct(f"q{4 if extra & 16 else 2}Q2{index}")
        if extra & 8:
            data = ctypes.string_at(struct.unpack_from("Q", data, 8)[0], layout.size)
        _, *pointers, count, amount = layout.unpack_from(data)
        target, source = (pointers[:2], pointers[2:]) if extra & 16 else ([pointers[0], 1], [pointers[1], 1])

        def address(base, table, at):
            return base + at if table & 1 else (base + at + int(words(table, 1 + (base + at >> bits), np.uint64)[-1]))

        bits, start, end = int(page_bits), 4 * first * GROUP, 4 * min(count, (first + groups) * GROUP)
        while start < end:
            size = min(end - start, *((1 << bits) - (base + start) % (1 << bits) for base, _ in (target, source)))
            to, of = (address(*each, start) % 2**64 for each in (target, source))
            words(to, size // 4)[:] = words(of, size // 4) + amount
            start += size
        self._driver.now += groups * self._driver.seconds_a_group(name)
        self._driver.trace.append((name, amount))

    def done(self):
        return True

    def wait(self, seconds):
        return True

    def stamps(self, count):
        return [self._stamps[slot] for slot in range(count)]


class Driver:
    tick_seconds, stamp_bits = 1e-9, 64

    def __init__(self, adapter, cached):
        self.adapter, self.now, self.trace, self._pipelines = adapter, 0.0, [], []
        self._allocations = set()

    def seconds_a_group(self, kernel):
        return 1e-6

    def close(self):
        for allocation in self._allocations:
            allocation.memory[:] = 0xFF

    def commands(self, stamps):
        return Commands(self)

    def reusable(self):
        return Commands(self)

    def allocate(self, size, tier, peeked=False):
        memory = np.empty(size, np.uint8)
        made = Allocation(size, memory, memory.ctypes.data, memory.ctypes.data, memory)
        self._allocations.add(made)
        return made

    def allocate_cached(self, size):
        return None

    def release(self, allocation):
        self._allocations.remove(allocation)

    def pipeline(self, code, uses_subgroups):
        self._pipelines.append(code)
        return code

    def destroy_pipeline(self, pipeline):
        self._pipelines.remove(pipeline)

    def cached_pipelines(self):
        return b""


FAKE = Backend(lambda: [ADAPTER], Driver, emit)
