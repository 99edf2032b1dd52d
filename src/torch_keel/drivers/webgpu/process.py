"""The parent's end of a child process. It has no thread of its own, so that it still works while Python exits."""

from __future__ import annotations

import itertools
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import uuid
import weakref
from pathlib import Path
from typing import IO, Any, cast

from torch_keel.drivers.errors import DriverError, DriverLostError, NoDriverError
from torch_keel.drivers.webgpu import messages

_START = """
import sys, types
package = sys.modules["torch_keel"] = types.ModuleType("torch_keel")
package.__path__, sys.path[:] = sys.argv[1:2], sys.argv[2:]
from torch_keel.drivers.webgpu.child.server import main
main()
"""
_PATIENCE = 10.0  # seconds
_children: weakref.WeakSet[Child] = weakref.WeakSet()


class Child:
    """Any thread may ask. One of those that wait reads the replies for them all."""

    def __init__(self) -> None:
        try:
            self._start()
        except OSError as error:
            raise NoDriverError(f"WebGPU's process could not be started: {error}") from None
        self._requests, self._replies = cast(IO[bytes], self.process.stdin), cast(IO[bytes], self.process.stdout)
        self._numbers, self._sending = itertools.count(), threading.Lock()
        self._arrived, self._is_reading = threading.Condition(), False
        self._answers: dict[int | None, tuple[Any, DriverError | None]] = {}
        _children.add(self)

    def _start(self) -> None:
        """The shared memory has no name that outlives the two processes, and Ctrl-C does not reach the child."""
        command = [sys.executable, "-S", "-c", _START, str(Path(__file__).parents[2]), *map(str, sys.path)]
        options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        options["env"] = {"RUST_BACKTRACE": "0", **os.environ}
        self.shared_name: int | str
        if sys.platform == "win32":
            self.shared_name = f"keel-{uuid.uuid4()}"
            self.shared = mmap.mmap(-1, messages.SHARED_BYTES, self.shared_name)
            self.process = subprocess.Popen(command, creationflags=subprocess.CREATE_NO_WINDOW, **options)
            return
        with open(os.memfd_create("keel"), "wb") if sys.platform == "linux" else tempfile.TemporaryFile() as file:
            file.truncate(messages.SHARED_BYTES)
            self.shared_name, self.shared = file.fileno(), mmap.mmap(file.fileno(), messages.SHARED_BYTES)
            self.process = subprocess.Popen(command, pass_fds=[file.fileno()], start_new_session=True, **options)

    def tell(self, name: str, *args: object, number: int | None = None) -> None:
        try:
            with self._sending:
                messages.send(self._requests, (number, name, args))
        except OSError:
            self._answer_to(None)

    def ask(self, name: str, *args: object) -> Any:
        self.tell(name, *args, number=(number := next(self._numbers)))
        return self._answer_to(number)

    def check(self) -> None:
        """Raises DriverLostError if the child has ended."""
        if self.process.poll() is not None:
            self._answer_to(None)

    def _answer_to(self, number: int | None) -> Any:
        with self._arrived:
            while number not in self._answers and None not in self._answers:
                self._arrived.wait() if self._is_reading else self._read()
            if number is None or number not in self._answers:
                raise DriverLostError(str(self._answers[None][1]))
            result, error = self._answers.pop(number)
        if error:
            raise error
        return result

    def _read(self) -> None:
        self._is_reading = True
        self._arrived.release()
        try:
            number, result, error = messages.receive(self._replies)
        except (EOFError, OSError):
            number, result, error = None, None, DriverError(f"WebGPU's process ended with status {self.process.wait()}")
        finally:
            self._arrived.acquire()
            self._is_reading = False
            self._arrived.notify_all()
        self._answers[number] = result, error

    def close(self) -> None:
        self._requests.close()
        try:
            self.process.wait(_PATIENCE)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._replies.close()


def _after_fork() -> None:
    """A child learns that its parent has gone when the pipe closes, so no other process may hold that open."""
    for child in _children:
        child._requests.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
