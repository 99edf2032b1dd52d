"""Holds Ctrl-C back while the runtime's state is changing."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any

locks: list[Any] = []  # the runtime is busy on a thread that owns one of these
pending: list[Any] = []


class _Handler:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if any(lock._is_owned() for lock in locks):
            pending[:] = [self.previous]
        else:
            self.previous(number, frame)


def install() -> None:
    """Chains to the current handler. Call it often: a notebook sets its own for each cell."""
    if threading.current_thread() is threading.main_thread():
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler) and not isinstance(handler, _Handler):
            signal.signal(signal.SIGINT, _Handler(handler))


def deliver() -> None:
    """Call where an exception leaves the runtime whole."""
    if pending and threading.current_thread() is threading.main_thread():
        pending.pop()(signal.SIGINT, None)
