"""Follows bad data from the launch that met it to everything computed from it.

This runs when a submission ends, over its log, so a program with no faults pays nothing at each launch.
"""

from __future__ import annotations

import struct
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch_keel.lang.control import FAULT_NUMBERS
from torch_keel.lang.symbols import Sized, resolved
from torch_keel.plans.programs import Program
from torch_keel.plans.steps import Step
from torch_keel.runtime.storage.storage import Cause, Storage

_REPORT = struct.Struct(f"{1 + FAULT_NUMBERS}q")
CLEAR = bytes(_REPORT.size)


class Effects(NamedTuple):
    """What a piece of work does to its storages, by their slots."""

    name: str
    reads: Collection[int] = ()
    writes: Collection[int] = ()
    overwritten: Mapping[int, int | Sized] = {}  # the bytes that are all written anew
    origins: Mapping[int, Collection[int | Step]] | None = None  # what each is computed from, if not everything


class Work(Protocol):
    """An entry in a submission's log."""

    @property
    def effects(self) -> Effects: ...

    @property
    def storages(self) -> Sequence[Storage]: ...

    @property
    def sizes(self) -> Sequence[object]: ...


class Other(NamedTuple):
    """Work that is no run of a plan; or with no storages, work that can have met no bad data."""

    effects: Effects
    storages: Sequence[Storage] = ()
    sizes: Sequence[object] = ()


class Report(NamedTuple):
    """A launch that may report a fault, and the byte of mapped memory at which it would."""

    effects: Effects
    storages: Sequence[Storage]
    op: str
    origin: Step | None  # as the effects' origins name it
    program: Program
    offset: int
    sizes: Sequence[object] = ()

    def read(self, memory: memoryview) -> Cause | None:
        code, *numbers = _REPORT.unpack_from(memory, self.offset)
        if not code:
            return None
        kind, message = self.program.faults[code - 1]
        return kind, f"{self.op}: {message.format(*numbers)}"


class Faults:
    """Knows which of a device's storages cannot be read, and why."""

    def __init__(self) -> None:
        self.spoiled: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.gone: weakref.WeakSet[Storage] = weakref.WeakSet()  # these have tensors, but no memory
        self.are_possible = False  # work that is recorded now might read bad data. The stream turns it off

    def spoil(self, storage: Storage, cause: Cause | None) -> None:
        if storage.nbytes:
            storage.spoiled, self.are_possible = cause, True
            (self.spoiled.add if cause else self.spoiled.discard)(storage)

    def lose(self, storage: Storage, cause: Cause) -> None:
        """Spoils a storage that may have no memory either."""
        self.spoil(storage, cause)
        if storage.nbytes and not storage.blocks:
            self.gone.add(storage)

    def follow(self, log: Sequence[Work], reports: memoryview) -> None:
        for entry in log:
            effects, storages = entry.effects, entry.storages
            causes: dict[int | Step | None, Cause] = {}  # by the slot or the step that they come from
            if isinstance(entry, Report):
                if cause := entry.read(reports):
                    causes[entry.origin] = cause
            elif self.spoiled and storages:
                causes = {slot: cause for slot in effects.reads if (cause := storages[slot].spoiled)}
                for slot, nbytes in effects.overwritten.items():
                    if resolved(nbytes, entry.sizes) == storages[slot].nbytes and storages[slot].spoiled:
                        self.spoil(storages[slot], None)
            for slot in effects.writes if causes else ():
                origins = causes if effects.origins is None else effects.origins.get(slot, ())
                if cause := next((causes[origin] for origin in origins if origin in causes), None):
                    self.spoil(storages[slot], storages[slot].spoiled or cause)
