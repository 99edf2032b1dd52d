"""Holds calls back, in order, behind a kernel that is still compiling.

The program goes on meanwhile, so the kernels of a whole step compile side by side. A call waits here only if it is
sure to succeed, but for the driver: its numbers are good, its operands exist, and memory is plentiful.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_keel.plans.plan import Plan
from torch_keel.plans.programs import Programs
from torch_keel.runtime import interrupts
from torch_keel.runtime.connection import Connection
from torch_keel.runtime.errors import DeviceLostError, DeviceUnavailableError
from torch_keel.runtime.storage import Cause, Storage


class Call(NamedTuple):
    name: str
    action: Callable[..., Any]
    args: tuple[Any, ...]
    event: str | None  # as the journal has it. A call with none cannot wait


def _touched(call: Call) -> tuple[Sequence[Storage], Sequence[Storage], Sequence[Storage]]:
    """The storages that a call needs, those that it makes and keeps, and those that it writes."""
    if call.event != "run":
        one = call.args[:1]
        return (one, (), one) if call.event == "write" else ((), one, one) if call.event == "place" else ((), (), ())
    plan, storages = call.args[:2]
    made = [storages[slot] for slot in range(plan.operands, len(storages)) if slot not in plan.scratch]
    written = [storages[slot] for slot in plan.writes if slot < plan.operands]
    return storages[: plan.operands], made, written + made


class Backlog:
    def __init__(
        self, programs: Programs, perform: Callable[..., Any], spoil: Callable[[Sequence[Storage], Cause], None]
    ) -> None:
        self._programs, self._perform, self._spoil = programs, perform, spoil
        self._calls: deque[Call] = deque()
        self._performing = False
        self._room = 0  # the bytes that waiting calls may still take
        self.promised: set[Storage] = set()  # these get their memory when their call's turn comes
        self.busy = False

    def open_for(self, plan: Plan, link: Connection) -> None:
        """Starts to compile what the plan lacks. If that is anything, calls wait here from now on."""
        if self._programs.start([step.program for step in plan.steps], link.driver) and not self.busy:
            self._room = (link.memory.budget("device") - link.memory.allocated) // 2
            self.busy = True

    def add(self, call: Call) -> bool:
        """False if the call cannot wait: the caller makes it, after `advance(wait=True)`."""
        if call.event == "free":
            self._room += call.args[0].nbytes * (call.args[0] in self.promised)
            self._calls.append(call)
            return True
        if call.event is None or self._performing:
            return False
        needed, made, _ = _touched(call)
        if not all(each.blocks or not each.nbytes or each in self.promised for each in needed):
            return False
        taken = most = sum(each.nbytes for each in made)
        if call.event == "run":
            plan, _, _, late = call.args
            plan.check(late)
            most = sum(plan.allocations)
        elif call.event == "write":
            taken = most = len(call.args[-1])
        if most > self._room:
            return False
        self._room -= taken
        self.promised.update(made)
        self._calls.append(call)
        return True

    def advance(self, wait: bool) -> None:
        """Makes the calls whose kernels are ready, or waits and makes them all."""
        if self._performing:  # a finalizer of the user's has called an op
            return
        while self._calls and (wait or self._is_ready(self._calls[0])):
            self._make_next()
            interrupts.deliver()
        if not self._calls:
            self.clear()

    def _is_ready(self, call: Call) -> bool:
        return call.event != "run" or self._programs.are_ready(step.program for step in call.args[0].steps)

    def _make_next(self) -> None:
        call = self._calls.popleft()
        needed, made, written = _touched(call)
        self._performing = True
        try:
            self._perform(*call)
        except (DeviceLostError, DeviceUnavailableError):
            if self.busy:  # unless the loss took everything
                self._calls.appendleft(call)
            raise
        except Exception as error:  # its caller has gone, so it is raised when a result is read
            earlier = next((each.spoiled for each in needed if each.spoiled), None)
            self._spoil(written, earlier or (type(error), str(error)))
        finally:
            self._performing = False
        self.promised.difference_update(made)

    def clear(self) -> None:
        self._calls.clear()
        self.promised.clear()
        self.busy = False
