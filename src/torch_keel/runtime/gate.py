"""The one way into a device: it decides whether a call waits, is performed at once or is captured."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from torch_keel.runtime import shelter
from torch_keel.runtime.backlog import Backlog
from torch_keel.runtime.calls import Call, Fields, Run, as_call
from torch_keel.runtime.errors import Interruption, Refusal, harmless
from torch_keel.runtime.recovery.supervisor import Supervisor
from torch_keel.warn import warn

T = TypeVar("T")
Capture = Callable[[Call], bool]  # False for a call that is to be performed after all

_MOST_WAITING = 64  # calls, unless a kernel is compiling
_MOST_BLOCKED = 100_000  # calls and frees that wait for a kernel


class Gate:
    """Any thread may call it, from anywhere. All that lies behind it runs under its lock, and in the shelter."""

    def __init__(self, name: str, supervisor: Supervisor) -> None:
        self._name, self._supervisor, self._backlog = name, supervisor, Backlog(supervisor)
        self.append = self._backlog.calls.append
        self._lock: Any = threading.RLock()
        self._is_busy = False
        self._captures: dict[int, Capture] = {}  # by thread
        self._is_careful = True  # no call may join the backlog unseen
        # What the backlog may still take: bytes that are sure to be had; and before it is performed, seconds and calls.
        self._room, self._seconds, self._calls = 0, 0.0, 0

    def post(self, call: Call | Fields, nbytes: int, seconds: float) -> None:
        """Accepts a call that takes so much memory and time. If it might be refused, it is performed at once."""
        self._room -= nbytes
        if self._room < 0 or self._is_careful:
            return self._enter(self._admit, as_call(call), nbytes)
        self.append(call)
        self._seconds -= seconds
        self._calls -= 1
        if self._seconds < 0.0 or self._calls <= 0:
            try:
                self._enter(self._advance, as_call(call))
            except RecursionError:  # the call has been accepted, so it must not seem to have failed
                return

    def perform(self, call: Call) -> None:
        """Performs a call at once, after all those before it."""
        self._enter(self._admit, call, None)

    def ask(self, name: str, action: Callable[..., T], *args: Any) -> T:
        """Calls `action(connection, *args)` after all the calls made so far. It may be called again after a loss."""
        return self._enter(self._answer, name, action, args)

    def wait(self, name: str, action: Callable[..., T], *args: Any) -> T:
        """As `ask`, for an action that needs those calls to have been carried out."""
        if self._captures and threading.get_ident() in self._captures:
            raise RuntimeError(
                f"{name}: {self._name} is capturing a graph, so its ops have not run, and there is nothing to read or "
                "wait for. This includes .item(), printing, and ops whose result's shape depends on data. Do that "
                "outside the capture."
            )
        return self._enter(self._answer, name, action, args)

    def bypass(self, name: str, action: Callable[..., T], *args: Any) -> T:
        """As `ask`, ahead of the backlog: for work that touches none of the program's storages."""
        return self._enter(self._supervisor.attempt, name, action, *args)

    def capture(self, capture: Capture | None) -> None:
        """Hands this thread's calls to a function in place of the GPU, or stops doing so."""
        self._enter(self._set_capture, capture)

    def finish(self) -> None:
        """At exit. The lock is kept, so that no other thread is in the driver when the process ends."""
        if self._lock.acquire(timeout=10):
            self._enter(self._supervisor.finish)

    def shut(self, reason: str) -> None:
        """Refuses every call from now on."""
        self._lock, self._is_careful = _Shut(reason), True

    def _enter(self, action: Callable[..., T], *args: Any) -> T:
        while True:
            try:
                return shelter.call(self._lock, self._guarded, action, args)
            except Interruption:
                continue
            except Refusal as refusal:
                error = refusal.error
            finally:
                for message in self._supervisor.take_warnings():
                    warn(message)
            try:
                raise error
            finally:
                del error  # or its traceback and this frame would keep each other, and the caller's tensors, alive

    def _guarded(self, action: Callable[..., T], args: tuple[Any, ...]) -> T:
        if self._is_busy:
            raise RuntimeError(f"{self._name} was used by code that ran inside Keel's runtime, such as an audit hook.")
        self._is_busy = True
        try:
            return action(*args)
        except (Refusal, Interruption):
            raise
        except BaseException as error:
            self._backlog.abandon(error)
            raise
        finally:
            self._is_busy = False
            self._reckon()

    def _reckon(self) -> None:
        connection = self._supervisor.connection
        self._is_careful = connection is None or bool(self._captures or self._supervisor.faults.gone)
        if connection:
            stream = connection.stream
            self._seconds, self._calls = stream.pace.enough - stream.batch.estimate, _MOST_WAITING

    def _work(self, wait: bool) -> bool:
        is_done = self._backlog.work(wait or len(self._backlog.calls) > _MOST_BLOCKED)
        if is_done and (connection := self._supervisor.connection):
            self._room = connection.allocator.at_hand() // 2
        return is_done

    def _advance(self, call: Call) -> None:
        if isinstance(call, Run):
            self._backlog.start_compiling(call)
        self._work(wait=False)

    def _admit(self, call: Call, nbytes: int | None) -> None:
        if capture := self._captures.get(threading.get_ident()):
            with harmless():
                if capture(call):
                    return None
        supervisor, backlog = self._supervisor, self._backlog
        if nbytes is not None and supervisor.connection and not supervisor.faults.gone:
            if isinstance(call, Run):
                backlog.start_compiling(call)
            is_ready = not isinstance(call, Run) or supervisor.pipelines.are_ready(call.routine.pipelines)
            if not (self._work(wait=False) and is_ready) and (connection := supervisor.connection):
                # Only with room to spare, since working it out takes a walk through the whole backlog.
                if (room := backlog.room(connection)) > 4 * nbytes:
                    self._room = room - nbytes
                    return self.append(call)
        self._work(wait=True)
        supervisor.perform(call)
        self._work(wait=False)

    def _answer(self, name: str, action: Callable[..., T], args: tuple[Any, ...]) -> T:
        self._work(wait=True)
        return self._supervisor.attempt(name, action, *args)

    def _set_capture(self, capture: Capture | None) -> None:
        if capture:
            self._captures[threading.get_ident()] = capture
        else:
            self._captures.pop(threading.get_ident(), None)


class _Shut:
    """Takes the place of the lock of a gate that lets nobody in."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __enter__(self) -> NoReturn:
        raise RuntimeError(self._reason)

    def __exit__(self, *_: object) -> None:
        return None
