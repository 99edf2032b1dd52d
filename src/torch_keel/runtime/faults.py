"""Follows bad data from the launch that met it to everything computed from it.

This runs when a submission ends, over its log, so a program with no faults pays nothing at each launch.
"""

from __future__ import annotations

import struct
import weakref
from typing import Any

from torch_keel.lang.control import FAULT_NUMBERS
from torch_keel.runtime.storage import Cause, Storage

_REPORT = struct.Struct(f"{1 + FAULT_NUMBERS}q")
CLEAR = bytes(_REPORT.size)


class Faults:
    def __init__(self) -> None:
        self.spoiled: weakref.WeakSet[Storage] = weakref.WeakSet()

    def spoil(self, storage: Storage, cause: Cause | None) -> None:
        if storage.nbytes:
            storage.spoiled = cause
            (self.spoiled.add if cause else self.spoiled.discard)(storage)

    def follow(self, log: list[tuple[Any, ...]], reports: memoryview) -> None:
        for entry in log:
            plan, storages = entry[0], entry[1]
            causes: dict[Any, Cause] = {}  # by the slot or the step that they come from
            if len(entry) > 2:
                program, offset, step = entry[2:]
                code, *numbers = _REPORT.unpack_from(reports, offset)
                if code:
                    kind, message = program.faults[code - 1]
                    causes[step] = kind, f"{step.op}: {message.format(*numbers)}"
            elif self.spoiled:
                causes = {slot: storages[slot].spoiled for slot in plan.reads if storages[slot].spoiled}
                for slot, nbytes in plan.overwritten.items():
                    if nbytes == storages[slot].nbytes:
                        self.spoil(storages[slot], None)
            for slot in plan.writes if causes else ():
                origins = causes if plan.origins is None else plan.origins.get(slot, ())
                if cause := next((causes[origin] for origin in origins if origin in causes), None):
                    self.spoil(storages[slot], storages[slot].spoiled or cause)
