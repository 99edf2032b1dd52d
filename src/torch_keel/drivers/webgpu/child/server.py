"""Serves one parent, and ends when that closes its pipe or ends itself."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn

from torch_keel.drivers.errors import DriverError, DriverLostError, NoDriverError
from torch_keel.drivers.webgpu import messages
from torch_keel.drivers.webgpu.child import api
from torch_keel.drivers.webgpu.child.api import lib, new
from torch_keel.drivers.webgpu.child.gpu import COPY_FROM, QUERIES, Gpu
from torch_keel.drivers.webgpu.child.launches import Kernel, Launcher
from torch_keel.drivers.webgpu.child.memory import Memory
from torch_keel.drivers.webgpu.child.submissions import Submissions
from torch_keel.drivers.webgpu.messages import Report

_MOST_STAMPS = 1024
_GRACE = 5.0  # seconds in which to end of its own accord, once the parent has gone
_SPIN, _LONGEST_NAP = 1e-3, 2e-3  # seconds
Request = tuple[int | None, str, tuple[Any, ...]]


class Server:
    """Its public methods are the requests. All run on the main thread, in order, but for `compile`."""

    def __init__(self) -> None:
        self._requests, self._replies = open(os.dup(0), "rb", 0), open(os.dup(1), "wb", 0)
        os.dup2(2, 1)  # drivers print
        self._replying = threading.Lock()
        self._waiting: SimpleQueue[Request | None] = SimpleQueue()
        self._compilers = ThreadPoolExecutor(os.cpu_count())
        self._kernels: dict[int, Kernel] = {}
        self._submissions: Submissions | None = None
        self._spin = _SPIN

    def survey(self) -> list[Report]:
        return [report for _, report in api.adapters()]

    def open(self, report: Report, twin: int, shared_name: int | str, bindings: int, largest: int) -> float:
        """`twin` counts the devices with the same report that come before it. Gives the seconds in a tick."""
        alike = [adapter for adapter, each in api.adapters() if each == report]
        if len(alike) <= twin:
            raise NoDriverError(f"{report.name} is no longer listed by wgpu")
        if sys.platform == "win32":
            self._shared = memoryview(mmap.mmap(-1, messages.SHARED_BYTES, str(shared_name)))
        else:
            self._shared = memoryview(mmap.mmap(int(shared_name), messages.SHARED_BYTES))
        self._gpu = gpu = Gpu(alike[twin], report)
        self._submissions = submissions = Submissions(gpu, self._shared)
        self._memory = memory = Memory(gpu, submissions, self._shared)
        self._launcher = Launcher(memory, submissions, bindings, largest)
        self._commands: dict[str, Callable[..., None]] = {
            "launch": lambda kernel, *args: self._launcher.launch(self._kernels[kernel], *args),
            "stamp": partial(self._stamp, submissions),
            **{name: getattr(memory, name) for name in ("copy", "fill", "update")},
        }
        self._spin *= report.kind != "software"  # it would take a core from the driver
        if "TimestampQuery" in gpu.features:
            info = new("QuerySetDescriptor", type=lib.WGPUQueryType_Timestamp, count=_MOST_STAMPS)
            self._queries = gpu.checked(lib.wgpuDeviceCreateQuerySet(gpu.device, info))
            self._stamps = gpu.buffer(8 * _MOST_STAMPS, QUERIES | COPY_FROM)
        return 1e-9 * lib.wgpuQueueGetTimestampPeriod(gpu.queue)

    def allocate(self, number: int, size: int, on_host: bool) -> None:
        self._memory.allocate(number, size, on_host)

    def release(self, number: int) -> None:
        self._memory.release(number)
        self._memory.release_scratch()
        self._gpu.poll()

    def compile(self, number: int, code: bytes) -> None:
        self._kernels[number] = Kernel(self._gpu, code.decode())

    def forget(self, number: int) -> None:
        self._kernels.pop(number).close()

    def submit(self, serial: int, commands: Sequence[tuple[Any, ...]], stamps: int, stamps_address: int) -> None:
        assert self._submissions
        submissions = self._submissions
        for name, *args in commands:
            self._commands[name](*args)
        if stamps:
            lib.wgpuCommandEncoderResolveQuerySet(submissions.encoder(), self._queries, 0, stamps, self._stamps, 0)
            submissions.download(self._stamps, 0, 8 * stamps, stamps_address)
        submissions.send(partial(self._count_ended, serial))

    def _count_ended(self, serial: int) -> None:
        self._shared[:8].cast("Q")[0] = serial  # in one store, since the parent may be reading it

    def _stamp(self, submissions: Submissions, slot: int) -> None:
        if "TimestampQueryInsidePasses" in self._gpu.features:
            return lib.wgpuComputePassEncoderWriteTimestamp(submissions.compute_pass(), self._queries, slot)
        writes = new("PassTimestampWrites", querySet=self._queries, beginningOfPassWriteIndex=slot)
        writes.endOfPassWriteIndex = messages.LOW_WORD  # none
        submissions.begin_pass(new("ComputePassDescriptor", timestampWrites=writes))

    def _reply(self, number: int | None, result: object, error: DriverError | None) -> None:
        with self._replying, contextlib.suppress(OSError):  # the parent has gone
            messages.send(self._replies, (number, result, error))

    def _give_up(self, error: Exception) -> NoReturn:
        self._reply(None, None, DriverLostError(str(error) if isinstance(error, DriverError) else repr(error)))
        os._exit(1)

    def _answer(self, number: int | None, name: str, args: tuple[Any, ...]) -> None:
        try:
            result, refusal = getattr(self, name)(*args), None
        except Exception as error:
            if number is None or isinstance(error, DriverLostError) or not isinstance(error, DriverError):
                self._give_up(error)
            result, refusal = None, error
        if number is not None:
            self._reply(number, result, refusal)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                request = messages.receive(self._requests)
                self._compilers.submit(self._answer, *request) if request[1] == "compile" else self._waiting.put(
                    request
                )
        self._waiting.put(None)
        time.sleep(_GRACE)
        os._exit(1)

    def _watch(self) -> None:
        """Follows the work in flight until there is a request. Waiting inside wgpu would keep that out."""
        started = time.perf_counter()
        while self._submissions and self._submissions.in_flight:
            self._submissions.poll()
            if not self._waiting.empty():
                return
            if self._submissions.in_flight and (waited := time.perf_counter() - started) > self._spin:
                time.sleep(min(waited / 16, _LONGEST_NAP))

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while request := self._waiting.get():
            self._answer(*request)
            self._answer(None, "_watch", ())
        self._compilers.shutdown(cancel_futures=True)
        if self._submissions:
            self._gpu.poll(wait=True)


def main() -> None:
    # An abort is how wgpu reports a loss, so it should leave no core file, and open no window.
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(0x8003)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setswitchinterval(2e-4)
    Server().serve()
