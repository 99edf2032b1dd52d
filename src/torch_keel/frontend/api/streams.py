"""Streams and events.

A device has one queue, which keeps the order in which ops were called, and a copy between devices waits for its source.
So every stream of a device is that queue, and a wait between streams has nothing left to do.
"""

import contextlib
from typing import Any

import torch

from torch_keel.bridge import capturing
from torch_keel.frontend import NAME
from torch_keel.frontend.api import selection
from torch_keel.frontend.api.selection import DeviceLike, index_of
from torch_keel.runtime import devices

_DEVICE_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1)  # type: ignore[call-overload]


class Stream(torch.Stream):
    """A handle on a device's one queue. A ``with`` block makes that device current."""

    priority = 0
    _selections: list[selection.device]

    def __new__(cls, device: DeviceLike = None, priority: int = 0) -> "Stream":
        stream = super().__new__(cls, stream_id=0, device_index=index_of(device), device_type=_DEVICE_TYPE)  # type: ignore[call-arg]
        stream._selections = []
        return stream

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    def query(self) -> bool:
        return devices.get(self.device_index).idle()

    def synchronize(self) -> None:
        selection.synchronize(self.device_index)

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def is_capturing(self) -> bool:
        return capturing.observer(self.device_index) is not None

    def __enter__(self) -> "Stream":
        self._selections.append(selection.device(self.device_index))
        self._selections[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._selections.pop().__exit__()


class Event(torch.Event):
    """A point in a device's queue. Times come from the GPU's clock."""

    _timed: bool
    _index: int | None = None
    _mark: Any = None

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> "Event":
        if interprocess:
            raise NotImplementedError("Event: Keel's events cannot be shared between processes.")
        event = super().__new__(cls, NAME, enable_timing=enable_timing)
        event._timed = enable_timing
        return event

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(NAME) if self._index is None else torch.device(NAME, self._index)

    def record(self, stream: torch.Stream | None = None) -> None:
        self._index = index_of(None if stream is None else stream.device_index)
        self._mark = devices.get(self._index).mark()

    def query(self) -> bool:
        return self._mark is None or self._mark.done()

    def synchronize(self) -> None:
        if self._mark is not None:
            self._mark.wait()

    def wait(self, stream: torch.Stream | None = None) -> None:
        pass

    def elapsed_time(self, end_event: Any) -> float:
        """Milliseconds from this event to `end_event`. It waits for both."""
        if not (self._timed and end_event._timed):
            raise ValueError("elapsed_time: both events must be created with enable_timing=True.")
        if self._mark is None or end_event._mark is None:
            raise ValueError("elapsed_time: both events must be recorded first.")
        if self.device != end_event.device:
            raise RuntimeError(f"elapsed_time: the events are on two devices, {self.device} and {end_event.device}.")
        self.synchronize()
        end_event.synchronize()
        return (end_event._mark.seconds() - self._mark.seconds()) * 1e3


def current_stream(device: DeviceLike = None) -> Stream:
    return Stream(device)


default_stream = current_stream


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        selection.set_device(stream.device_index)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if stream is None else selection.device(stream.device_index)
