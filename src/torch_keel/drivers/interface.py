"""All that the runtime knows of a graphics API. Any call may raise `DriverError`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

from torch_keel.drivers.adapter import Adapter
from torch_keel.lang.ir import Function
from torch_keel.lang.target import Target

# A kind of memory. Tensors are in "device", the fastest for kernels, or else in "host". The other two are mapped:
# "staging" is for copies and reports of faults, and "window", which is as near the GPU as can be, is for arguments.
Tier = Literal["device", "host", "staging", "window"]
Handle = Any  # a back end's own name for a buffer or a pipeline; the runtime only hands it back

MOST_UPDATED = 65536  # bytes in one `Commands.update`


class Allocation(Protocol):
    """One piece of a driver's memory."""

    size: int
    address: int  # for kernels
    mapped: int  # for the host, or 0
    buffer: Handle


class CarveOut(NamedTuple):
    """Of the memory that the firmware sets aside for an integrated GPU. The system does not count it as its own."""

    taken: int  # by this process
    room: int


class Recorder(Protocol):
    """Takes launches. These are attributes, so that a back end can bind them straight to its C functions."""

    @property
    def bind(self) -> Callable[[Handle], None]: ...

    @property
    def push(self) -> Callable[[int, bytes], None]:
        """The size and the bytes of the next dispatch's arguments."""

    @property
    def dispatch(self) -> Callable[[int, int, int], None]: ...

    @property
    def barrier(self) -> Callable[[], None]:
        """Later kernels and copies wait for earlier ones, and see what they wrote."""

    @property
    def kernel_barrier(self) -> Callable[[], None]:
        """The same between kernels alone, which is cheaper."""

    def begin(self) -> None:
        """Forgets what was recorded."""


class Reusable(Recorder, Protocol):
    """Recorded once, between `begin` and `end`. Any number of submissions may then hold it, even at the same time."""

    def end(self) -> None: ...


class Commands(Recorder, Protocol):
    """One submission at a time, framed by `begin` and `submit`."""

    def copy(self, source: Handle, start: int, target: Handle, at: int, size: int) -> None:
        """Unless one side is mapped memory, both start on a word, and the last word may be copied whole."""

    def fill(self, target: Handle, at: int, size: int, word: int) -> None: ...

    def update(self, target: Handle, data: bytes) -> None:
        """Writes launches' arguments to the start of a buffer. The bytes travel with the commands."""

    def execute(self, reusable: Any) -> None:
        """Takes a `Reusable` of the same driver. Afterwards no pipeline is bound."""

    def stamp(self, slot: int) -> None:
        """Notes the time at which everything recorded so far has ended. Slots are taken in order, from 0."""

    def submit(self) -> None: ...

    def done(self) -> bool: ...

    def wait(self, seconds: float) -> bool:
        """Whether the submission ended within that time."""

    def stamps(self, count: int) -> list[int]:
        """The first timestamps, in ticks, once the submission has ended."""


class Driver(Protocol):
    """One open GPU: its memory, its pipelines and its queue."""

    adapter: Adapter
    tick_seconds: float
    stamp_bits: int  # timestamps wrap at this width

    def close(self) -> None:
        """Destroys everything. Safe after a loss."""

    def commands(self, stamps: int) -> Commands: ...

    def reusable(self) -> Reusable | None:
        """None where the API cannot submit commands twice. Replay then records each launch again."""

    def heap(self, tier: Tier) -> int: ...

    def headroom(self, heap: int) -> int:
        """The bytes that this process can still take from a heap without being paged by the system."""

    def carved_out(self) -> CarveOut: ...

    def allocate(self, size: int, tier: Tier, peeked: bool = False) -> Allocation:
        """Raises DriverMemoryError when the heap is full.

        The GPU's memory is `peeked` if the host will read a few bytes at a time. It is then mapped, where it can be.
        """

    def allocate_cached(self, size: int) -> Allocation | None:
        """Memory that the host reads quickly, after a `refresh`. None where the host's tier is as good."""

    def refresh(self, allocation: Any, start: int, size: int) -> None:
        """Lets the host see what the GPU has written there. The start is a multiple of 256."""

    def release(self, allocation: Any) -> None: ...

    def pipeline(self, code: bytes, uses_subgroups: bool) -> Handle:
        """Any thread may call this, beside any other call but `close`."""

    def destroy_pipeline(self, pipeline: Handle) -> None: ...

    def cached_pipelines(self) -> bytes:
        """What `Backend.open` can start from in another process. Any thread may call this, as `pipeline`."""


class Backend(NamedTuple):
    """A graphics API."""

    survey: Callable[[], list[Adapter]]  # every device that it lists, usable or not
    open: Callable[[Adapter, bytes], Driver]
    emit: Callable[[Function, Target], bytes]  # a kernel's code, for `Driver.pipeline`
