"""The calls that change a device's storages. They are plain records, so they can wait, be journalled or be captured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_keel.runtime.launch.routine import Fields, Run
from torch_keel.runtime.storage.storage import Storage

__all__ = ["Call", "Fields", "Free", "Place", "Resize", "Run", "Write"]
__all__ += ["as_call", "made_by", "name_of", "needed_by", "written_by"]


class Place(NamedTuple):
    """Gives a storage memory, whose contents are undefined."""

    storage: Storage


class Free(NamedTuple):
    """Takes back the memory of a storage that nothing will use again."""

    storage: Storage


class Write(NamedTuple):
    """Uploads bytes of which the runtime has its own copy. If they fill a storage with no memory, it gets some."""

    storage: Storage
    offset: int
    data: bytes | bytearray


class Resize(NamedTuple):
    """Moves a storage into more memory. With no bytes, it takes the memory away, and the tensors remain."""

    storage: Storage
    nbytes: int


Call = Run | Place | Free | Write | Resize

_NAMES = {Place: "empty", Free: "free", Write: "copy_", Resize: "resize_"}


def as_call(call: Call | Fields) -> Call:
    return Run._make(call) if type(call) is tuple else call  # type: ignore[return-value]


def name_of(call: Call) -> str:
    """The op to name in an error."""
    return call.routine.name if isinstance(call, Run) else _NAMES[type(call)]


def needed_by(call: Call) -> Sequence[Storage]:
    if isinstance(call, Run):
        return call.storages[: call.routine.operands]
    return () if isinstance(call, Place) else (call.storage,)


def made_by(call: Call) -> Sequence[Storage]:
    if isinstance(call, Run):
        return [call.storages[slot] for slot in call.routine.kept]
    return (call.storage,) if isinstance(call, Place) else ()


def written_by(call: Call) -> Sequence[Storage]:
    if isinstance(call, Run):
        return [call.storages[slot] for slot in {*call.effects.writes, *call.routine.kept}]
    return () if isinstance(call, Free) else (call.storage,)
