"""Calls that have been accepted but not yet performed, in the order in which they were made.

An op joins the backlog with one `append`, which no exception can cut short and no other code can come between. The
calls are performed some dozens at a time, and wait longer behind a kernel that is still compiling. The program goes on
meanwhile, so the kernels of a whole step compile side by side.
"""

from __future__ import annotations

from collections import deque

from torch_keel.drivers.errors import DriverError
from torch_keel.runtime import shelter
from torch_keel.runtime.calls import Call, Fields, Free, Run, Write, as_call, made_by, name_of, needed_by, written_by
from torch_keel.runtime.connection import Connection
from torch_keel.runtime.errors import Interruption, Refusal
from torch_keel.runtime.recovery.supervisor import Supervisor
from torch_keel.runtime.storage import leases
from torch_keel.runtime.storage.leases import Lease

_WAIT_SECONDS = 0.05


class Backlog:
    """Any thread may append to `calls`. A lease there stands for the freeing of its storage."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.calls: deque[Call | Fields | Lease] = deque()

    def work(self, wait: bool) -> bool:
        """Performs the calls that are here now. Unless it is to wait, it stops at one that is compiling: False."""
        left = len(self.calls)
        while left := self._hurry(left):
            call = self._first()
            if isinstance(call, Run) and not self._is_ready(call, wait):
                return False
            self._perform_first(call)
            left -= 1
        return True

    def _first(self) -> Call | Lease:
        first = self.calls[0]
        return first if isinstance(first, Lease) else as_call(first)

    def _hurry(self, left: int) -> int:
        """Takes the calls that need no care, which are nearly all of a warm program's, up to the first that does."""
        connection, calls = self._supervisor.unwatched, self.calls
        if connection is None:
            return left
        generation, free, end = connection.launcher.generation, connection.allocator.free, leases.end
        try:
            while left:
                call = calls[0]
                if type(call) is tuple or type(call) is Run:
                    routine = call[0]
                    shortcut = routine.shortcut
                    if not (shortcut and routine.generation == generation and shortcut(call)):
                        break
                    calls.popleft()
                elif type(call) is Lease:
                    calls.popleft()
                    if storage := end(call):
                        free(storage)
                elif connection.perform_at_once(call):
                    calls.popleft()
                else:
                    break
                left -= 1
        except DriverError as error:  # the call stays, and fails in its turn if its operands are lost
            assert not isinstance(call, Lease)
            self._supervisor.lose(name_of(as_call(call)), error)
        return left

    def start_compiling(self, run: Run) -> None:
        if connection := self._supervisor.connection:
            self._supervisor.pipelines.start(run.routine.pipelines, connection.driver)

    def _is_ready(self, run: Run, wait: bool) -> bool:
        while not self._supervisor.pipelines.are_ready(run.routine.pipelines, _WAIT_SECONDS * wait):
            if not wait:
                return False
            if shelter.is_awaited():
                raise Interruption
        return True

    def _perform_first(self, call: Call | Lease) -> None:
        """The call stays in its place until it is over, so that `abandon` can find one that was cut short."""
        if isinstance(call, Lease):
            self.calls.popleft()
            if (storage := leases.end(call)) is None:
                return
            self.calls.appendleft(call := Free(storage))
        try:
            self._supervisor.perform(call)
        except Refusal as refusal:  # its caller has gone, so the error is raised when a result is read
            error = refusal.error
            inherited = next((each.spoiled for each in needed_by(call) if each.spoiled), None)
            try:
                self._supervisor.fail(call, inherited or (type(error), str(error)))  # type: ignore[arg-type]
            finally:
                self.calls.popleft()
            if not self._supervisor.connection:
                raise
        else:
            self.calls.popleft()

    def abandon(self, error: BaseException) -> None:
        """Gives the device up, with the call that may have been cut short."""
        cause = self._supervisor.abandon(error)
        if self.calls and not isinstance(first := self._first(), Lease):
            self.calls.popleft()
            self._supervisor.spoil(written_by(first), cause)

    def room(self, connection: Connection) -> int:
        """The bytes that more calls may take and still be sure of them, however long those before them wait."""
        calls, allocator = list(self.calls), connection.allocator
        dead = {leases.by_number.get(getattr(each, "number", 0)) for each in calls if isinstance(each, Lease)}
        dead |= {each.storage for each in calls if isinstance(each, Free)}
        made = [storage for each in calls if not isinstance(each, Lease) for storage in made_by(as_call(each))]
        taken = sum(each.nbytes for each in made if each not in dead)
        taken += sum(len(each.data) for each in calls if isinstance(each, Write))
        return (allocator.budget("device") - allocator.allocated) // 2 - taken
