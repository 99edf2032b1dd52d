"""While a graph is captured, a thread's ops are noted instead of run. This is how they find who takes the notes."""

from __future__ import annotations

import threading
from typing import Protocol

import torch
from torch import Tensor

from torch_keel.runtime.calls import Call
from torch_keel.runtime.device import Device


class Observer(Protocol):
    """Stands between one thread's ops and one device."""

    device: Device

    def take(self, call: Call) -> bool:
        """False if the device is to perform the call after all."""

    def draw_key(self, generator: torch.Generator | None) -> int:
        """A random op's key, which the observer will know again among a run's numbers."""

    def stage(self, target: Tensor, source: Tensor) -> Tensor:
        """A tensor on the device that will hold a host tensor's values whenever the graph runs."""


class _Thread(threading.local):
    observer: Observer | None = None


_thread = _Thread()
# One item for each capture, on any thread. A capture takes plans apart, so meanwhile every op keeps its plan, has real
# sizes in it, and says so in its key.
under_way: list[Observer] = []


def observer(index: int | None = None) -> Observer | None:
    """This thread's, if it has one for that device, or for any."""
    found = _thread.observer
    return found if found and index in (None, found.device.index) else None


def begin(new: Observer) -> None:
    """Call this and `end` in the shelter, so that nothing cuts them short."""
    new.device.gate.capture(new.take)
    under_way.append(new)
    _thread.observer = new


def end() -> None:
    if old := _thread.observer:
        _thread.observer = None
        under_way.remove(old)
        old.device.gate.capture(None)
