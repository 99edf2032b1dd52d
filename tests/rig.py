"""A device of its own for tests of the runtime: small heaps, a watch on barriers, and losses on demand."""

import ctypes
import itertools
import struct
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fake_driver import FAKE, GROUP, add_some
from torch_keel import lang as k
from torch_keel.drivers.errors import DriverLostError
from torch_keel.drivers.limits import limits_of
from torch_keel.plans import programs
from torch_keel.runtime.device import Device
from torch_keel.runtime.storage.storage import Storage

MiB = 2**20
_INDEX = 99  # no tensor is on such a device, so a loss here spoils none


class Watched:
    """Mixed into a driver, for two heaps of chosen sizes. It fails a test if work that depends has no barrier."""

    def __init__(self, adapter, cached):
        super().__init__(adapter, cached)
        self.places, self.lost = {}, False

    def heap(self, place):
        return int(place != "device")

    def headroom(self, heap):
        taken = sum(each.size for each, place in self.places.items() if self.heap(place) == heap)
        return self.rig.heaps[heap] - taken

    def allocate(self, size, place, peeked=False):
        made = super().allocate(size, place, peeked)
        self.places[made] = place
        self.rig.objects += 1
        return made

    def allocate_cached(self, size):
        if made := super().allocate_cached(size):
            self.places[made] = "host"
        return made

    def release(self, allocation):
        del self.places[allocation]
        super().release(allocation)

    def pipeline(self, *args):
        self.rig.before_compiling()
        return super().pipeline(*args)

    def seconds_a_group(self, kernel):
        return self.rig.speeds.get(kernel, 1e-6)

    def commands(self, stamps):
        made, rig = super().commands(stamps), self.rig
        names = ("push", "dispatch", "copy", "barrier", "kernel_barrier", "submit", "done")
        real = {name: getattr(made, name) for name in names}
        rig.objects += 1

        def address(buffer):
            return next(each.address for each in self.places if each.buffer is buffer)

        def push(size, data):
            if rig.reads_pushes and size == 40:  # add_some's arguments; the slices of one launch share their addresses
                first, target, source, count = struct.unpack_from("qQQi", data)
                rig.dispatches += 1
                if not first:
                    rig.touch("kernel", source, target, 4 * count)
            real["push"](size, data)

        def dispatch(columns, rows, layers):
            rig.groups += columns * rows
            real["dispatch"](columns, rows, layers)

        def copy(source, start, target, at, size):
            rig.touch("copy", address(source) + start, address(target) + at, size)
            real["copy"](source, start, target, at, size)

        def barrier():
            rig.barriers += 1
            rig.unordered.clear()
            real["barrier"]()

        def kernel_barrier():
            rig.barriers += 1
            rig.unordered[:] = [("ordered" if kind != "copy" else kind, *rest) for kind, *rest in rig.unordered]
            real["kernel_barrier"]()

        def submit():
            real["submit"]()
            rig.lose_in -= 1
            self.lost |= rig.lose_in == 0 or rig.always_lose

        def done():
            if self.lost:
                raise DriverLostError("a loss made by the test")
            return real["done"]()

        vars(made).update(zip(names, (push, dispatch, copy, barrier, kernel_barrier, submit, done)))
        return made


class Rig:
    def __init__(self, device_bytes=64 * MiB, host_bytes=64 * MiB, backend=FAKE, **limits):
        self.heaps, self.unordered = (device_bytes, host_bytes), []
        self.objects = self.barriers = self.dispatches = self.groups = self.lose_in = 0
        self.always_lose, self.reads_pushes, self.speeds = False, True, {}
        self.before_compiling = lambda: None
        # As a software device, which is reopened with no pause: its losses harm nothing.
        adapter = replace(next(each for each in backend.survey() if not each.missing), kind="software")
        limits = {"slice_seconds": 0.1, "batches": 3} | limits
        limits = replace(limits_of(adapter), staging_bytes=MiB // 4, argument_bytes=MiB // 16, checked=False, **limits)
        driver = type("Driver", (Watched, backend.open), {"rig": self})
        self.device = Device(_INDEX, adapter, limits, backend._replace(open=driver))
        self.supervisor = self.device._supervisor
        self._observers = (
            programs.observers[:] if backend.emit is FAKE.emit else []
        )  # its code is no SPIR-V to validate
        del programs.observers[: len(self._observers)]

    @property
    def connection(self):
        """Once all the calls so far have been performed."""
        return self.device.gate.ask("test", lambda connection: connection)

    def count_slow_runs(self):
        """A list that gets each routine that is recorded other than by its shortcut."""
        routines, connection = [], self.connection
        record = connection._record
        connection._record = lambda run, storages: routines.append(run.routine) or record(run, storages)
        return routines

    def allocate(self, nbytes):
        self.device.place(storage := Storage(_INDEX, nbytes))
        return storage

    def touch(self, kind, source, target, size):
        def meet(a, b, other):
            return a < b + other and b < a + size

        for earlier, read, written, other in self.unordered:
            if earlier != "ordered" or kind == "copy":
                assert not meet(source, written, other), "a read after a write has no barrier"
                assert not meet(target, written, other) and not meet(target, read, other), "a write has no barrier"
        self.unordered.append((kind, source, target, size))

    def put(self, values, storage=None, first=0):
        values = np.ascontiguousarray(values, np.int32)
        storage = storage or self.allocate(values.nbytes)
        self.device.upload(storage, 4 * first, values.ctypes.data, values.nbytes)
        return storage

    def get(self, storage):
        landing = (ctypes.c_char * storage.nbytes)()
        self.device.download(storage, 0, ctypes.addressof(landing), storage.nbytes)
        return np.frombuffer(landing, np.int32)

    def routine(self, count, in_place=False, amount=1, kernel=add_some, **options):
        plan = self.device.plan("add_one")
        source = plan.operand(k.int32, (count,), (1,))
        target = source if in_place else plan.empty((count,), k.int32)
        plan.keep(target)
        plan.launch(kernel, -(-count // GROUP), GROUP, target, source, count, amount, **options)
        return self.device.routine(plan)

    def routine_with_scratch(self, count):
        """Adds three, through two temporaries."""
        plan = self.device.plan("add_three")
        views = [plan.operand(k.int32, (count,), (1,)), *(plan.empty((count,), k.int32) for _ in range(3))]
        plan.keep(views[-1])
        for source, target in itertools.pairwise(views):
            plan.launch(add_some, -(-count // GROUP), GROUP, target, source, count, 1)
        return self.device.routine(plan)

    def add_one(self, storage, in_place=False, routine=None, late=()):
        run = (routine or self.routine(storage.nbytes // 4, in_place)).run(_INDEX, [storage], [0], late)
        self.device.run(run)
        return run.storages[-1]

    def close(self):
        programs.observers += self._observers
        if self.supervisor.connection:
            self.supervisor.pipelines.forget_handles()
            self.supervisor.connection.driver.close()


@contextmanager
def rig(*heaps, **limits):
    made = Rig(*heaps, **limits)
    try:
        yield made
    finally:
        made.close()
