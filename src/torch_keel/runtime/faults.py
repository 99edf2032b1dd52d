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
            plan, storages, cause = entry[0], entry[1], None
            if len(entry) > 2:
                code, *numbers = _REPORT.unpack_from(reports, entry[3])
                if code:
                    kind, message = entry[2].faults[code - 1]
                    cause = kind, f"{entry[4]}: {message.format(*numbers)}"
            elif self.spoiled:
                cause = next((storages[slot].spoiled for slot in plan.reads if storages[slot].spoiled), None)
                for slot, nbytes in plan.overwritten.items():
                    if nbytes == storages[slot].nbytes:
                        self.spoil(storages[slot], None)
            if cause:
                for slot in plan.writes:
                    self.spoil(storages[slot], storages[slot].spoiled or cause)
